"""Reaching a job's nodes from its script or shell. The request goes to srun's input, and the outcome comes back."""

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

MARK = b"shardfit-outcome:"
# They would contradict one task for each node.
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
    # -P keeps the working folder off the path, where a user's launcher.py would hide this package.
    program = [sys.executable, "-P", "-m", "launcher.launch.srun_main"]
    srun = subprocess.Popen(
        ["srun", *flags, "--export=ALL", "--input=all", "--kill-on-bad-exit=1", *program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment.for_srun(dropped) | {KEY_VARIABLE: job_key()},
        start_new_session=True,  # Ctrl-C would make srun kill its tasks.
        preexec_fn=signals.die_with_parent,
    )
    return _outcome(_supervise(srun, signed(request)), srun.returncode)


def _geometry(allocation: Allocation) -> tuple[list[str], tuple[str, ...]]:
    """List srun's flags, and the variables that it must not see."""
    if gpus_per_task() or "SLURM_NTASKS_PER_GPU" in os.environ:  # Fewer tasks than the job's would get fewer GPUs.
        cores = os.environ.get("SLURM_CPUS_PER_TASK")
        return [f"--cpus-per-task={cores}"] if cores else [], ()
    per_node = re.sub(r"\(x\d+\)", "", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1"))
    flags = [f"--nodes={allocation.nodes}", f"--ntasks={allocation.nodes}", "--ntasks-per-node=1"]
    return [*flags, f"--cpus-per-task={min(map(int, per_node.split(',')))}"], _PER_TASK


def _supervise(srun: subprocess.Popen[bytes], request: bytes) -> bytes:
    with ThreadPoolExecutor(1) as pool:
        talking, has_passed_on = pool.submit(srun.communicate, request), False
        while not wait([talking], 0.1).done:
            if signals.is_urgent():
                srun.terminate()
            elif signals.received() and not has_passed_on:
                srun.send_signal(signal.SIGUSR1)  # The only kind that it passes on without ending the step.
                has_passed_on = True
        return talking.result()[0]


def _outcome(printed: bytes, code: int) -> Any:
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
