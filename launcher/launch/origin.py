"""Finding out whether torchrun or srun started this process."""

import os

from launcher.launch.slurm.allocation import Allocation


def started_by_torchrun() -> bool:
    """Return whether torchrun started this process.

    SLURM scripts often export RANK themselves, so that variable alone does not prove it.
    """
    is_described = all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    )
    return is_described and ("LOCAL_WORLD_SIZE" in os.environ or Allocation.here() is None)


def sees_all_files() -> bool:
    """Return whether this process is sure to see the same file system as all of the job's other processes.

    This is False under torchrun or SLURM, where a file that is missing on this node may exist on another.
    """
    return not started_by_torchrun() and "SLURM_JOB_ID" not in os.environ


def is_one_of_several() -> bool:
    """Return whether torchrun or srun started other processes with this one, which share the job's devices."""
    allocation = Allocation.here()
    return started_by_torchrun() or bool(allocation and allocation.step and allocation.step.tasks > 1)


def is_leader() -> bool:
    """Return whether this process prints the output. Under torchrun or srun, only the first process does."""
    if started_by_torchrun():
        return os.environ["RANK"] == "0"
    allocation = Allocation.here()
    return not (allocation and allocation.step and allocation.step.task > 0)
