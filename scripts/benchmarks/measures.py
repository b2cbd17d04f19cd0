"""Measurements around parts of a real run. They use none of shardfit's own meters."""

import ctypes
import gc
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.pipelining import ScheduleGPipe
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.engines import pipeline
from launcher.engines.fsdp import FsdpEngine
from launcher.engines.zero3 import Zero3Engine
from launcher.hardware import meters
from launcher.hardware.meters import Activity, MemoryMeter
from launcher.launch import teacher_task, training_task
from launcher.model.memory import offloading
from launcher.planning.costs.profile import ModelProfile
from launcher.training.checks.audit import Auditor
from launcher.training.reference_pass import ReferencePass
from launcher.training.teacher_pass import TeacherPass
from launcher.training.trainer import Trainer
from scripts.benchmarks.counting import start_counting, timing


def nothing(device_type: str) -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def with_cached_memory(device_type: str) -> Iterator[list[float]]:
    """The harness starts the ranks with an allocator that keeps freed memory.

    Yields the seconds that a reference model or a teacher takes before the first step.
    """
    seconds: list[float] = []
    with timing(ReferencePass, "run", seconds), timing(TeacherPass, "run", seconds):
        yield seconds


def step_memory(device_type: str) -> AbstractContextManager[list[int]]:
    return _growth_during(Trainer, "train", device_type)


@contextmanager
def _growth_during(owner: Any, name: str, device_type: str) -> Iterator[list[int]]:
    """For each call, by how much memory peaked above what was held before it."""
    function, growths = getattr(owner, name), []

    def measured(*args: Any) -> Any:
        gc.collect()
        if device_type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = _resident("VmRSS:")
        result = function(*args)
        growths.append((torch.cuda.max_memory_allocated() if device_type == "cuda" else _resident("VmHWM:")) - before)
        return result

    with patch.object(owner, name, measured):
        yield growths


def _resident(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024


@contextmanager
def loading_memory(device_type: str) -> Iterator[list[int]]:
    """Of the process, so mapped weight files count too."""
    import deepspeed  # noqa: F401 (or its code would count as loaded weights)

    with (
        _growth_during(FsdpEngine, "load", device_type) as sharded,
        _growth_during(pipeline.PipelineEngine, "load", device_type) as staged,
        _growth_during(Zero3Engine, "_load", device_type) as partitioned,
    ):
        yield (growths := [])
    growths += sharded + staged + partitioned


@contextmanager
def peak_of_tensors(device_type: str) -> Iterator[list[int]]:
    """Over a whole run, from loading to saving."""
    run_job, growths = training_task.run_job, []

    def measured(*args: Any) -> None:
        peak = start_counting(device_type)
        run_job(*args)
        growths.append(peak())

    with patch.object(training_task, "run_job", measured):
        yield growths


@contextmanager
def peak_of_teacher(device_type: str) -> Iterator[list[int]]:
    """Over a teacher's pass, from loading the teacher to freeing it."""
    load_model, growths, peaks = teacher_task.load_model, [], []

    def counted(*args: Any) -> Trainer:
        peaks.append(start_counting(device_type))
        return load_model(*args)

    def run_job(*args: Any, real: Any = training_task.run_job) -> None:
        growths.append(peaks.pop()())
        real(*args)

    with patch.object(teacher_task, "load_model", counted), patch.object(training_task, "run_job", run_job):
        yield growths


@contextmanager
def peak_apart_from_host(device_type: str) -> Iterator[list[int]]:
    """Stands in for a GPU's own memory on a CPU rank: offloaded tensors go where the counter does not see them."""

    def uncounted(shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.frombuffer(bytearray(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)

    with ExitStack() as patches:
        if device_type == "cpu":
            patches.enter_context(patch.object(offloading, "host_buffer", uncounted))
            patches.enter_context(patch.object(ModelProfile, "has_host_apart", True))
        yield patches.enter_context(peak_of_tensors(device_type))


@contextmanager
def bytes_sent(device_type: str) -> Iterator[list[float]]:
    """What this rank sends to others in each step, by the collectives that it issues."""
    train_step, steps = Trainer.train, []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func.namespace == "c10d":
                group = next(dist.ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject))
                others, name = group.size() - 1, func.__name__
                own = sum(tensor.nbytes for tensor in tree_leaves(args[0 if "allreduce" in name else 1]))
                if "alltoall" in name:
                    steps[-1] += own * (1 - args[4][group.rank()] / max(1, sum(args[4])))
                else:
                    steps[-1] += (
                        own * others / (1 if "allgather" in name else group.size() / (1 + ("allreduce" in name)))
                    )
            return func(*args, **(kwargs or {}))

    def counted(*args: Any) -> Any:
        steps.append(0.0)
        with Counter():
            return train_step(*args)

    with patch.object(Trainer, "train", counted):
        yield steps


@contextmanager
def audit_seconds(device_type: str) -> Iterator[dict[str, list[float]]]:
    """Of each call that the audit adds to a run: those of every step, and its occasional comparison of the ranks."""
    seconds: dict[str, list[float]] = {"every step": [], "check": []}

    with ExitStack() as patches:
        for owner, name in [(Activity, "start"), (Activity, "stop"), (Activity, "take_busy_seconds")]:
            patches.enter_context(timing(owner, name, seconds["every step"]))
        for owner, name in [(Auditor, "count_step"), (MemoryMeter, "peak_bytes"), (meters, "bytes_in_use")]:
            patches.enter_context(timing(owner, name, seconds["every step"]))
        patches.enter_context(timing(Auditor, "check", seconds["check"]))
        yield seconds


@contextmanager
def one_in_flight(device_type: str) -> Iterator[None]:
    """A pipeline as a stock device_map runs it: a micro-batch goes all the way and back before the next starts."""
    run = pipeline.PipelineEngine._run

    def in_turn(engine: Any, batches: list[Any], weight: float | None) -> torch.Tensor:
        return torch.cat([run(engine, [batch], weight) for batch in batches])

    with patch.object(pipeline, "Schedule1F1B", ScheduleGPipe), patch.object(pipeline.PipelineEngine, "_run", in_turn):
        yield
