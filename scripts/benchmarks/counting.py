"""The peak of live tensors and the time of calls, counted alike for shardfit and for its peer."""

import ctypes
import gc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch


def start_counting(device_type: str) -> Callable[[], int]:
    """Returns what reads the peak since. On the CPU it needs count_tensors.c preloaded."""
    gc.collect()
    if device_type == "cuda":
        # cuBLAS takes a workspace in each thread at its first product, and keeps it. A plan has it among its overheads.
        torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before
    counter = ctypes.CDLL(None)
    counter.start_counting()
    return lambda: ctypes.c_size_t.in_dll(counter, "peak_bytes").value


def timing(owner: Any, name: str, seconds: list[float]) -> AbstractContextManager[Any]:
    """Add the time of each call of a function to `seconds`."""
    function = getattr(owner, name)

    def measured(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return result

    return patch.object(owner, name, measured)
