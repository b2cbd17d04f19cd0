"""Cleaning the environment for srun, sbatch and squeue, which read many variables as if they were flags."""

import os
import re
from collections.abc import Iterable

# Prefixes of the environment variables that describe one particular srun call. Their values would be wrong for any
# other srun call or job, so they are not passed on.
OF_A_STEP = ("SLURM_PTY_", "SLURM_CPU_BIND", "SLURM_MEM_BIND")
# Maps each of SLURM's three flags for requesting memory to the environment variable that the flag sets.
MEMORY = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}
_OF_OUTPUT = ("SLURM_LABELIO", "SLURM_STDOUTMODE", "SLURM_STDINMODE", "SRUN_OUTPUT", "SRUN_INPUT")
# Matches the SLURM_ variables that are always passed on to sbatch. They locate the cluster or hold the user's own
# settings, and do not describe the current job.
_NOT_OF_A_JOB = re.compile(r"SLURM_(CONF.*|CLUSTERS|JWT|HINT|UMASK|DEBUG_FLAGS|MPI_TYPE|ACCOUNT|BINDIR|HOME|ROOT)")
# sbatch can also read each flag from an environment variable, such as SBATCH_PARTITION for --partition. These flags
# have irregular variable names. For example, --time is read from SBATCH_TIMELIMIT.
_SBATCH_SPELLINGS = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX", "switches": "REQ_SWITCH"}
# sbatch flags whose environment variables, such as SBATCH_GPUS for --gpus, are always removed before submitting a job.
# Most would make the job differ from its plan. --error would move the job's error output out of its log, and --wait
# would keep sbatch from returning with the job's id.
_ALWAYS_OURS = (
    *MEMORY, "array", "gpus", "gpus-per-node", "gpus-per-task", "gres", "gpu-bind", "tres-bind", "tres-per-task",
    "cpus-per-gpu", "error", "requeue", "no-requeue", "wait",
)  # fmt: skip


def for_queries() -> dict[str, str]:
    """Return the environment for squeue and scontrol, without the user's own filters and output formats."""
    return _without(("SQUEUE_", "SCONTROL_", "SLURM_TIME_FORMAT"))


def for_srun(dropped: tuple[str, ...]) -> dict[str, str]:
    """Return the environment in which shardfit calls srun. `dropped` has name prefixes of extra variables to remove."""
    # srun fails if more than one of the memory variables is set, so in that case remove them all.
    memory = tuple(name for name in MEMORY.values() if name in os.environ)
    return _without((*OF_A_STEP, *_OF_OUTPUT, *dropped, *(memory if len(memory) > 1 else ())))


def for_sbatch(script: str) -> tuple[dict[str, str], list[str]]:
    """Return the environment in which to submit `script`, and the names of the SBATCH_ variables removed from it.

    Those variables are removed because they would override the script's own #SBATCH lines.
    """
    flags = [*re.findall(r"^#SBATCH --([a-z-]+)", script, re.MULTILINE), *_ALWAYS_OURS]
    overriding = {f"SBATCH_{_SBATCH_SPELLINGS.get(flag, flag.upper().replace('-', '_'))}" for flag in flags}
    # When submitting from inside another job, remove the SLURM variables that describe that job. Otherwise the new job
    # would inherit its task count, memory and CPU binding.
    inherited = _without(("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else OF_A_STEP)
    kept = {name: value for name, value in os.environ.items() if name in inherited or _NOT_OF_A_JOB.fullmatch(name)}
    return {name: value for name, value in kept.items() if name not in overriding}, sorted(overriding & kept.keys())


def _without(prefixes: Iterable[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(tuple(prefixes))}
