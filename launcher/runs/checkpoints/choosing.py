"""Choosing the checkpoint that `export`, `evaluate` or `generate` reads, and keeping it on disk while it is read.

A live run deletes its old checkpoints, and readers take no lock. So a reader hard-links the checkpoint's files into a
temporary folder and reads those. If the run deletes the checkpoint before it is linked, the reader chooses again.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher.errors import BadInput, RunFailed
from launcher.runs.checkpoints.manifest import NAME, Damaged
from launcher.runs.checkpoints.store import HELD, Checkpoint, CheckpointStore
from launcher.runs.record import read_record, scoring_of
from launcher.utils.units import number_ranges

_TRIES = 20


@dataclass(frozen=True)
class CheckpointChoice:
    """Which checkpoint the user asked for with --step, --best or --last.

    With none of these flags, a run that has `output.keep_best` gives its best checkpoint by `train.best_by`.
    Any other run gives its newest checkpoint.
    """

    step: int | None = None
    best: bool = False
    last: bool = False

    def __post_init__(self) -> None:
        if (self.step is not None) + self.best + self.last > 1:
            raise BadInput("--step, --best and --last each choose a checkpoint. Give one of them.")


class _Deleted(Exception):
    """A live training run deleted the chosen checkpoint before the reader could hard-link its files to keep them."""


@contextmanager
def held_checkpoint(run: Path, wanted: CheckpointChoice) -> Iterator[Checkpoint]:
    """Yield the `wanted` checkpoint after verifying it. It stays readable in the block, even if the run deletes it.

    `run` is a run's folder, or the folder of a single checkpoint.
    """
    for _ in range(_TRIES):
        with ExitStack() as holding:
            try:
                checkpoint = _choose(run, wanted, partial(_hold, holding))
            except _Deleted:
                continue
            yield checkpoint
            return
    raise RunFailed(f"{run} deletes its checkpoints faster than they can be opened. Raise output.keep.")


def _choose(run: Path, wanted: CheckpointChoice, hold: Callable[[Path], Checkpoint]) -> Checkpoint:
    store = CheckpointStore(run)
    step = wanted.step
    if step is None and not (run / NAME).exists():
        newest = _newest(store, hold)
        step = _wanted_step(store, newest, wanted)
        if step in (None, newest.manifest.step):
            return newest
    if step is not None and step not in store.by_step():
        if wanted.step is None and max(store.by_step(), default=0) > newest.manifest.step:
            # `step` was the best step when `newest` was saved. The run is still training, and has since
            # saved a better checkpoint and deleted that of `step`. Raising `_Deleted` makes the caller choose again.
            raise _Deleted
        kept = number_ranges(sorted(store.by_step())) or "none"
        raise BadInput(f"{run} has no checkpoint of step {step}; it has {kept}. Choose with --step.")
    path = run if step is None else store.by_step().get(step, store.of_step(step))
    try:
        return hold(path)
    except Damaged as damage:
        raise BadInput(f"{path} cannot be used, because {damage}.") from None


def _wanted_step(store: CheckpointStore, newest: Checkpoint, wanted: CheckpointChoice) -> int | None:
    """Return the step that --last or --best selects. A result of None means the newest checkpoint's step.

    If neither flag is set, return the step whose weights the run uses for its final model.
    """
    if wanted.last:
        return newest.manifest.step
    if not wanted.best:
        return _result_step(store, newest)
    return _best_step(store, newest)


def _newest(store: CheckpointStore, hold: Callable[[Path], Checkpoint]) -> Checkpoint:
    if newest := store.newest_whole(set_aside=False, verified=hold):
        return newest
    if not store.run.exists():
        raise BadInput(f"there is no folder {store.run}. `shardfit runs` lists the runs.")
    raise BadInput(f"{store.run} has no whole checkpoint. Name a run that has saved one, or a model's folder.")


def _result_step(store: CheckpointStore, newest: Checkpoint) -> int | None:
    """Return the step whose weights are, or will be, in the run's final `model/` folder. None means the newest step."""
    # A finished run records the step of its final model in run.json, so prefer that record. The newest checkpoint also
    # records a best step, but that is out of date if the user reran the finished run with other settings, such as
    # `output.keep_best` or `train.best_by`.
    with suppress(BadInput):
        step = (read_record(store.run) or {}).get("result_step")
        if step in store.by_step():
            return step
    return newest.manifest.best


def _best_step(store: CheckpointStore, newest: Checkpoint) -> int:
    """Return the best step by the run's `train.best_by`. Raises `BadInput` if the run did not keep that step."""
    manifest = newest.manifest
    metric = manifest.scoring.best_metric
    kept_best = manifest.best
    # The run may have been repeated with another `train.best_by` since its newest checkpoint. run.json has that one.
    with suppress(BadInput):
        record = read_record(store.run)
        if record and scoring_of(record).best_metric != metric:
            metric = scoring_of(record).best_metric
            keeps_best = record.get("ending", {}).get("keeps_best")
            kept_best = manifest.best_by(metric, among=store.by_step()) if keeps_best else None
    if kept_best is not None:
        return kept_best
    best = manifest.best_by(metric)
    advice = "Train with output.keep_best=true, or choose with --step."
    if best is None:
        raise BadInput(f"{store.run} has no evaluation on record by which a step would be the best. {advice}")
    if best not in store.by_step():
        raise BadInput(f"the best step of {store.run} was {best}, and its checkpoint was not kept. {advice}")
    return best


def _hold(holding: ExitStack, path: Path) -> Checkpoint:
    """Hard-link a checkpoint's files into a temporary folder, so that they survive deletion, and verify them there.

    If the links cannot be made, as in a read-only run folder, verify and return the original checkpoint.
    """
    held = path
    with suppress(OSError):
        if path.parent.name == "checkpoints":
            scratch = tempfile.TemporaryDirectory(prefix=HELD, dir=path.parent.parent, ignore_cleanup_errors=True)
            # The hard-linked copy of the checkpoint is two levels below the run folder, like the original in
            # checkpoints/. So `parent.parent` is still the run folder, and relative paths resolve the same from both.
            links = Path(holding.enter_context(scratch)) / path.name
            held = shutil.copytree(path, links, copy_function=os.link)
    if not path.exists():
        raise _Deleted
    return Checkpoint.verified(held)
