"""Measures and tunes the C heap, which holds the tensors of a rank that trains on the CPU.

These functions call glibc, and do little or nothing on a system without glibc.
"""

import ctypes
import gc
import os

import psutil

_LIBC = ctypes.CDLL(None)
# The values of glibc's constants M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, which say what a `mallopt` call sets.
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
    """Set whether malloc returns freed memory to the operating system.

    If malloc keeps freed memory, allocation is faster, but the process can use several times as much memory.
    """
    if hasattr(_LIBC, "mallopt") and not any(name.startswith("MALLOC_") for name in os.environ):
        _LIBC.mallopt(_MMAP_THRESHOLD, 2**17 if enabled else 2**25)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**17 if enabled else 2**30)


def return_garbage() -> None:
    """Collect Python's garbage, and give the heap's free pages back to the system."""
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def heap_environment(capacity_bytes: int) -> dict[str, str]:
    """Return the environment variables with which to start a CPU rank that may use `capacity_bytes` of memory.

    On Intel processors, MKL caches 20 MB of workspace buffers that the planner does not count. If `capacity_bytes`
    is below 2 GiB, the result turns that cache off. Otherwise the result is empty.
    """
    return {"MKL_DISABLE_FAST_MM": "1"} if capacity_bytes < _LITTLE_MEMORY else {}
