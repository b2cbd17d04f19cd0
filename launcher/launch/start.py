"""Running a job in whatever way this process was started: alone, in a SLURM job, or by torchrun."""

import os
from dataclasses import replace
from typing import Any

from launcher.errors import BadInput, ShardfitError, Stopped
from launcher.events import Notify
from launcher.hardware.inventory import find_hardware
from launcher.launch.job_request import AlreadyDone, JobRequest
from launcher.launch.local import Deliver, launch_here
from launcher.launch.origin import started_by_torchrun
from launcher.launch.slurm.allocation import Allocation, number
from launcher.launch.slurm.queue import requeue_if_due
from launcher.launch.slurm.srun import run_through_srun
from launcher.launch.slurm.task import run_as_task
from launcher.preparation.request import Attempt
from launcher.runs.lock import RunLock
from launcher.utils import signals
from launcher.utils.terminal import print_error, show_messages


def start_job(request: JobRequest, notify: Notify | None = None) -> Any:
    """Run a job. Returns the run folder for a training job, or the scores for an evaluation.

    `notify` runs the callbacks that the user passed to the Python API.
    """
    allocation = Allocation.here()
    request = replace(request, attempt=_attempt(allocation), has_callbacks=notify is not None)

    def requeue_if_stopped(error: ShardfitError) -> None:
        if allocation and isinstance(error, Stopped) and request.is_resumable:
            requeue_if_due(error, allocation)

    def deliver(error: ShardfitError) -> None:
        requeue_if_stopped(error)
        print_error(error)

    with signals.listening():
        if started_by_torchrun():
            # Import this only under torchrun, because it imports transformers, which takes seconds. A process that only
            # starts ranks does not need transformers.
            from launcher.launch.joined import join_torchrun

            return join_torchrun(request, allocation, deliver, notify)
        try:
            if allocation and allocation.needs_srun:
                if notify:
                    raise BadInput("callbacks need a process on the first node. Start this program with `srun python`.")
                return run_through_srun(request, allocation)
            return run_on_nodes(request, allocation, deliver, notify)
        except ShardfitError as error:
            if not error.is_delivered:
                requeue_if_stopped(error)
            raise


def run_on_nodes(
    request: JobRequest, allocation: Allocation | None, deliver: Deliver | None = None, notify: Notify | None = None
) -> Any:
    """Run a job from a process that is already on a compute node, either as one of srun's tasks or on its own."""
    if allocation and (step := allocation.step):
        allocation.check_every_node_works(len(step.nodes), "this srun")
        if step.tasks > 1:
            return run_as_task(request, allocation, step, deliver, notify)
    return _run_on_this_machine(request, notify)


def _run_on_this_machine(request: JobRequest, notify: Notify | None) -> Any:
    """Prepare the job in this process, and then start a rank for each device."""
    show_messages()
    with RunLock() as lock:
        with signals.interruptible():
            task = request.prepare(find_hardware(request.hardware, to_run=True), lock)
        if isinstance(task, AlreadyDone):
            return task.outcome
        with task.recording_an_early_end():
            return launch_here(task, task.hardware.devices, notify)


def _attempt(allocation: Allocation | None) -> Attempt:
    """Return the job's id and whether the job has been restarted, from the variables that SLURM and torchrun set."""
    is_repeat = number("TORCHELASTIC_RESTART_COUNT") > 0
    if allocation:
        return Attempt(allocation.name, is_repeat or allocation.restarts > 0, allocation.array_task)
    return Attempt(os.environ.get("TORCHELASTIC_RUN_ID"), is_repeat)
