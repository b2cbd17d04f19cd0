"""Running a job in whatever way this process was started: alone, in a SLURM job, or by torchrun."""

import os
from dataclasses import replace
from pathlib import Path

from launcher import signals
from launcher.cluster.local import Deliver, launch_here
from launcher.cluster.origin import started_by_torchrun
from launcher.cluster.slurm.allocation import Allocation, number
from launcher.cluster.slurm.queue import requeue_if_due
from launcher.cluster.slurm.srun import run_through_srun
from launcher.cluster.slurm.task import run_as_task
from launcher.errors import ShardfitError, Stopped
from launcher.hardware.inventory import find_hardware
from launcher.planning.request import Attempt, Request
from launcher.reporting.terminal import print_error, show_messages


def start_job(request: Request) -> Path:
    """Returns the run folder."""
    allocation = Allocation.here()
    request = replace(request, attempt=_attempt(allocation))

    def conclude(error: ShardfitError) -> None:
        if allocation and isinstance(error, Stopped):
            requeue_if_due(error, allocation)

    def deliver(error: ShardfitError) -> None:
        conclude(error)
        print_error(error)

    with signals.listening():
        if started_by_torchrun():
            from launcher.cluster.joined import join_torchrun

            return join_torchrun(request, allocation, deliver)
        try:
            if allocation and not allocation.step and (allocation.nodes > 1 or not allocation.is_on_a_node):
                return run_through_srun(request, allocation)
            return run_on_nodes(request, allocation, deliver)
        except ShardfitError as error:
            if not error.is_delivered:
                conclude(error)
            raise


def run_on_nodes(request: Request, allocation: Allocation | None, deliver: Deliver | None = None) -> Path:
    """For a process that is where the devices are."""
    if allocation and (step := allocation.step):
        allocation.check_every_node_works(len(step.nodes), "this srun")
        if step.tasks > 1:
            return run_as_task(request, allocation, step, deliver)
    return _run_alone(request)


def _run_alone(request: Request) -> Path:
    # Imported only here: a process that just starts others has no use for transformers, which takes seconds.
    from launcher.cluster.duties import Training
    from launcher.planning.preparation import prepare_job
    from launcher.training.job import Job
    from launcher.training.run_lock import RunLock

    show_messages()
    with RunLock() as lock:
        with signals.interruptible():
            hardware = find_hardware(request.hardware, to_run=True)
            job = prepare_job(request, hardware, lock)
        if not isinstance(job, Job):
            return job.path
        launch_here(Training(hardware, request.stall_timeout, job, request), hardware.devices)
        return job.folder.path


def _attempt(allocation: Allocation | None) -> Attempt:
    is_repeat = number("TORCHELASTIC_RESTART_COUNT") > 0
    if allocation:
        return Attempt(allocation.name, is_repeat or allocation.restarts > 0, allocation.array_task)
    return Attempt(os.environ.get("TORCHELASTIC_RUN_ID"), is_repeat)
