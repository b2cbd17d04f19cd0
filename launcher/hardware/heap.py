"""The C heap, which holds a CPU rank's tensors. These functions call glibc, and do little or nothing without it."""

import ctypes
import gc
import os

import psutil

_LIBC = ctypes.CDLL(None)
# glibc's numbers for two parameters of `mallopt`.
_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD = -1
_LITTLE_MEMORY = 2 * 2**30


class _Statistics(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def bytes_in_use() -> int:
    """Return the bytes allocated on the heap and not yet freed. Without glibc, return the resident memory."""
    if not hasattr(_LIBC, "mallinfo2"):
        return psutil.Process().memory_info().rss
    _LIBC.mallinfo2.restype = _Statistics
    statistics = _LIBC.mallinfo2()
    return statistics.uordblks + statistics.hblkhd


def release_freed_memory(enabled: bool) -> None:
    """Set whether malloc returns freed memory to the system. Keeping it is faster, but can use several times more."""
    if hasattr(_LIBC, "mallopt") and not any(name.startswith("MALLOC_") for name in os.environ):
        _LIBC.mallopt(_MMAP_THRESHOLD, 2**17 if enabled else 2**25)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**17 if enabled else 2**30)


def return_garbage() -> None:
    """Collect Python's garbage, and give the heap's free pages back to the system."""
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def heap_environment(capacity_bytes: int) -> dict[str, str]:
    """Return environment variables for a new CPU rank.

    On Intel processors MKL keeps 20 MB of workspaces that no plan counts, so a rank with little memory turns that off.
    """
    return {"MKL_DISABLE_FAST_MM": "1"} if capacity_bytes < _LITTLE_MEMORY else {}
