"""Getting the stack of a frozen rank, and then killing that rank.

A rank that is stopped, or stuck in C code that holds the GIL, cannot run its watchdog thread. But faulthandler's signal
handler needs no GIL. So each rank registers one that writes its stack to a temporary file, and another rank on the same
host sends the signal and reads that file through /proc.
"""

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
_TGKILL = {"x86_64": 234, "aarch64": 131}  # System call numbers: glibc wraps tgkill only since 2.30.
_DUMP_SECONDS = 3


@contextmanager
def dumping_on_signal() -> Iterator[dict[str, Any]]:
    """Dump the calling thread's stack on a signal. Yields the ids that `end_frozen` needs to ask for the dump."""
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(_SIGNAL, dump, all_threads=False)
        try:
            process = {"host": socket.gethostname(), "pid": os.getpid()}
            yield process | {"thread": threading.get_native_id(), "dump": dump.fileno()}
        finally:
            faulthandler.unregister(_SIGNAL)


def end_frozen(contact: dict[str, Any]) -> list[str]:
    """Kill a frozen rank with SIGKILL, and return its stack, outermost frame first.

    A rank on another host is left alone, and its stack is empty.
    """
    if contact["host"] != socket.gethostname():
        return []
    pid = contact["pid"]
    stack = ""
    with suppress(OSError), Path(f"/proc/{pid}/fd/{contact['dump']}").open() as dump:
        if call := _TGKILL.get(platform.machine()):
            # Signal the stuck thread itself. Another thread would read the frames while they change, and could crash.
            ctypes.CDLL(None).syscall(call, pid, contact["thread"], _SIGNAL)
            os.kill(pid, signal.SIGCONT)
            stack = _read_once_written(dump)
        os.kill(pid, signal.SIGKILL)
    return stack.splitlines()[:0:-1]


def _read_once_written(dump: IO[str]) -> str:
    """Read the stack dump until it stops growing, or the time is up."""
    text = ""
    deadline = time.monotonic() + _DUMP_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        more = dump.read()
        if not more and text.endswith("\n"):
            break
        text += more
    return text
