"""From what the user named, and the step that they want, to the one checkpoint or folder that holds that model."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.errors import BadInput
from launcher.model.result_record import read_result_record
from launcher.runs.checkpoints.choosing import CheckpointChoice, held_checkpoint
from launcher.runs.checkpoints.manifest import NAME as MANIFEST
from launcher.runs.checkpoints.store import CheckpointStore
from launcher.runs.record import earlier_results, read_record
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def as_place(name: str | os.PathLike[str]) -> str:
    """Make a local path absolute. `org/name` is on the Hub, unless there is a folder `org` here."""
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
    """Yield a checkpoint that stays whole meanwhile, a model's folder, or a name on the Hub."""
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
    """Give a run's model/, unless the run has gone on since it wrote that."""
    record = read_record(run) or {}
    has_ended = record.get("finished") or record.get("result_step")
    return run / "model" if has_ended and is_model(run / "model") else None


def _without_checkpoint(run: Path, wanted: CheckpointChoice) -> Path | None:
    """Find the result that holds the wanted step, if that step's checkpoint is gone."""
    if not (run / "run.json").is_file():
        return None
    steps: dict[int, Path] = {}
    with suppress(BadInput):  # The checkpoints may be whole all the same.
        record, saved = read_record(run) or {}, CheckpointStore(run).by_step()
        for folder in earlier_results(run):
            if (earlier := read_result_record(folder)) and earlier.step and earlier.run == record.get("identity"):
                steps[earlier.step] = folder
        if (model_step := record.get("model_step")) and is_model(run / "model"):
            steps[model_step] = run / "model"
        step = wanted.step
        if step is None and (finished_model(run) or not saved):
            is_best = bool(record.get("ending", {}).get("keeps_best"))
            is_last = model_step == record.get("steps") or not is_best
            step = None if (wanted.best and not is_best) or (wanted.last and not is_last) else model_step
        return None if step in saved else steps.get(step or 0)
    return None
