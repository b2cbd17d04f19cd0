"""What each srun task does: connect to the other tasks through a key-value store, then start one rank per device."""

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

# The longest that a task waits for the other tasks to start. Python's imports can take minutes on a busy shared disk.
_MEETING_SECONDS = 600
_PARTING_SECONDS = 30
_BINDINGS = ("SLURM_GPU_BIND", "SLURM_TRES_BIND")
_runs = itertools.count()


def run_as_task(
    request: JobRequest, allocation: Allocation, step: Step, deliver: Deliver | None, notify: Notify | None
) -> Any:
    """Start and supervise this task's ranks, and return the job's outcome.

    After a failure, every task raises the same error. Task 0 prints that error before any task exits, because srun may
    kill the remaining tasks as soon as one has exited.
    """
    host, port = allocation.meeting_point()
    patience = min(_MEETING_SECONDS, request.stall_timeout)
    with signals.interruptible():
        store = _store(host, port, is_host=step.node == step.local_task == 0, patience=patience)
    rendezvous = Rendezvous(store, host, port, f"shardfit/{allocation.id}.{step.id}/{next(_runs)}")
    try:
        with signals.interruptible():
            wait_for = partial(_wait_for_tasks, rendezvous.keys, step, patience)
            share_job_key(rendezvous.keys, request, step.task == 0, step.tasks, wait_for)
        tasks = _exchange_tasks(_this_task(request, step), rendezvous, step, patience)
        hardware, seats = seat(tasks)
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
        _leave(rendezvous, step)


@cache
def _store(host: str, port: int, is_host: bool, patience: float) -> dist.Store:
    """Start the server of the job's key-value store if `is_host`, and otherwise connect to that server.

    The result is cached, so that the runs of a sweep share one server.
    """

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
    """Poll `condition` for up to `seconds`, and return whether it came true."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _this_task(request: JobRequest, step: Step) -> Task | ShardfitError:
    """Describe this task's devices and CPU cores.

    An error is returned instead of raised, so that the caller can send the error to all the other tasks.
    """
    try:
        node = find_hardware(request.hardware, to_run=True)
    except ShardfitError as error:
        return error
    # Use SLURM's name for the node, because containers on different nodes may have the same host name.
    node = replace(node, devices=tuple(replace(device, host=step.nodes[step.node]) for device in node.devices))
    is_bound = node.on_gpus and (gpus_per_task() > 0 or any(name in os.environ for name in _BINDINGS))
    return Task(step.node, node, usable_cores(), number("SLURM_GPUS_ON_NODE") if is_bound else 0)


def _wait_for_tasks(store: dist.Store, step: Step, patience: float, *keys: str) -> None:
    """Wait for `keys` in the store. On a timeout, name the tasks that never joined."""
    store.set(f"joined/{step.task}", "")
    if not _wait(partial(store.check, list(keys)), patience):
        missing = [task for task in range(step.tasks) if not store.check([f"joined/{task}"])]
        raise RunFailed(
            f"of srun's {step.tasks} tasks, {number_ranges(missing) or 'some'} did not join in {patience:g} s. Each "
            "has to run the same command."
        )


def _exchange_tasks(this: Task | ShardfitError, rendezvous: Rendezvous, step: Step, patience: float) -> list[Task]:
    """All-gather the srun tasks' `Task` objects, which list their devices and CPU cores, through the key-value store.

    `this` is this task's `Task`, or the error that it got while inspecting its hardware. If any task sent an error, the
    first such error is raised.
    """
    keys = [f"task/{task}" for task in range(step.tasks)]
    rendezvous.keys.set(keys[step.task], signed(this))  # type: ignore[arg-type]
    with signals.interruptible():
        _wait_for_tasks(rendezvous.keys, step, patience, *keys)
    tasks = [verified(value) for value in rendezvous.keys.multi_get(keys)]
    for task in tasks:
        if isinstance(task, ShardfitError):
            raise task
    return tasks


def _leave(rendezvous: Rendezvous, step: Step) -> None:
    """Wait until all of srun's tasks have finished their work, before this task exits.

    The other tasks must wait for task 0, which may still be requeueing the job. Task 0 itself exits last, because it
    hosts the key-value store.
    """
    with suppress(dist.DistError):
        if rendezvous.keys.add("parted", 1) == step.tasks:
            rendezvous.keys.set("all parted", "")
        patience = _PARTING_SECONDS * (10 if step.task else 1)
        _wait(lambda: rendezvous.keys.check(["all parted"]) or signals.is_urgent(), patience)
        # Count the tasks that are done with the store, so that task 0 can keep it open until all are. If the store
        # closed during a task's request, torch would print a stack trace in that task.
        rendezvous.keys.add("gone", 1)
        if step.task == 0:
            _wait(lambda: rendezvous.keys.add("gone", 0) == step.tasks, 1)
