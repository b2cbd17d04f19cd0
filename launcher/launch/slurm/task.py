"""One task of an srun: it meets the others, and starts the ranks of its own devices."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch.distributed as dist

from launcher.errors import RunFailed, ShardfitError, first_line
from launcher.events import Notify
from launcher.hardware.host import usable_cores
from launcher.hardware.inventory import find_hardware
from launcher.launch.job_key import share_job_key
from launcher.launch.job_request import JobRequest
from launcher.launch.local import Assignment, Deliver, Rendezvous, host_store, launch
from launcher.launch.slurm.allocation import Allocation, Step, gpus_per_task, number
from launcher.launch.slurm.seating import Task, seat
from launcher.parallel.signing import signed, verified
from launcher.utils import signals
from launcher.utils.units import number_ranges

# Nodes may take minutes to import from a busy shared disk.
_MEETING_SECONDS = 600
_PARTING_SECONDS = 30
_BINDINGS = ("SLURM_GPU_BIND", "SLURM_TRES_BIND")
_runs = itertools.count()


def run_as_task(
    request: JobRequest, allocation: Allocation, step: Step, deliver: Deliver | None, notify: Notify | None
) -> Any:
    """Run this task's ranks. All tasks raise the same error, which the first delivers before srun can kill it."""
    host, port = allocation.meeting_point()
    patience = min(_MEETING_SECONDS, request.stall_timeout)
    with signals.interruptible():
        store = _store(host, port, step.node == step.local_task == 0, patience)
    rendezvous = Rendezvous(store, host, port, f"shardfit/{allocation.id}.{step.id}/{next(_runs)}")
    try:
        with signals.interruptible():
            wait_for = partial(_wait_for_tasks, rendezvous.keys, step, patience)
            share_job_key(rendezvous.keys, request, step.task == 0, step.tasks, wait_for)
        hardware, seats = seat(_everyones(_own_task(request, step), rendezvous, step, patience))
        launch(Assignment(request, hardware), seats[step.task], rendezvous, notify)
        return rendezvous.outcome()
    except dist.DistError as error:
        raise RunFailed(f"{step.nodes[step.node]} lost the first task, on {host}: {first_line(error)}") from None
    except ShardfitError as error:
        if deliver:
            if step.task == 0:
                deliver(error)
            error.is_delivered = True
        raise
    finally:
        _part(rendezvous, step)


@cache
def _store(host: str, port: int, is_host: bool, patience: float) -> dist.Store:
    def answers() -> bool:
        with suppress(OSError), socket.create_connection((host, port), timeout=5):
            return True
        return False

    if not is_host and not _wait(answers, patience):
        raise RunFailed(
            f"{socket.gethostname()} could not reach the first task at {host}:{port} in {patience:g} s. If a firewall "
            "or the name is at fault, set MASTER_ADDR and MASTER_PORT."
        )
    try:
        return host_store(host, port) if is_host else dist.TCPStore(host, port, timeout=timedelta(seconds=60))
    except (dist.DistError, OSError) as error:
        raise RunFailed(f"cannot use {host}:{port}: {first_line(error)}\n  Set MASTER_PORT to a free port.") from None


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _own_task(request: JobRequest, step: Step) -> Task | ShardfitError:
    try:
        node = find_hardware(request.hardware, to_run=True)
    except ShardfitError as error:
        return error
    # Containers on different nodes may share a host name.
    node = replace(node, devices=tuple(replace(device, host=step.nodes[step.node]) for device in node.devices))
    is_bound = node.on_gpus and (gpus_per_task() > 0 or any(name in os.environ for name in _BINDINGS))
    return Task(step.node, node, usable_cores(), number("SLURM_GPUS_ON_NODE") if is_bound else 0)


def _wait_for_tasks(store: dist.Store, step: Step, patience: float, *keys: str) -> None:
    """Wait for keys of the store, which come only if every task has joined."""
    store.set(f"joined/{step.task}", "")
    if not _wait(partial(store.check, list(keys)), patience):
        missing = [task for task in range(step.tasks) if not store.check([f"joined/{task}"])]
        raise RunFailed(
            f"of srun's {step.tasks} tasks, {number_ranges(missing) or 'some'} did not join in {patience:g} s. Each "
            "has to run the same command."
        )


def _everyones(own: Task | ShardfitError, rendezvous: Rendezvous, step: Step, patience: float) -> list[Task]:
    keys = [f"task/{task}" for task in range(step.tasks)]
    rendezvous.keys.set(keys[step.task], signed(own))  # type: ignore[arg-type]
    with signals.interruptible():
        _wait_for_tasks(rendezvous.keys, step, patience, *keys)
    tasks = [verified(value) for value in rendezvous.keys.multi_get(keys)]
    for task in tasks:
        if isinstance(task, ShardfitError):
            raise task
    return tasks


def _part(rendezvous: Rendezvous, step: Step) -> None:
    """Leave the job. The first task goes last, since it holds the store, and may be waiting for SLURM's answers."""
    with suppress(dist.DistError):
        if rendezvous.keys.add("parted", 1) == step.tasks:
            rendezvous.keys.set("all parted", "")
        patience = _PARTING_SECONDS * (10 if step.task else 1)
        _wait(lambda: rendezvous.keys.check(["all parted"]) or signals.is_urgent(), patience)
        # A store that closes under a task's question has torch print a stack trace.
        rendezvous.keys.add("gone", 1)
        if step.task == 0:
            _wait(lambda: rendezvous.keys.add("gone", 0) == step.tasks, 1)
