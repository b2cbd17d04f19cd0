"""Running srun from a job's script or shell, in order to reach all of the job's nodes.

The job request is pickled, signed and written to each task's standard input, where `launch/srun_main.py` reads it. The
job's result or error comes back on task 0's standard output.
"""

import base64
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from launcher.errors import Refusal, RunFailed, ShardfitError, Stopped
from launcher.launch.job_request import JobRequest
from launcher.launch.slurm import environment
from launcher.launch.slurm.allocation import Allocation, gpus_per_task, sbatch_lines
from launcher.parallel.signing import KEY_VARIABLE, job_key, signed, verified
from launcher.utils import signals

# The prefix of the output line that carries the job's result, to tell that line from anything else that the tasks
# print.
MARK = b"shardfit-outcome:"
# These variables are removed from srun's environment when we start one task per node. They hold the per-task CPU and
# GPU settings that the user gave to sbatch or salloc, which would conflict with the flags that we pass to srun.
_PER_TASK = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
)


def run_through_srun(request: JobRequest, allocation: Allocation) -> Any:
    if not shutil.which("srun"):
        raise Refusal(
            "idle-gpu",
            "this job's nodes can be reached only with srun, which is not on PATH.\n"
            f"  Start shardfit with srun from outside its container, with:{sbatch_lines(allocation.nodes)}",
        )
    flags, dropped = _geometry(allocation)
    flags += ["--overlap"] if allocation.is_shell else []
    # Python's -P flag keeps the working folder off sys.path. Otherwise a user's own launcher.py would shadow this
    # package.
    program = [sys.executable, "-P", "-m", "launcher.launch.srun_main"]
    srun = subprocess.Popen(
        ["srun", *flags, "--export=ALL", "--input=all", "--kill-on-bad-exit=1", *program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment.for_srun(dropped) | {KEY_VARIABLE: job_key()},
        start_new_session=True,  # Keep the terminal's Ctrl-C from reaching srun, which would kill its tasks.
        preexec_fn=signals.die_with_parent,
    )
    return _outcome(_supervise(srun, signed(request)), srun.returncode)


def _geometry(allocation: Allocation) -> tuple[list[str], tuple[str, ...]]:
    """Return srun's flags for the task count and the CPUs per task, and the environment variables to unset for srun."""
    # If GPUs were allocated per task, start as many tasks as the SLURM job asked for. Starting only one task per node
    # would leave some GPUs unused.
    if gpus_per_task() or "SLURM_NTASKS_PER_GPU" in os.environ:
        cores = os.environ.get("SLURM_CPUS_PER_TASK")
        return [f"--cpus-per-task={cores}"] if cores else [], ()
    per_node = re.sub(r"\(x\d+\)", "", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1"))
    flags = [f"--nodes={allocation.nodes}", f"--ntasks={allocation.nodes}", "--ntasks-per-node=1"]
    return [*flags, f"--cpus-per-task={min(map(int, per_node.split(',')))}"], _PER_TASK


def _supervise(srun: subprocess.Popen[bytes], request: bytes) -> bytes:
    """Write `request` to srun's standard input, and return srun's standard output once srun has ended.

    A stop signal that this process receives meanwhile is forwarded to srun's tasks.
    """
    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(srun.communicate, request)
        has_forwarded_signal = False
        while not wait([talking], 0.1).done:
            if signals.is_urgent():
                srun.terminate()
            elif signals.received() and not has_forwarded_signal:
                # Ask the tasks to stop with SIGUSR1, which srun forwards to them. On SIGTERM or SIGINT, srun would kill
                # the tasks instead.
                srun.send_signal(signal.SIGUSR1)
                has_forwarded_signal = True
        return talking.result()[0]


def _outcome(printed: bytes, code: int) -> Any:
    """Extract the job's outcome from srun's output `printed`. Return the outcome, or raise it if it is an error.

    Everything else that the tasks printed is copied to standard error.
    """
    others, mark, rest = printed.partition(MARK)
    encoded, ending, later = rest.partition(b"\n")
    sys.stderr.write((others + later).decode(errors="replace"))
    number = signals.received()
    if not (mark and ending):
        raise Stopped(number.name) if number else RunFailed(f"srun ended with code {code}; its message is above.")
    outcome = verified(base64.b64decode(encoded))
    if isinstance(outcome, Stopped) and number:
        outcome.cause = number.name
    if isinstance(outcome, ShardfitError):
        raise outcome
    return outcome
