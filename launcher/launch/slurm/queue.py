"""Asking SLURM for a job's state and time limit, and requeueing the job.

A run that nears its time limit, or gets SIGUSR1 or SIGUSR2, saves a checkpoint and raises `Stopped`. One process then
calls `requeue_if_due`, which runs `scontrol requeue`. SLURM later runs the same script again, and the run resumes.

A job is not requeued if it was cancelled, is interactive, or runs other programs besides shardfit. A job is also not
requeued after several starts in a row that saved no progress, since it would otherwise be requeued for ever.
"""

import json
import logging
import math
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from launcher.errors import Stopped
from launcher.launch.slurm import environment
from launcher.launch.slurm.allocation import Allocation, number
from launcher.launch.slurm.lineage import REQUEUE_VARIABLE, is_what_the_job_runs
from launcher.utils import signals
from launcher.utils.disk import replace_json
from launcher.utils.places import cache_folder

log = logging.getLogger(__name__)

MAX_FRUITLESS_RESTARTS = 3
# A job is requeued if it stopped for one of these reasons.
REQUEUED_AFTER = (Stopped.TIME_LIMIT, "SIGUSR1", "SIGUSR2")


class SlurmFailed(Exception):
    """A SLURM command is missing, timed out or failed."""


def ask(*command: str, variables: dict[str, str] | None = None) -> str:
    """Run a SLURM command, and return its output. If `variables` is given, it is the command's whole environment."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            stdin=subprocess.DEVNULL,
            env=environment.for_queries() if variables is None else variables,
        )
    except FileNotFoundError:
        raise SlurmFailed(f"{command[0]} is not on PATH") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmFailed(str(error)) from None
    if done.returncode:
        raise SlurmFailed(done.stderr.strip() or f"{command[0]} ended with code {done.returncode}")
    return done.stdout.strip()


@dataclass(frozen=True)
class JobStatus:
    state: str
    is_batch: bool
    may_requeue: bool
    seconds_left: float | None
    reason: str

    @classmethod
    def of(cls, job: str) -> "JobStatus":
        columns = "State:30,BatchFlag:5,Requeue:5,TimeLeft:30,Reason:60"
        fields = ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}").split()
        if len(fields) < 5:
            raise SlurmFailed(f"squeue does not list job {job}")
        return cls(
            state=fields[0],
            is_batch=fields[1] != "0",
            may_requeue=fields[2] != "0",
            seconds_left=parse_time_left(fields[3]),
            reason=fields[4],
        )


def job_states() -> dict[str, str]:
    """Return the state of every job that squeue still lists, keyed by job id: "12", or "12_3" for an array task."""
    listed = ask("squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i %T")
    return {job: state for job, _, state in (line.strip().partition(" ") for line in listed.splitlines())}


def parse_time_left(written: str) -> float | None:
    """Convert squeue's TimeLeft field to seconds. A job without a limit gives infinity.

    Returns None for "INVALID", which squeue prints both when the limit has passed and when it is over a year away.
    """
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", written)
    if not match:
        return None if written == "INVALID" else math.inf
    return sum(int(part or 0) * size for part, size in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


class TimeLimit:
    """Tracks how much time the SLURM job has left.

    An administrator can change the limit while the job runs. So the limit is looked up again every 5 minutes, and every
    10 seconds when the end is near.
    """

    def __init__(self, allocation: Allocation | None) -> None:
        self._allocation = allocation
        # When the job's time runs out, and when SLURM was last asked about that. Both are `time.monotonic` values.
        self._end = math.inf
        self._asked_at = -math.inf

    def ends_within(self, seconds: float) -> bool:
        now = time.monotonic()
        interval = 10 if self._end - now < seconds else 300
        if self._allocation and now - self._asked_at > interval:
            self._look_up(self._allocation)
        return self._end - time.monotonic() < seconds

    def _look_up(self, allocation: Allocation) -> None:
        is_first = self._asked_at == -math.inf
        self._asked_at = time.monotonic()
        try:
            left = JobStatus.of(allocation.name).seconds_left
            if left is not None:
                self._end = self._asked_at + left
        except SlurmFailed as failure:
            if is_first and (end := number("SLURM_JOB_END_TIME")):
                self._end = time.monotonic() + end - time.time()
            elif is_first:
                log.warning("the job's time limit is unknown (%s). Add `#SBATCH --signal=USR1@300`.", failure)


def requeue_if_due(stop: Stopped, allocation: Allocation) -> None:
    """Requeue the SLURM job if its time limit, SIGUSR1 or SIGUSR2 stopped the run, and requeueing is allowed.

    `stop.outlook` is set to a sentence that tells the user what happens next. Once the job is requeued, SLURM ends its
    current processes at once.
    """
    is_hopeless = _count_fruitless(stop, allocation) >= MAX_FRUITLESS_RESTARTS
    # Retry when a requeue is expected, because a busy SLURM controller drops some calls.
    tries = 3 if stop.cause in REQUEUED_AFTER else 1
    for tries_left in reversed(range(tries)):
        try:
            stop.outlook = _requeue(stop, allocation, is_hopeless) or stop.outlook
            return
        except SlurmFailed as failure:
            if tries_left:
                time.sleep(2)
            elif stop.cause in REQUEUED_AFTER:
                stop.outlook = f"The job could not be requeued ({failure}), so submit it again."


def _requeue(stop: Stopped, allocation: Allocation, is_hopeless: bool) -> str | None:
    """Requeue the job if that is allowed, and return a sentence that tells the user whether it was requeued.

    Returns None if requeueing does not apply at all, as for an interactive or a cancelled job.
    """
    status = JobStatus.of(allocation.name)
    latest = signals.received()
    is_warning = stop.cause in REQUEUED_AFTER and (latest is None or latest.name in REQUEUED_AFTER)
    # scancel and the time limit both send SIGTERM, so use SLURM's status to tell them apart. A cancelled job must not
    # be requeued.
    is_due = (is_warning and status.state == "RUNNING") or status.reason == "TimeLimit"
    if not (status.is_batch and is_due):
        return None
    if not is_what_the_job_runs(allocation.id):
        return (
            "The job runs more than this command, so it is not requeued. Run the same command to go on; or, if the "
            f"job is only for this, put `export {REQUEUE_VARIABLE}=$SLURM_JOB_ID` in its script."
        )
    if not status.may_requeue:
        return "The job may not be requeued, so submit it again; `#SBATCH --requeue` would allow it."
    if is_hopeless:
        reason = f"{MAX_FRUITLESS_RESTARTS} starts in a row have saved no step"
        return f"The job is not requeued, because {reason}. Submit it with more time."
    ask("scontrol", "requeue", allocation.name)
    return f"Job {allocation.name} is requeued, and will go on from there."


def _count_fruitless(stop: Stopped, allocation: Allocation) -> int:
    """Record whether the job saved any progress since SLURM last started or restarted it.

    Returns the number of consecutive starts that saved no progress.
    """
    # A file in the run folder counts how many times in a row the job started and saved no progress. If the job was
    # stopped before it knew its run folder, the file is in shardfit's cache folder instead.
    early = cache_folder() / "requeues" / f"{allocation.name}.json"
    file = stop.run / ".requeues.json" if stop.run else early
    count = 0 if stop.has_advanced else 1
    with suppress(OSError, ValueError, KeyError, TypeError):
        last = json.loads(file.read_bytes())
        if (last["job"], last["step"]) == (allocation.name, stop.step):
            count += last["fruitless"]
    with suppress(OSError):
        if stop.has_advanced:
            early.unlink(missing_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_json(file, {"job": allocation.name, "step": stop.step, "fruitless": count})
    return count
