"""Measurements of one rank: its peak memory, and how much of the time it computes."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import torch

from launcher.hardware.heap import bytes_in_use


class MemoryMeter:
    """Measures peak memory inside its `with` block: exactly on a GPU, and on a CPU rank by sampling the heap."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._baseline = self._highest = bytes_in_use()
            threading.Thread(target=self._sample, name="shardfit-memory", daemon=True).start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()

    def peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return max(self._highest, bytes_in_use()) - self._baseline

    def _sample(self) -> None:
        cost = 0.0
        # `cost` is the number of seconds that the last reading of the heap's size took. Readings get slow once the heap
        # is fragmented, so wait in proportion to `cost`, to limit the CPU time that sampling uses.
        while not self._done.wait(max(0.005, 200 * cost)):
            started = time.thread_time()
            self._highest = max(self._highest, bytes_in_use())
            cost = time.thread_time() - started


class _HostEvent:
    """A timer that reads the host's clock. A rank that runs on the CPU uses it in place of `torch.cuda.Event`."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._at - self._at) * 1000

    def synchronize(self) -> None:
        pass


class Activity:
    """Measures the time that a rank spends computing, with CUDA events, and counts the rank's heartbeats.

    The watchdog, which ends stalled jobs, reads the heartbeat count to see that the rank is making progress.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started: Any = None
        self._spans: list[tuple[Any, Any]] = []
        self.beats = 0
        self.doing = "starting"

    def beat(self, doing: str | None = None) -> None:
        """Tell the watchdog that this rank has made progress.

        `doing`, if given, describes the rank's current activity.
        """
        self.beats += 1
        self.doing = doing or self.doing

    def start(self) -> None:
        self.beat()
        if self._started is None:
            self._started = self._mark()

    def stop(self) -> None:
        if self._started is not None:
            self._spans.append((self._started, self._mark()))
            self._started = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Pause the timing of computation while this rank waits for another."""
        was_running = self._started is not None
        self.stop()
        yield
        if was_running:
            self.start()

    def take_busy_seconds(self) -> float:
        """Return the number of seconds that this rank has spent computing since the previous call of this method."""
        self.stop()
        spans = self._spans
        self._spans = []
        if spans:
            spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        event.record()
        return event


def is_out_of_memory(error: BaseException | None) -> bool:
    """Say whether an exception, or its cause, is an out-of-memory error.

    The cause is checked because PyTorch's pipeline schedules wrap out-of-memory errors in another exception.
    """
    if error is None:
        return False
    is_direct = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_direct or is_out_of_memory(error.__cause__)


def release_tensors(device: torch.device) -> None:
    """Free the memory of a model that is no longer used.

    The training engines' hooks form reference cycles, so the garbage collector must run before the tensors are freed.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
