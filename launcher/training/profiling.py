"""`--profile`: a PyTorch trace of one step, from each rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from launcher.training.job import Job

log = logging.getLogger(__name__)

# The step to profile, counted from where the job starts or resumes. Earlier steps are not typical, because they compile
# kernels and fill the allocator's cache.
_PROFILED_STEP = 3


@contextmanager
def profiling_if_due(job: Job, step: int) -> Iterator[None]:
    """With --profile, trace the third step since the job started or resumed, or the last step if there are fewer."""
    if not job.profiles or step != min(job.steps_done + _PROFILED_STEP, job.steps):
        yield
        return
    activities = [ProfilerActivity.CPU]
    if job.plan.device_type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities, record_shapes=True) as profiler:
        yield
    folder = job.folder.path / "profile"
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"step-{step}-rank-{dist.get_rank()}.json.gz"))
    log.info("A trace of step %d from each rank is in %s. Perfetto opens them.", step, folder)
