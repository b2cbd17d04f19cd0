"""`shardfit export`: a checkpoint as a Hugging Face folder. It takes one process, no GPU, and a layer's memory."""

import logging
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from launcher.disk import explaining_no_room, replacing_folder
from launcher.errors import BadInput, RunFailed, did_you_mean
from launcher.exporting import gguf
from launcher.exporting.checkpoint_weights import CheckpointWeights
from launcher.exporting.hub import Destination
from launcher.exporting.model_card import write_model_card
from launcher.exporting.model_folder import ModelFolderWriter
from launcher.exporting.serving import Serving
from launcher.hardware.devices import DTYPES
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.host import free_bytes
from launcher.jobs.trained import trained_spec
from launcher.model.spec import ModelSpec
from launcher.recipe.compose import load_recipe
from launcher.runs.checkpoints.choosing import CheckpointChoice, held_checkpoint
from launcher.runs.checkpoints.store import Checkpoint
from launcher.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """How a checkpoint is exported. `gguf` is a type of that format, and `push` a repository on the Hub."""

    merge: bool = False
    precision: str | None = None
    gguf: str | None = None
    push: str | None = None
    is_public: bool = False


@dataclass(frozen=True)
class Exported:
    step: int
    # None if the model was only pushed.
    model: Path | None
    gguf: Path | None
    url: str | None


def export_run(
    run: Path, to: Path | None, overrides: Iterable[str], wanted: CheckpointChoice, options: ExportOptions, trust: bool
) -> Exported:
    """Write a run's checkpoint to the folder `to`, convert it and push it. `overrides` says where a local model is."""
    _check(to, options)
    destination = Destination.checked(options.push, options.is_public) if options.push else None
    with ExitStack() as scratch:
        with held_checkpoint(run, wanted) as checkpoint:
            folder = to or Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="shardfit-"))) / "model"
            spec = _write(run, checkpoint, folder, overrides, options, trust)
        step, file = checkpoint.manifest.step, gguf.write_gguf(folder, options.gguf) if options.gguf else None
        url = (
            destination.push(folder, f"Step {step}, exported by shardfit", spec.source.repository.is_local)
            if destination
            else None
        )
    return Exported(step, to, file if to else None, url)


def _check(to: Path | None, options: ExportOptions) -> None:
    if options.precision not in (None, *DTYPES):
        raise BadInput(
            f"--precision {options.precision} does not exist. {did_you_mean(str(options.precision), DTYPES)}"
        )
    if to is None and (options.gguf or not options.push):
        raise BadInput("no folder is named. Add --to DIR" + ("." if options.gguf else ", or --push ORG/NAME."))
    if to and (to.is_file() or (to.is_dir() and any(to.iterdir()))):
        raise BadInput(f"--to {to} is not empty. Name a new folder.")
    if options.is_public and not options.push:
        raise BadInput("--public is for --push ORG/NAME.")
    if options.gguf:
        gguf.check_type(options.gguf)


def _write(
    run: Path, checkpoint: Checkpoint, to: Path, overrides: Iterable[str], options: ExportOptions, trust: bool
) -> ModelSpec:
    manifest, recipe = checkpoint.manifest, load_recipe(checkpoint.path / "recipe.yaml", overrides)
    spec, merge = trained_spec(run, checkpoint, recipe, trust), options.merge or bool(options.gguf)
    if options.merge and not spec.adapter:
        log.info("This run trained the whole model, so there is no adapter to merge.")
    release_freed_memory(True)
    reader = CheckpointWeights(spec, checkpoint)
    dtype = DTYPES[next(known for known in DTYPES if known == (options.precision or manifest.precision))]
    export = ModelFolderWriter(spec.merged() if merge else spec, dtype)
    if (free := free_bytes(to)) < export.bytes:
        raise BadInput(f"the export needs {format_bytes(export.bytes)} in {to}, which has {format_bytes(free)} free.")
    serving = Serving.of(spec, recipe.data, manifest.data.has_conversations)
    try:
        with explaining_no_room(to, "Make room there, or choose another --to."), replacing_folder(to) as draft:
            export.write(reader.merged if merge else reader.trained, draft, serving)
            write_model_card(
                draft, spec, serving, merge, checkpoint.path / "recipe.yaml", manifest.step, manifest.steps
            )
    except OSError as error:
        if not checkpoint.path.exists():
            raise RunFailed(f"the run deleted {checkpoint.path} while it was being read. Export again.") from None
        raise BadInput(f"cannot write to {to}: {error.strerror}. Choose another --to.") from None
    kinds = [", the best" if manifest.best == manifest.step else "", ", merged" if merge and spec.adapter else ""]
    log.info("Exported step %d of %d%s.", manifest.step, manifest.steps, "".join(kinds))
    return spec
