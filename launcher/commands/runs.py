"""`shardfit runs`: working out each run's state from its folder, the lock on that folder, and SLURM's queue."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from launcher.errors import BadInput
from launcher.launch.slurm.queue import REQUEUED_AFTER, SlurmFailed, job_states
from launcher.reporting.naming import run_names
from launcher.reporting.run_files import read_lines
from launcher.results.ranking import Entrant, standings
from launcher.runs.lock import is_in_use
from launcher.runs.record import read_record, runs_under
from launcher.utils.places import runs_folder

log = logging.getLogger(__name__)

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "EXPEDITING", "SUSPENDED")
_FAILED = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "TIMEOUT")
_RECENT_STEPS = 20


@dataclass(frozen=True)
class _FolderState:
    """A snapshot of the files and the lock in a run's folder, from which the run's state is worked out."""

    is_alive: bool  # Whether a live process holds the folder's lock.
    record: dict[str, Any]  # The content of run.json.
    submitted: str | None  # The id of the SLURM job that `shardfit submit` created for the run.
    has_log: bool  # Whether the log file of the submitted SLURM job exists.
    has_begun: bool  # Whether the folder has plan.json, which shows that a job has started this run.

    @property
    def jobs(self) -> list[str]:
        # Keep only SLURM job ids. Under torchrun, the "job" in run.json is torchrun's run id, which SLURM does not
        # know.
        named = (self.submitted, self.record.get("job"))
        return [job for job in named if isinstance(job, str) and re.fullmatch(r"\d+(_\d+)?", job)]


def list_runs(places: Iterable[Path]) -> list[dict[str, Any]]:
    """Describe each run in or under the folders `places`.

    The most recently changed run is last, except that the runs of a sweep come together, with the best first.
    """
    seen = {folder: _look_at(folder) for folder in _run_folders(list(places))}
    states: dict[str, str] | None = {}
    if any(snapshot.jobs for snapshot in seen.values()):
        try:
            states = job_states()
        except SlurmFailed as failure:
            log.warning("SLURM cannot be asked (%s), so a run that waits in its queue may show as stopped.", failure)
            states = None
    names = run_names({folder: snapshot.record for folder, snapshot in seen.items()})
    rows = {}
    entrants = []
    for folder, snapshot in seen.items():
        rows[folder], entrant = _describe(folder, names[folder], snapshot, states)
        entrants.append(entrant)
    return [rows[folder] | standing.as_json() for folder, standing in standings(entrants).items()]


def _run_folders(places: list[Path]) -> list[Path]:
    for place in places:
        if not place.exists():
            raise BadInput(f"there is no folder {place}.")
    if not places:  # By default, search the working folder too, because a run that sets output.dir is often there.
        places = [runs_folder(), *(file.parent for file in Path.cwd().glob("*/run.json"))]
    runs = {run for place in places for run in runs_under(place)}
    return sorted(runs, key=lambda run: ((run / "run.json").stat().st_mtime, run))


def _look_at(folder: Path) -> _FolderState:
    # Check the lock before reading run.json. A run writes its outcome to run.json and then releases the lock. If
    # run.json were read first, the run could end between the two reads. We would then see no outcome and no lock, and
    # wrongly report the run as killed.
    is_alive = is_in_use(folder)
    try:
        record = read_record(folder) or {}
    except BadInput as error:
        record = {"failed": str(error)}
    submitted = None
    with suppress(OSError, UnicodeError):
        job = (folder / ".job").read_text().strip()
        # The .job file holds the id of the submitted job. Ignore that id if a different job has written run.json since.
        is_newest = (folder / ".job").stat().st_mtime >= (folder / "run.json").stat().st_mtime
        if job == record.get("job") or is_newest:
            submitted = job
    has_log = any((place / f"slurm-{submitted}.log").exists() for place in (folder, folder.parent))
    return _FolderState(is_alive, record, submitted, has_log, has_begun=(folder / "plan.json").exists())


def _describe(
    folder: Path, name: str, seen: _FolderState, states: dict[str, str] | None
) -> tuple[dict[str, Any], Entrant]:
    """Return one run's row in the output of `shardfit runs`, and what is needed to rank the run.

    `states` maps each SLURM job id to that job's state. It is None if squeue failed.
    """
    known = states or {}
    waiting = [job for job in seen.jobs if known.get(job) in _WAITING]
    # Choose the SLURM job id to show. Prefer a job that is waiting in the queue. Otherwise prefer the job named in
    # run.json if the run's process is alive, and the job that `shardfit submit` created if it is not.
    candidates = waiting or (seen.jobs[::-1] if seen.is_alive else seen.jobs)
    job = candidates[0] if candidates else None
    state, reason = _state(seen, in_slurm=known.get(job or ""), has_asked=states is not None)
    try:
        lines = read_lines(folder)
    except BadInput as error:
        lines = []
        reason = str(error)
    step = int(lines[-1].step) if lines else 0
    steps = seen.record.get("steps")
    losses = {int(line.step): line.eval_loss for line in lines if line.eval_loss is not None}
    left = steps - step if lines and isinstance(steps, int) and state != "done" else None
    entrant = Entrant(folder, name, seen.record, lines, is_done=state == "done")
    best = entrant.best_step
    row = {
        "run": str(folder),
        "name": name,
        "state": state,
        "reason": reason,
        "step": step,
        "steps": steps,
        "loss": lines[-1].loss if lines else None,
        "eval_loss": losses[max(losses)] if losses else None,
        "best_step": best,
        "best_eval_loss": None if best is None else losses[best],
        "seconds_left": left and left * median(line.seconds for line in lines[-_RECENT_STEPS:]),
        "job": job,
    }
    return row, entrant


def _state(seen: _FolderState, in_slurm: str | None, has_asked: bool) -> tuple[str, str | None]:
    """Return a run's state, such as "running" or "failed", and the reason if the run stopped or failed.

    `in_slurm` is the state that SLURM reports for the run's job. `has_asked` is False if SLURM could not be queried.
    """
    record = seen.record
    # True if a SLURM job was submitted for this run, but has not yet written run.json. What run.json says is then out
    # of date.
    is_to_come = seen.submitted is not None and record.get("job") != seen.submitted
    # SLURM's state RUNNING does not prove that training is under way. For example, an interactive job stays RUNNING
    # after training ends. So that state is trusted only if the job is still expected to start or resume training.
    may_start = is_to_come or (seen.submitted and not record.get("finished")) or record.get("stopped") in REQUEUED_AFTER
    if seen.is_alive or (in_slurm == "RUNNING" and may_start):
        return "running", None
    if in_slurm in _WAITING or (is_to_come and not has_asked and not seen.has_log):
        return "queued", None
    has_failed = in_slurm in _FAILED or (seen.has_log and in_slurm is None and not record.get("finished"))
    if is_to_come and has_failed:
        return "failed", "its job ended before a step; see its log"
    if is_to_come and not seen.has_begun:
        return "stopped", "cancelled before its first step"
    if record.get("finished"):
        return "done", None
    if "stopped" in record:
        return "stopped", f"by {record['stopped']}"
    if "failed" in record:
        return "failed", str(record["failed"])
    return "failed", "killed" + (f"; SLURM says {in_slurm}" if in_slurm in (*_FAILED, "CANCELLED") else "")
