"""`shardfit watch`: run any program, and sample the usage of the visible GPUs while it runs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput, Refusal
from launcher.hardware import nvml
from launcher.hardware.visibility import misspelling, visible_gpus
from launcher.hardware.watching import Watcher
from launcher.reporting.watching import describe_watch, watch_json

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Watched:
    watcher: Watcher
    # The program's exit code, or 128 plus the signal's number if a signal killed it.
    exit_code: int

    def as_json(self) -> dict[str, Any]:
        return watch_json(self.watcher) | {"exit_code": self.exit_code}

    def describe(self) -> str:
        return "\n".join(filter(None, [describe_watch(self.watcher), misspelling()]))


def watch(command: list[str], interval: float, keeps_stdout_free: bool) -> Watched:
    """Run `command` until it exits, and sample the GPUs' usage every `interval` seconds.

    With `keeps_stdout_free`, the command's standard output is redirected to standard error.
    """
    try:
        watcher = Watcher(visible_gpus(nvml.list_gpus()))
    except nvml.NoDriver as error:
        raise Refusal(
            "devices", f"there is no working NVIDIA driver ({error}), so there is nothing to watch."
        ) from None
    if not watcher.usages:
        raise Refusal("devices", "no GPU is visible, so there is nothing to watch. Check CUDA_VISIBLE_DEVICES.")
    child = _start(command, keeps_stdout_free)
    try:
        with nvml.session():
            while child.poll() is None:
                watcher.sample()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(interval)
    except nvml.NoDriver as error:  # Stop sampling, but let the command run on: its work matters more than our report.
        print(f"Warning: watching stopped early, because the driver failed: {error}", file=sys.stderr)
    code = child.wait()
    return Watched(watcher, 128 - code if code < 0 else code)


def _start(command: list[str], keeps_stdout_free: bool) -> subprocess.Popen[bytes]:
    try:
        child = subprocess.Popen(command, stdout=sys.stderr if keeps_stdout_free else None)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]}: {error.strerror}.") from None

    def pass_on(number: int, frame: object) -> None:
        # Do not forward Ctrl-C or Ctrl-\ in the foreground, because the terminal has already sent the signal to the
        # command. Many programs take a second Ctrl-C to mean "exit without cleaning up".
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            child.send_signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    return child


def _is_in_foreground() -> bool:
    for stream in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False
