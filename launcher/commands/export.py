"""`shardfit export`: writing a trained model as a Hugging Face folder.

An export runs in one process without a GPU, and needs only enough memory to hold about one layer.
"""

import logging
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import BadInput, did_you_mean
from launcher.hardware.devices import DTYPES
from launcher.model.result_record import ResultRecord
from launcher.recipe.layers import Override
from launcher.results.exporting import destination, gguf
from launcher.results.exporting.hub import PushTarget
from launcher.results.exporting.writing import write_model
from launcher.results.locating import held_place
from launcher.results.opening import open_trained, recipe_of
from launcher.results.trained_model import TrainedModel
from launcher.runs.checkpoints.choosing import CheckpointChoice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """The options of an export. `gguf` is a GGUF type such as q8_0, and `push` names a Hub repository to upload to."""

    merge: bool = False
    precision: str | None = None
    gguf: str | None = None
    push: str | None = None
    is_public: bool = False
    may_replace: bool = False


@dataclass(frozen=True)
class Exported:
    step: int | None
    # The folder that the model was written to, or None if the model was only pushed to the Hub.
    model: Path | None
    gguf: Path | None
    url: str | None
    # The GGUF file of the vision tower, if the model was trained on images.
    mmproj: Path | None = None


def export(
    place: str,
    to: Path | None,
    overrides: Iterable[Override],
    wanted: CheckpointChoice,
    options: ExportOptions,
    trust: bool,
) -> Exported:
    """Export the trained model that `place` names, such as a run folder, to the folder `to`.

    If `options` ask for it, also convert the model to GGUF or push it to the Hub. If the base model has moved,
    `overrides` can give its new location, as in `model.name=PATH`.
    """
    _check(to, options)
    target = PushTarget.checked(options.push, options.is_public, options.may_replace) if options.push else None
    with ExitStack() as stack:
        folder = to or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardfit-"))) / "model"
        with held_place(place, wanted) as held:
            trained = open_trained(held, recipe_of(held, overrides), trust, fixed=("model.", "method.", "data."))
            if target:
                _check_push(target, trained, held)
            stack.enter_context(destination.locked(folder))
            record = write_model(trained, folder, options.merge, options.precision, options.gguf)
        file = gguf.write_gguf(folder, options.gguf) if options.gguf else None
        mmproj = gguf.write_mmproj(folder, options.gguf) if options.gguf and record.images else None
        names = [*record.files, ResultRecord.FILE, *(made.name for made in (file, mmproj) if made)]
        message = f"Step {record.step}, exported by shardfit" if record.step else "Exported by shardfit"
        url = target.push({name: folder / name for name in names}, message) if target else None
    return Exported(record.step, to, file if to else None, url, mmproj)


def _check(to: Path | None, options: ExportOptions) -> None:
    if options.precision not in (None, *DTYPES):
        raise BadInput(
            f"--precision {options.precision} does not exist. {did_you_mean(str(options.precision), DTYPES)}"
        )
    if to is None and (options.gguf or not options.push):
        raise BadInput("no folder is named. Add --to DIR" + ("." if options.gguf else ", or --push ORG/NAME."))
    if to:
        destination.check_is_empty(to)
    if (options.is_public or options.may_replace) and not options.push:
        raise BadInput(f"{'--public' if options.is_public else '--replace'} is for --push ORG/NAME.")
    if options.gguf:
        gguf.check_can_write(options.gguf)


def _check_push(target: PushTarget, trained: TrainedModel, place: str) -> None:
    """Refuse to overwrite a Hub repository that the model depends on, such as its base model.

    Also warn if pushing to a public repository would publish the run's system prompt.
    """
    run = recipe_of(place, [])
    record = trained.record
    inputs = {
        "base": record.base.name,
        "starting adapter": record.starting_adapter_name or run.model.adapter,
        "reference": record.reference or run.objective.reference,
        "teacher": record.teacher or run.objective.teacher,
        "source": place,
    }
    target.check_nothing_is_lost(inputs)
    if target.is_public and trained.recipe.data.system_prompt:
        log.warning("data.system_prompt becomes public too, in the chat template and the model card.")
