"""Finding out, from this process's ancestors, whether the SLURM job exists only to run shardfit.

If so, the job may be requeued. A job that also runs something else, such as a notebook, must not be requeued.
Environment variables cannot tell the two apart, because jobs inherit them.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

REQUEUE_VARIABLE = "SHARDFIT_REQUEUE"
_STEP_DAEMON = re.compile(r"slurmstepd: \[\d+\.(\w+)")
# A wrapper is a program that only runs the command that it is given. `_WRAPPERS` matches the names of executables such
# as `env`, and `_PYTHON_WRAPPERS` matches the names of Python scripts and modules such as `torchrun`.
_WRAPPERS = re.compile(
    r"(ba|da|z|k|t?c|fi)?sh|env|time(out)?|nice|nohup|stdbuf|taskset|numactl|make|srun|uv|pixi|(micro)?mamba"
    r"|apptainer|singularity|starter(-suid)?|enroot|s?init|tini"
)
_PYTHON_WRAPPERS = re.compile(r"shardfit|launcher(\..*)?|torchrun|torch\.distributed\.\w+|accelerate|conda|poetry")


def has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
        return True
    return False


def is_in_batch_script() -> bool:
    """Return whether the job's batch script started this process directly, and not through srun."""
    return _lineage(psutil.Process())[1] == "batch"


def is_what_the_job_runs(job: int) -> bool:
    """Return whether the job's batch script started this process, directly or through wrappers such as bash or srun.

    A process that was started through any other program, such as a notebook server, gives False.
    """
    override = os.environ.get(REQUEUE_VARIABLE)
    if override in (str(job), "0"):
        return override != "0"
    between, step = _lineage(psutil.Process())
    if "ipykernel" in sys.modules or os.environ.get("JPY_PARENT_PID") in {str(process.pid) for process in between}:
        return False
    # SLURM's slurmstepd daemon is not among the visible ancestors, as happens inside a container. So we cannot tell
    # what started this process. Assume that the batch script did, unless this process runs under Jupyter.
    if step is None:
        return "JPY_PARENT_PID" not in os.environ
    if has_terminal() or not all(map(_is_wrapper, between)):
        return False
    return step == "batch" or any(_is_srun_of_the_script(process, job) for process in psutil.process_iter())


def _lineage(process: psutil.Process) -> tuple[list[psutil.Process], str | None]:
    """Return the ancestors of `process`, up to but excluding SLURM's slurmstepd daemon, and the job step's name.

    The step name is a string such as "batch" or "0". It is None if no slurmstepd is among the ancestors.
    """
    between: list[psutil.Process] = []
    with suppress(psutil.Error):
        for parent in process.parents():
            if daemon := _STEP_DAEMON.match(" ".join(parent.cmdline())):
                return between, daemon[1]
            between.append(parent)
    return between, None


def _is_wrapper(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        program = Path(process.exe()).name
        if not program.startswith("python"):
            return bool(_WRAPPERS.fullmatch(program))
        script = next((word for word in process.cmdline()[1:] if not word.startswith("-")), "")
        return bool(_PYTHON_WRAPPERS.fullmatch(Path(script).name))
    # psutil cannot inspect the process, because it has ended or belongs to root, as a container runtime does. Assume
    # that it is a wrapper: a program that only runs the command that it is given.
    return True


def _is_srun_of_the_script(process: psutil.Process, job: int) -> bool:
    """Return whether `process` is an srun that the batch script of `job` started.

    Only wrapper programs, such as a shell or `env`, may lie between the script and the srun.
    """
    with suppress(psutil.Error):
        if process.name() == "srun" and process.environ().get("SLURM_JOB_ID") == str(job):
            between, step = _lineage(process)
            return step == "batch" and all(map(_is_wrapper, between))
    return False
