"""What started this process."""

import os

from launcher.launch.slurm.allocation import Allocation


def started_by_torchrun() -> bool:
    """Say whether torchrun started this process. Job scripts often export RANK by hand, so that alone is no proof."""
    is_described = all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    )
    return is_described and ("LOCAL_WORLD_SIZE" in os.environ or Allocation.here() is None)


def sees_all_files() -> bool:
    """Return whether a file that this process lacks is missing for the whole job. Another node may have its own."""
    return not started_by_torchrun() and "SLURM_JOB_ID" not in os.environ


def is_leader() -> bool:
    """Say whether this process speaks for all those that run the command under torchrun or srun."""
    if started_by_torchrun():
        return os.environ["RANK"] == "0"
    allocation = Allocation.here()
    return not (allocation and allocation.step and allocation.step.task > 0)
