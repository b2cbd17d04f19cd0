"""`shardfit train`. One process prepares the job (`preparation/job.py`), and each rank runs it (`training/run.py`)."""

from pathlib import Path
from typing import TYPE_CHECKING

from launcher.events import Listener
from launcher.hardware.devices import Hardware
from launcher.launch.job_request import AlreadyDone, JobRequest
from launcher.launch.slurm.allocation import Allocation
from launcher.launch.slurm.grant import check_every_gpu_works
from launcher.launch.start import start_job
from launcher.runs.lock import RunLock

if TYPE_CHECKING:
    from launcher.launch.planned_task import PlannedTask


def train(request: "TrainingRequest", listener: Listener | None) -> Path:
    """Train, and return the run folder.

    If one of the user's Python callbacks raises an error, that error is re-raised here, after the run has been saved.
    """
    run: Path = start_job(request, listener)
    if listener and listener.error:
        raise listener.error
    return run


class TrainingRequest(JobRequest):
    is_resumable = True

    def prepare(self, hardware: Hardware, lock: RunLock) -> "PlannedTask | AlreadyDone":
        # Import these late, because they import transformers, which takes seconds. Some processes only start other
        # processes. They never call this method, and so skip the slow import.
        from launcher.launch.training_task import TrainingTask
        from launcher.preparation.job import prepare_job
        from launcher.training.job import Job

        check_every_gpu_works(hardware, Allocation.here())
        job = prepare_job(self, hardware, lock)
        if not isinstance(job, Job):
            return AlreadyDone(job.path)
        return TrainingTask(hardware, self.stall_timeout, job, self)
