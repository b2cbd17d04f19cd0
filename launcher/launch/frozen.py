"""Taking the stack of a rank that is too frozen to report it."""

import ctypes
import faulthandler
import os
import platform
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_SIGNAL = signal.SIGVTALRM
_TGKILL = {"x86_64": 234, "aarch64": 131}  # glibc has had a function for it only since 2.30.
_DUMP_SECONDS = 3


@contextmanager
def dumping_on_signal() -> Iterator[dict[str, Any]]:
    """Gives the contact with which `end_frozen` reaches the calling thread."""
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(_SIGNAL, dump, all_threads=False)
        try:
            process = {"host": socket.gethostname(), "pid": os.getpid()}
            yield process | {"thread": threading.get_native_id(), "dump": dump.fileno()}
        finally:
            faulthandler.unregister(_SIGNAL)


def end_frozen(contact: dict[str, Any]) -> list[str]:
    """Kills a rank on this host, since it would not act on SIGTERM. Returns its stack, outermost frame first."""
    if contact["host"] != socket.gethostname():
        return []
    pid, stack = contact["pid"], ""
    with suppress(OSError), Path(f"/proc/{pid}/fd/{contact['dump']}").open() as dump:
        if call := _TGKILL.get(platform.machine()):
            # To the thread itself. Another would read its frames while they change, and could crash on them.
            ctypes.CDLL(None).syscall(call, pid, contact["thread"], _SIGNAL)
            os.kill(pid, signal.SIGCONT)
            stack = _read_once_written(dump)
        os.kill(pid, signal.SIGKILL)
    return stack.splitlines()[:0:-1]


def _read_once_written(dump: IO[str]) -> str:
    text, deadline = "", time.monotonic() + _DUMP_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if not (more := dump.read()) and text.endswith("\n"):
            break
        text += more
    return text
