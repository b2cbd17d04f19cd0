import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Annotated

import typer

from launcher.cli import common
from launcher.errors import BadInput, Refusal

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Any program, with its arguments.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 3 if the command succeeds but a GPU stayed idle.")
    ] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", min=0.01, max=3600, help="Time between samples.")] = 0.2,
    as_json: common.Json = False,
) -> None:
    """Run a command, and say which GPUs it leaves idle."""
    from launcher.hardware import nvml
    from launcher.hardware.visibility import misspelling, visible_gpus
    from launcher.hardware.watching import Watcher
    from launcher.reporting.watching import describe_watch, watch_json

    with common.exiting_on_error(as_json):
        try:
            watcher = Watcher(visible_gpus(nvml.list_gpus()))
        except nvml.NoDriver as error:
            raise Refusal(
                "devices", f"there is no working NVIDIA driver ({error}), so there is nothing to watch."
            ) from None
        if not watcher.usages:
            raise Refusal("devices", "no GPU is visible, so there is nothing to watch. Check CUDA_VISIBLE_DEVICES.")
        child = _start(command, as_json)
    try:
        with nvml.session():
            while child.poll() is None:
                watcher.sample()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(interval)
    except nvml.NoDriver as error:  # The command's work matters more than our report of it.
        print(f"Warning: watching stopped early, because the driver failed: {error}", file=sys.stderr)
    code = child.wait()
    code = 128 - code if code < 0 else code
    if as_json:
        common.print_json(watch_json(watcher) | {"exit_code": code})
    else:
        print("\n".join(filter(None, [describe_watch(watcher), misspelling()])), file=sys.stderr)
    raise typer.Exit(code or (Refusal.exit_code if strict and watcher.idle else 0))


def _start(command: list[str], as_json: bool) -> subprocess.Popen[bytes]:
    try:
        child = subprocess.Popen(command, stdout=sys.stderr if as_json else None)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]}: {error.strerror}.") from None

    def pass_on(number: int, frame: object) -> None:
        # Ctrl-C at a terminal has already reached the command, and a second one often means "do not clean up".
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
