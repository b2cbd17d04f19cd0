"""Comparing the number of GPUs that a run would use with the number that SLURM allocated to the job."""

import logging
import os
import re
from contextlib import suppress

from launcher.errors import Refusal
from launcher.hardware.devices import Hardware
from launcher.launch.slurm.allocation import Allocation, gpu_count, gpus_per_task, host_names, number, sbatch_lines
from launcher.launch.slurm.queue import SlurmFailed, ask
from launcher.utils.units import counted

log = logging.getLogger(__name__)


def check_every_gpu_works(hardware: Hardware, allocation: Allocation | None) -> None:
    """Check that the run uses all of the SLURM job's GPUs.

    If some would be idle, raise `Refusal`, or only log a warning if other runs in the same job may be using them.
    """
    if not allocation or not hardware.on_gpus:
        return
    if len(list(host_names(os.environ.get("SLURM_JOB_NODELIST", "")))) > allocation.nodes:
        # The job lists more nodes than SLURM_JOB_NUM_NODES says. This means that the user lowered that variable to give
        # this run only some of the nodes, so skip the check.
        return
    granted = granted_gpus(allocation)
    used = len(hardware.devices)
    if used >= granted:
        return
    shortfall = f"job {allocation.name} was granted {granted} GPUs, and this run would use {counted(used, 'GPU')}."
    if _may_be_one_of_several(allocation):
        log.warning("%s The others stay idle, unless they are for other runs.", shortfall)
        return
    lines = sbatch_lines(allocation.nodes, -(-granted // allocation.nodes))
    raise Refusal("idle-gpu", f"{shortfall}\n  Write `shardfit train ...` alone, with no srun, under:{lines}")


def granted_gpus(allocation: Allocation) -> int:
    """Return the number of GPUs that SLURM allocated to the job.

    Each way of requesting GPUs sets different environment variables, and under srun some of them count only the GPUs of
    that srun. So the result is the largest count that any variable, or scontrol, gives.
    """
    tasks = number("SLURM_NTASKS", number("SLURM_NTASKS_PER_NODE", 1) * allocation.nodes)
    on_first_node = len(list(filter(None, os.environ.get("SLURM_JOB_GPUS", "").split(","))))
    counts = [
        gpu_count(os.environ.get("SLURM_GPUS", "")),
        gpu_count(os.environ.get("SLURM_GPUS_PER_NODE", "")) * allocation.nodes,
        gpus_per_task() * tasks,
        max(on_first_node, number("SLURM_GPUS_ON_NODE")),
    ]
    with suppress(SlurmFailed):
        granted = re.search(r"\bJOB_GRES=(\S+)", ask("scontrol", "--details", "show", "job", allocation.name))
        counts.append(gpu_count(",".join(re.findall(r"\bgpu[:=][^,(]*", granted[1]))) if granted else 0)
    return max(counts)


def _may_be_one_of_several(allocation: Allocation) -> bool:
    """Return whether other runs may share this SLURM job, and so may be using the GPUs that this run leaves idle.

    A run is one shardfit command. It is assumed to have the job to itself only if it spans several nodes, has several
    srun tasks, or was started by the job's only srun call.
    """
    if allocation.nodes > 1 or (allocation.step and allocation.step.tasks > 1):
        return False
    if not allocation.step or allocation.step.id > 0:
        return True
    with suppress(SlurmFailed):
        steps = ask("squeue", "--noheader", "--steps", f"--jobs={allocation.name}", "--format=%i").split()
        return sum(step.rpartition(".")[2].isdecimal() for step in steps) > 1
    return True
