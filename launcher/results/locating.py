"""Finding the checkpoint or model folder that the user means by a name and by the flags --step, --best or --last.

A *place* is either an absolute local path or a name on the Hub.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.model.result_record import read_result_record
from launcher.runs.checkpoints.choosing import CheckpointChoice, held_checkpoint
from launcher.runs.checkpoints.manifest import NAME as MANIFEST
from launcher.runs.checkpoints.store import CheckpointStore
from launcher.runs.record import earlier_results, read_record
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def as_place(name: str | os.PathLike[str]) -> str:
    """Turn a name that the user typed into an absolute path or a Hub name.

    A name of the form `org/name` is a Hub name, unless `org` exists in the working folder.
    """
    path = Path(name).expanduser()
    is_on_the_hub = isinstance(name, str) and _HUB_NAME.fullmatch(name) and not Path(name.partition("/")[0]).exists()
    return str(name) if is_on_the_hub else str(path.resolve())


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and not is_model(path)


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def is_model(path: Path) -> bool:
    return (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file()


@contextmanager
def held_place(place: str, wanted: CheckpointChoice) -> Iterator[str]:
    """Yield the location of the model that the user asked for: a checkpoint, a model folder or a Hub name.

    `place` is an absolute path or a Hub name, and `wanted` holds the flags --step, --best and --last. A checkpoint
    stays readable inside the `with` block, even if the training run deletes it meanwhile.
    """
    path = Path(place)
    if not path.is_absolute() or (is_model(path) and not (path / "run.json").is_file()):
        if wanted != CheckpointChoice():
            raise BadInput(f"{place} is one model, so --step, --best and --last have nothing to choose. Name its run.")
        yield place
    elif folder := _without_checkpoint(path, wanted):
        yield str(folder)
    else:
        with held_checkpoint(path, wanted) as checkpoint:
            yield str(checkpoint.path)


def finished_model(run: Path) -> Path | None:
    """Return a run's model/ folder, or None if there is none or the run has resumed since writing it."""
    record = read_record(run) or {}
    has_ended = record.get("finished") or record.get("result_step")
    return run / "model" if has_ended and is_model(run / "model") else None


def _without_checkpoint(run: Path, wanted: CheckpointChoice) -> Path | None:
    """Return the run's model/ or model-step-N/ folder, as a substitute for a checkpoint that has been deleted.

    `wanted` selects the step, by --step, --best or --last. Return None if that step's checkpoint still exists, or if no
    model folder holds that step's weights.
    """
    if not (run / "run.json").is_file():
        return None
    # If run.json or a model folder is damaged, return None, so that the caller tries the checkpoints instead.
    with suppress(BadInput):
        record = read_record(run) or {}
        checkpoints = CheckpointStore(run).by_step()
        results = _results_by_step(run, record)
        step = wanted.step
        if step is None and (finished_model(run) or not checkpoints):
            step = _model_step_if_wanted(record, wanted)
        return None if step in checkpoints else results.get(step or 0)
    return None


def _results_by_step(run: Path, record: dict[str, Any]) -> dict[int, Path]:
    """Map each step at which this run wrote a finished model to its folder, model/ or model-step-N/.

    Folders that were written before the run was begun afresh with --restart are left out.
    """
    results = {}
    for folder in earlier_results(run):
        earlier = read_result_record(folder)
        if earlier and earlier.step and earlier.run == record.get("identity"):
            results[earlier.step] = folder
    if record.get("model_step") and is_model(run / "model"):
        results[record["model_step"]] = run / "model"
    return results


def _model_step_if_wanted(record: dict[str, Any], wanted: CheckpointChoice) -> int | None:
    """Return the step whose weights are in the run's model/ folder, or None if --best or --last asks for another step.

    For example, None is returned if the user passes --last, but model/ holds an earlier step that was the best.
    """
    model_step: int | None = record.get("model_step")
    is_best = bool(record.get("ending", {}).get("keeps_best"))
    is_last = model_step == record.get("steps") or not is_best
    if (wanted.best and not is_best) or (wanted.last and not is_last):
        return None
    return model_step
