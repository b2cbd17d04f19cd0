"""Comparing the GPUs that a run would use with those that its job was granted."""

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
    """Refuse a run that would leave some of its job's GPUs idle; or warn, if they may be meant for other runs."""
    if not allocation or not hardware.on_gpus:
        return
    if len(list(host_names(os.environ.get("SLURM_JOB_NODELIST", "")))) > allocation.nodes:
        return  # SLURM_JOB_NUM_NODES was lowered, to give this run a part of the job.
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
    """Count the GPUs that the job was granted, as the largest count that any source gives.

    Each way of asking for GPUs sets different variables, and inside a step some of them describe only that step.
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
    """Return whether the idle GPUs may be for other runs: the user chose the GPUs, or the job has other steps."""
    if allocation.nodes > 1 or (allocation.step and allocation.step.tasks > 1):
        return False
    if not allocation.step or allocation.step.id > 0:
        return True
    with suppress(SlurmFailed):
        steps = ask("squeue", "--noheader", "--steps", f"--jobs={allocation.name}", "--format=%i").split()
        return sum(step.rpartition(".")[2].isdecimal() for step in steps) > 1
    return True
