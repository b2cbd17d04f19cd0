"""`shardfit runs`: the state of each run, from its folder, its lock and SLURM's queue."""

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
from launcher.runs.lock import is_in_use
from launcher.runs.record import read_record
from launcher.utils.places import runs_folder

log = logging.getLogger(__name__)

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "EXPEDITING", "SUSPENDED")
_FAILED = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "TIMEOUT")
_RECENT_STEPS = 20


@dataclass(frozen=True)
class _FolderState:
    """A run's folder at one moment. `submitted` is the job that `shardfit submit` made for it."""

    is_alive: bool
    record: dict[str, Any]
    submitted: str | None
    has_log: bool
    has_begun: bool

    @property
    def jobs(self) -> list[str]:
        named = (self.submitted, self.record.get("job"))  # Under torchrun, the second is not SLURM's.
        return [job for job in named if isinstance(job, str) and re.fullmatch(r"\d+(_\d+)?", job)]


def list_runs(places: Iterable[Path]) -> list[dict[str, Any]]:
    """Describe the runs in or under some folders, the most recently changed last."""
    seen = {folder: _look_at(folder) for folder in _run_folders(list(places))}
    states: dict[str, str] | None = {}
    if any(one.jobs for one in seen.values()):
        try:
            states = job_states()
        except SlurmFailed as failure:
            log.warning("SLURM cannot be asked (%s), so a run that waits in its queue may show as stopped.", failure)
            states = None
    names = run_names({folder: one.record for folder, one in seen.items()})
    return [
        {"run": str(folder), "name": names[folder]} | _describe(folder, one, states) for folder, one in seen.items()
    ]


def _run_folders(places: list[Path]) -> list[Path]:
    for place in places:
        if not place.exists():
            raise BadInput(f"there is no folder {place}.")
    if not places:  # A run with an output.dir is often beside the user.
        places = [runs_folder(), *(file.parent for file in Path.cwd().glob("*/run.json"))]
    patterns = ("run.json", "*/run.json", "*/*/run.json")  # A sweep's runs may lie within one output.dir.
    files = {file.resolve() for place in places for pattern in patterns for file in place.glob(pattern)}
    return [file.parent for file in sorted(files, key=lambda file: (file.stat().st_mtime, file))]


def _look_at(folder: Path) -> _FolderState:
    # The lock first: a run that ends meanwhile has by then written how.
    is_alive, submitted = is_in_use(folder), None
    try:
        record = read_record(folder) or {}
    except BadInput as error:
        record = {"failed": str(error)}
    with suppress(OSError, UnicodeError):
        job, age = (
            (folder / ".job").read_text().strip(),
            [(folder / name).stat().st_mtime for name in (".job", "run.json")],
        )
        submitted = job if job == record.get("job") or age[0] >= age[1] else None  # Or it was run otherwise since.
    has_log = any((place / f"slurm-{submitted}.log").exists() for place in (folder, folder.parent))
    return _FolderState(is_alive, record, submitted, has_log, (folder / "plan.json").exists())


def _describe(folder: Path, seen: _FolderState, states: dict[str, str] | None) -> dict[str, Any]:
    known = states or {}
    waiting = [job for job in seen.jobs if known.get(job) in _WAITING]
    job = next(iter(waiting or (seen.jobs[::-1] if seen.is_alive else seen.jobs)), None)
    state, reason = _state(seen, known.get(job or ""), states is not None)
    try:
        lines = read_lines(folder)
    except BadInput as error:
        lines, reason = [], str(error)
    step, steps = int(lines[-1].step) if lines else 0, seen.record.get("steps")
    losses = {int(line.step): line.eval_loss for line in lines if line.eval_loss is not None}
    left = steps - step if lines and isinstance(steps, int) and state != "done" else None
    best = min(losses, key=losses.__getitem__, default=None)
    return {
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


def _state(seen: _FolderState, in_slurm: str | None, has_asked: bool) -> tuple[str, str | None]:
    record = seen.record
    # Whether a submitted job has yet to take the folder over, so that the record is not of that job.
    is_to_come = seen.submitted is not None and record.get("job") != seen.submitted
    # Any other job, such as a shell's, may well outlast its run.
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
    for state in ("stopped", "failed"):
        if state in record:
            return state, f"by {record[state]}" if state == "stopped" else str(record[state])
    return "failed", "killed" + (f"; SLURM says {in_slurm}" if in_slurm in (*_FAILED, "CANCELLED") else "")
