"""Finding a job's run folder, locking the folder, and recording the job in it.

A job is one launch of training. A run that is stopped and resumed consists of several jobs, which share one folder.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from launcher.errors import Refusal
from launcher.preparation.data import Examples
from launcher.preparation.model import OpenedModel
from launcher.preparation.reference_model import REVISION_KEY
from launcher.preparation.request import Request
from launcher.preparation.stored_settings import data_settings
from launcher.preparation.teacher import TEACHER_KEY
from launcher.recipe.saved import decisive_settings
from launcher.recipe.schema import Recipe
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock
from launcher.runs.settings import defaulted_values, differences


@dataclass(frozen=True)
class StoredRun:
    """A job's run folder, and what the folder held before this job changed anything. The folder may not exist yet."""

    folder: RunFolder
    # Every setting that affects the trained model, including hashes of the data.
    settings: dict[str, Any]
    # The content of the folder's run.json, or None if no run has begun there.
    record: dict[str, Any] | None
    # Whether this job trains again from step 1, because the user passed --restart.
    restarts: bool
    # True if the job starts a new run. False if it continues the run that is already in the folder.
    is_new: bool

    @property
    def keeps_base_tokenizer(self) -> bool:
        """Whether to use the base model's tokenizer, although training started from an adapter with its own tokenizer.

        This is true only when resuming a run that was begun by an older shardfit release, which ignored the adapter's
        tokenizer. A run must resume with the tokenizer that it began with.
        """
        is_marked = not self.is_new and self.record and self.record.get("keeps_base_tokenizer")
        return bool(is_marked and self.folder.checkpoints.by_step())


def find_run(request: Request, model: OpenedModel, examples: Examples) -> StoredRun:
    """Find the job's run folder, and read its run.json if there is one. Nothing is written.

    Unless `output.dir` is set, the folder is derived from the job's settings and data.
    """
    settings = decisive_settings(model.recipe) | data_settings(survey for _, survey in examples)
    if model.reference_revision:
        settings[REVISION_KEY] = model.reference_revision
    if model.teacher:
        settings[TEACHER_KEY] = model.teacher.identity
    folder = RunFolder.of(model.recipe, settings, request.attempt.array_task)
    record = folder.record() if (folder.path / "run.json").exists() else None
    restarts = request.restarts(record)
    is_new = record is None or restarts or bool(differences(record["settings"], settings, model.recipe))
    return StoredRun(folder, settings, record, restarts, is_new)


@contextmanager
def locking(run: StoredRun, lock: RunLock) -> Iterator[None]:
    """Lock the run folder, creating it if necessary.

    If the block raises before run.json exists, the lock and any folders that were just created are removed.
    """
    path = run.folder.path
    new_folders = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    lock.acquire(path)
    try:
        if run.record is None and run.folder.record():
            raise Refusal("duplicate-job", f"another run began in {path} meanwhile. Run the command again.")
        yield
    except BaseException:
        if not (path / "run.json").exists():
            # rmdir fails if another job has meanwhile put its run into one of these folders. That folder then has to
            # stay, so ignore the error.
            with suppress(OSError):
                lock.abandon()
                for folder in new_folders:
                    folder.rmdir()
        raise


def claim(
    run: StoredRun,
    request: Request,
    recipe: Recipe,
    steps: int | None,
    steps_done: int = 0,
    held_out: dict[str, str] | None = None,
) -> str:
    """Write run.json in the locked run folder, and return the run's id.

    `recipe` is `request.recipe` with its omitted settings filled in.
    """
    defaulted_before = run.record["defaulted"] if run.record and not run.restarts else {}
    defaulted = defaulted_values(request.recipe, recipe, defaulted_before)
    return run.folder.claim(recipe, run.settings, defaulted, steps, request.attempt.job, steps_done, held_out)
