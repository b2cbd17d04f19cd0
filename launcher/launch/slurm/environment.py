"""Cleaning the environment for srun, sbatch and squeue, which read many variables as if they were flags."""

import os
import re
from collections.abc import Iterable

# Prefixes of the variables that describe one srun's step. They would be wrong for any other step or job.
OF_A_STEP = ("SLURM_PTY_", "SLURM_CPU_BIND", "SLURM_MEM_BIND")
# The three flags that ask for memory, and the variable that each sets.
MEMORY = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}
_OF_OUTPUT = ("SLURM_LABELIO", "SLURM_STDOUTMODE", "SLURM_STDINMODE", "SRUN_OUTPUT", "SRUN_INPUT")
# Variables to keep for sbatch: they locate the cluster or are the user's own settings, and describe no job.
_NOT_OF_A_JOB = re.compile(r"SLURM_(CONF.*|CLUSTERS|JWT|HINT|UMASK|DEBUG_FLAGS|MPI_TYPE|ACCOUNT|BINDIR|HOME|ROOT)")
# Flags whose SBATCH_ variable is not simply the flag's name in capitals.
_SBATCH_SPELLINGS = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX", "switches": "REQ_SWITCH"}
# The variables for these flags are dropped even if the script does not set the flag. They would change the planned job,
# or hide its log or its id.
_ALWAYS_OURS = (
    *MEMORY, "array", "gpus", "gpus-per-node", "gpus-per-task", "gres", "gpu-bind", "tres-bind", "tres-per-task",
    "cpus-per-gpu", "error", "requeue", "no-requeue", "wait",
)  # fmt: skip


def for_queries() -> dict[str, str]:
    """Return the environment for squeue and scontrol, without the user's own filters and output formats."""
    return _without(("SQUEUE_", "SCONTROL_", "SLURM_TIME_FORMAT"))


def for_srun(dropped: tuple[str, ...]) -> dict[str, str]:
    """Return the environment for the srun that shardfit runs, without the variables that begin with `dropped`."""
    # srun fails if memory is asked for in more than one way.
    memory = tuple(name for name in MEMORY.values() if name in os.environ)
    return _without((*OF_A_STEP, *_OF_OUTPUT, *dropped, *(memory if len(memory) > 1 else ())))


def for_sbatch(script: str) -> tuple[dict[str, str], list[str]]:
    """Return the environment for sbatch, and the SBATCH_ variables dropped because they would override the script."""
    flags = [*re.findall(r"^#SBATCH --([a-z-]+)", script, re.MULTILINE), *_ALWAYS_OURS]
    overriding = {f"SBATCH_{_SBATCH_SPELLINGS.get(flag, flag.upper().replace('-', '_'))}" for flag in flags}
    # Submitted from an interactive job, the new job would inherit that job's tasks, memory and binding.
    inherited = _without(("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else OF_A_STEP)
    kept = {name: value for name, value in os.environ.items() if name in inherited or _NOT_OF_A_JOB.fullmatch(name)}
    return {name: value for name, value in kept.items() if name not in overriding}, sorted(overriding & kept.keys())


def _without(prefixes: Iterable[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(tuple(prefixes))}
