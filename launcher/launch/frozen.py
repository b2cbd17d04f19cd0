"""Getting the stack trace of a frozen rank, and then killing that rank.

A rank that is suspended, or stuck in C code that holds the GIL, cannot run its watchdog thread. But faulthandler's
signal handler needs no GIL. So each rank registers such a handler, which writes the rank's stack to a temporary file.
Another rank on the same host sends the signal, and reads that file through /proc.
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
# The number of the tgkill system call, which signals one thread, on each architecture. It is called by number because
# glibc has no wrapper for it before version 2.30.
_TGKILL = {"x86_64": 234, "aarch64": 131}
_DUMP_SECONDS = 3


@contextmanager
def dumping_on_signal() -> Iterator[dict[str, Any]]:
    """Within the `with` block, handle SIGVTALRM by writing this thread's stack trace to a temporary file.

    Yields the host, process id, thread id and file descriptor, which another rank passes to `end_frozen`.
    """
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(_SIGNAL, dump, all_threads=False)
        try:
            process = {"host": socket.gethostname(), "pid": os.getpid()}
            yield process | {"thread": threading.get_native_id(), "dump": dump.fileno()}
        finally:
            faulthandler.unregister(_SIGNAL)


def end_frozen(contact: dict[str, Any]) -> list[str]:
    """Kill a frozen rank with SIGKILL, and return its stack, outermost frame first.

    If the rank is on another host, it is not killed and an empty list is returned.
    """
    if contact["host"] != socket.gethostname():
        return []
    pid = contact["pid"]
    stack = ""
    with suppress(OSError), Path(f"/proc/{pid}/fd/{contact['dump']}").open() as dump:
        if call := _TGKILL.get(platform.machine()):
            # Send the signal to the stuck thread itself. If another thread handled the signal, it could read the stuck
            # thread's frames while they change, and crash.
            ctypes.CDLL(None).syscall(call, pid, contact["thread"], _SIGNAL)
            os.kill(pid, signal.SIGCONT)
            stack = _read_once_written(dump)
        os.kill(pid, signal.SIGKILL)
    return stack.splitlines()[:0:-1]


def _read_once_written(dump: IO[str]) -> str:
    """Read the stack dump until it stops growing, for at most `_DUMP_SECONDS`."""
    text = ""
    deadline = time.monotonic() + _DUMP_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        more = dump.read()
        if not more and text.endswith("\n"):
            break
        text += more
    return text
