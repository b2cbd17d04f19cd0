"""The variables that SLURM's commands must not inherit. Each command reads them as if they were its own flags."""

import os
import re
from collections.abc import Iterable

# An srun leaves these to what it starts, and they describe its step and no other.
OF_A_STEP = ("SLURM_PTY_", "SLURM_CPU_BIND", "SLURM_MEM_BIND")
MEMORY = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}
_OF_OUTPUT = ("SLURM_LABELIO", "SLURM_STDOUTMODE", "SLURM_STDINMODE", "SRUN_OUTPUT", "SRUN_INPUT")
# They say how to reach the cluster, or are a user's own standing choice.
_NOT_OF_A_JOB = re.compile(r"SLURM_(CONF.*|CLUSTERS|JWT|HINT|UMASK|DEBUG_FLAGS|MPI_TYPE|ACCOUNT|BINDIR|HOME|ROOT)")
_SBATCH_SPELLINGS = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX", "switches": "REQ_SWITCH"}
# Whether or not the script has them, these flags would make another job of it, or hide its log or its number.
_ALWAYS_OURS = (
    *MEMORY, "array", "gpus", "gpus-per-node", "gpus-per-task", "gres", "gpu-bind", "tres-bind", "tres-per-task",
    "cpus-per-gpu", "error", "requeue", "no-requeue", "wait",
)  # fmt: skip


def for_queries() -> dict[str, str]:
    """Give the environment for squeue and scontrol, without a profile's filters and formats."""
    return _without(("SQUEUE_", "SCONTROL_", "SLURM_TIME_FORMAT"))


def for_srun(dropped: tuple[str, ...]) -> dict[str, str]:
    """Give the environment for an srun of our own. It takes only one way of asking for memory."""
    memory = tuple(name for name in MEMORY.values() if name in os.environ)
    return _without((*OF_A_STEP, *_OF_OUTPUT, *dropped, *(memory if len(memory) > 1 else ())))


def for_sbatch(script: str) -> tuple[dict[str, str], list[str]]:
    """Give the environment for submitting a script, and the SBATCH_ variables left out as they would override it."""
    flags = [*re.findall(r"^#SBATCH --([a-z-]+)", script, re.MULTILINE), *_ALWAYS_OURS]
    overriding = {f"SBATCH_{_SBATCH_SPELLINGS.get(flag, flag.upper().replace('-', '_'))}" for flag in flags}
    # Within an interactive job, the new one would inherit this one's tasks, memory and binding.
    inherited = _without(("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else OF_A_STEP)
    kept = {name: value for name, value in os.environ.items() if name in inherited or _NOT_OF_A_JOB.fullmatch(name)}
    return {name: value for name, value in kept.items() if name not in overriding}, sorted(overriding & kept.keys())


def _without(prefixes: Iterable[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(tuple(prefixes))}
