"""`shardfit export`: a checkpoint as a Hugging Face folder. It takes one process, no GPU, and a layer's memory."""

import logging
from collections.abc import Iterable
from pathlib import Path

from launcher.disk import explaining_no_room, replacing_folder
from launcher.errors import BadInput, RunFailed, did_you_mean
from launcher.exporting.checkpoint_weights import CheckpointWeights
from launcher.exporting.model_card import write_model_card
from launcher.exporting.model_folder import ModelFolderWriter
from launcher.exporting.serving import Serving
from launcher.hardware.devices import DTYPES
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.host import free_bytes
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.recipe.compose import load_recipe
from launcher.recipe.saved import decisive_settings
from launcher.runs.checkpoints.manifest import NAME, Damaged
from launcher.runs.checkpoints.store import Checkpoint, CheckpointStore
from launcher.runs.folder import check_same_settings
from launcher.units import format_bytes, number_ranges

log = logging.getLogger(__name__)


def export_checkpoint(
    run: Path, to: Path, overrides: Iterable[str], merge: bool, step: int | None, precision: str | None, trust: bool
) -> None:
    """Write a run's checkpoint to the folder `to`. `overrides` says where a local model now lies."""
    if precision not in (None, *DTYPES):
        raise BadInput(f"--precision {precision} does not exist. {did_you_mean(str(precision), DTYPES)}")
    if to.is_file() or (to.is_dir() and any(to.iterdir())):
        raise BadInput(f"--to {to} is not empty. Name a new folder.")
    checkpoint = _find(run, step)
    manifest, recipe = checkpoint.manifest, load_recipe(checkpoint.path / "recipe.yaml", overrides)
    source = ModelSource.open(recipe.model.name, recipe.model.revision, trust)
    trained = {key: value for key, value in manifest.settings.items() if not key.endswith(" content")}
    now = decisive_settings(recipe, source.repository.revision)
    for settings in (trained, now):  # It is no part of the result, and may be gone.
        settings.pop("objective.reference", None)
    check_same_settings(checkpoint.path, trained, now, "Name the model that it was trained from, with model.name=.")
    spec = ModelSpec.of(recipe, source).with_defaults(manifest.defaults, recipe).as_trained(manifest.shapes, recipe)
    if merge and not spec.adapter:
        log.info("This run trained the whole model, so there is no adapter to merge.")

    release_freed_memory(True)
    reader = CheckpointWeights(spec, checkpoint)
    written = spec.merged() if merge else spec
    export = ModelFolderWriter(
        written, DTYPES[next(known for known in DTYPES if known == (precision or manifest.precision))]
    )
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
    log.info("Exported step %d of %d%s.", manifest.step, manifest.steps, ", merged" if merge and spec.adapter else "")


def _find(run: Path, step: int | None) -> Checkpoint:
    """Find a step's checkpoint, or the newest. `run` may also be one checkpoint's folder."""
    store = CheckpointStore(run)
    if step is None and not (run / NAME).exists():
        if checkpoint := store.newest_whole(set_aside=False):
            return checkpoint
        raise BadInput(f"{run} has no whole checkpoint. Name a run folder that has saved one.")
    if step is not None and step not in store.by_step():
        raise BadInput(
            f"{run} has no checkpoint of step {step}; it has {number_ranges(sorted(store.by_step())) or 'none'}."
        )
    path = run if step is None else store.by_step()[step]
    try:
        return Checkpoint.verified(path)
    except Damaged as damage:
        raise BadInput(f"{path} cannot be used, because {damage}.") from None
