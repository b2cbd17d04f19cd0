"""The C heap, which is where a CPU rank's tensors live. These calls are glibc's, and do nothing elsewhere."""

import ctypes
import gc
import os

import psutil

_LIBC = ctypes.CDLL(None)
_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1
_LITTLE_MEMORY = 2 * 2**30


class _Statistics(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def bytes_in_use() -> int:
    """Measure the heap's bytes that are allocated and not yet freed; without glibc, the resident memory."""
    if not hasattr(_LIBC, "mallinfo2"):
        return psutil.Process().memory_info().rss
    _LIBC.mallinfo2.restype = _Statistics
    statistics = _LIBC.mallinfo2()
    return statistics.uordblks + statistics.hblkhd


def release_freed_memory(enabled: bool) -> None:
    """Set whether freed memory leaves the process. Keeping it is quicker, and can take several times as much."""
    if hasattr(_LIBC, "mallopt") and not any(name.startswith("MALLOC_") for name in os.environ):
        _LIBC.mallopt(_MMAP_THRESHOLD, 2**17 if enabled else 2**25)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**17 if enabled else 2**30)


def return_garbage() -> None:
    """Collect Python's garbage, and give the heap's free pages back to the system."""
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def heap_environment(capacity_bytes: int) -> dict[str, str]:
    """Give a new CPU rank's variables. On Intel processors, MKL would keep 20 MB of workspaces that no plan counts."""
    return {"MKL_DISABLE_FAST_MM": "1"} if capacity_bytes < _LITTLE_MEMORY else {}
