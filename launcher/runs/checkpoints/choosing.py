"""Choosing the checkpoint that a command reads, and holding on to it, since a live run deletes its old ones."""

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
from launcher.runs.record import read_record
from launcher.utils.units import number_ranges

_TRIES = 20


@dataclass(frozen=True)
class CheckpointChoice:
    """Which of a run's checkpoints is meant. With none of these it is the best if the run keeps that, or the last."""

    step: int | None = None
    best: bool = False
    last: bool = False

    def __post_init__(self) -> None:
        if (self.step is not None) + self.best + self.last > 1:
            raise BadInput("--step, --best and --last each choose a checkpoint. Give one of them.")


class _Deleted(Exception):
    pass


@contextmanager
def held_checkpoint(run: Path, wanted: CheckpointChoice) -> Iterator[Checkpoint]:
    """Yield a checkpoint that is whole and stays so. `run` may also be one checkpoint's folder."""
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
    store, step = CheckpointStore(run), wanted.step
    if step is None and not (run / NAME).exists():
        newest = _newest(store, hold)
        step = newest.manifest.step if wanted.last else newest.manifest.best if wanted.best else _result(store, newest)
        step = _best(store, newest) if wanted.best and step is None else step
        if step in (None, newest.manifest.step):
            return newest
    if step is not None and step not in store.by_step():
        if wanted.step is None and max(store.by_step(), default=0) > newest.manifest.step:
            raise _Deleted  # There is a better one by now.
        kept = number_ranges(sorted(store.by_step())) or "none"
        raise BadInput(f"{run} has no checkpoint of step {step}; it has {kept}. Choose with --step.")
    path = run if step is None else store.by_step().get(step, store.of_step(step))
    try:
        return hold(path)
    except Damaged as damage:
        raise BadInput(f"{path} cannot be used, because {damage}.") from None


def _newest(store: CheckpointStore, hold: Callable[[Path], Checkpoint]) -> Checkpoint:
    if newest := store.newest_whole(set_aside=False, verified=hold):
        return newest
    if not store.run.exists():
        raise BadInput(f"there is no folder {store.run}. `shardfit runs` lists the runs.")
    raise BadInput(f"{store.run} has no whole checkpoint. Name a run that has saved one, or a model's folder.")


def _result(store: CheckpointStore, newest: Checkpoint) -> int | None:
    """Give the step that `model/` holds, or will. A run may have been finished again with another `keep_best`."""
    with suppress(BadInput):
        if (step := (read_record(store.run) or {}).get("result_step")) in store.by_step():
            return step
    return newest.manifest.best


def _best(store: CheckpointStore, newest: Checkpoint) -> int:
    """Find the best step of a run that did not set out to keep it."""
    losses, advice = newest.manifest.evaluations, "Train with output.keep_best=true, or choose with --step."
    if not losses:
        raise BadInput(f"{store.run} has no evaluation on record by which a step would be the best. {advice}")
    if (best := min(losses, key=losses.__getitem__)) not in store.by_step():
        raise BadInput(f"the best step of {store.run} was {best}, and its checkpoint was not kept. {advice}")
    return best


def _hold(holding: ExitStack, path: Path) -> Checkpoint:
    """Give a checkpoint's files a second name, which takes no room. In a folder that is read-only, it has none."""
    held = path
    with suppress(OSError):
        if path.parent.name == "checkpoints":
            scratch = tempfile.TemporaryDirectory(prefix=HELD, dir=path.parent.parent, ignore_cleanup_errors=True)
            links = Path(holding.enter_context(scratch)) / path.name  # As deep, for relative paths.
            held = shutil.copytree(path, links, copy_function=os.link)
    if not path.exists():
        raise _Deleted
    return Checkpoint.verified(held)
