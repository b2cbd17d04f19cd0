"""Opening a trained model from a checkpoint, a model folder or the Hub.

If the user names a run, `locating.py` first resolves it to one of its checkpoints or model folders.

The training settings, the tokenizer, the chat template and the stop tokens are all read from the trained model's own
files. Only the base model's weights are stored elsewhere, and they are checked against the digest in shardfit.json.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.model.repository import Repository
from launcher.model.result_record import Base, ResultRecord, is_recorded, read_result_record
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.model.weights.formats.storage import storage_of
from launcher.model.weights.quantization import stored_settings
from launcher.recipe.compose import as_settings, compose_recipe, load_recipe, with_values
from launcher.recipe.layers import Override
from launcher.recipe.saved import flat_settings
from launcher.recipe.schema import Recipe
from launcher.results.bases import adapter_record, is_same_base, local_base, recorded_base
from launcher.results.exporting.description import new_record
from launcher.results.locating import finished_model, is_checkpoint
from launcher.results.trained_model import TrainedModel
from launcher.runs import upgrade
from launcher.runs.checkpoints.manifest import read_manifest
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.record import read_record
from launcher.runs.start import Start
from launcher.utils.digests import adapter_digest, content_digest
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG

log = logging.getLogger(__name__)

_ORIGIN = "the trained model"
# The `model` keys that the user may override for a trained model. The first three only say where the base model
# or the adapter is now, and `model.attention` does not change the model's output.
_MAY_BE_OVERRIDDEN = ("model.name", "model.revision", "model.adapter", "model.attention")


def recipe_of(place: str, overrides: Iterable[Override]) -> Recipe:
    """Return the recipe with which the model at `place` was trained, with `overrides` applied.

    Use the run's recipe.yaml if it is available. Otherwise build a partial recipe from the settings that are saved with
    the model.
    """
    if file := _recipe_file(Path(place)):
        return upgrade.upgraded_recipe(load_recipe(file, overrides))
    repository = _repository(place)
    if repository.find(CONFIG):
        record = repository.record()
        stored = record.settings if record else {}
        settings = {key: stored[key] for key in stored if not key.startswith("method.")} | {"method.name": "full"}
    else:
        settings = adapter_record(repository).settings | {"method.dropout": 0}
    # Anyone may have written a downloaded model's shardfit.json, so it must not set keys such as `data.fetch_images`.
    if foreign := [key for key in settings if not is_recorded(key)]:
        log.warning("%s: shardfit.json may not set %.200r, so that is ignored.", place, ", ".join(foreign))
    settings = {key: value for key, value in settings.items() if is_recorded(key)}
    # Apply keys such as `method.name` first, because a section's `name` decides which other keys that section accepts.
    settings = dict(sorted(settings.items(), key=lambda setting: not setting[0].endswith(".name")))
    return compose_recipe("model", as_settings(settings | {"model.name": place}, _ORIGIN), overrides)


def run_identity(place: str) -> str | None:
    """Return the identifier of the run that trained the model at `place`, if that is known."""
    path = Path(place)
    is_a_checkpoint = path.is_absolute() and is_checkpoint(path)
    record = read_result_record(Start.within(path).result) if is_a_checkpoint else _repository(place).record()
    return record.run if record else None


def was_trained_here(place: str) -> bool:
    """Return whether shardfit trained the model at `place`, so that the model has settings of its own."""
    return bool(_recipe_file(Path(place)) or _repository(place).record())


def open_trained(
    place: str, recipe: Recipe, trust: bool, fixed: tuple[str, ...] = ("model.", "method.")
) -> TrainedModel:
    """Open the trained model at `place`, which is a local path or a Hub name. `recipe` comes from `recipe_of`.

    `fixed` holds the prefixes of the recipe keys that must keep their values from training. Raises `BadInput` if the
    user has overridden such a key with another value.
    """
    _check_is_as_trained(place, recipe, fixed)
    path = Path(place)
    if path.is_absolute() and is_checkpoint(path):
        checkpoint = Checkpoint(path, read_manifest(path))
        if checkpoint.manifest.version == 1:
            return _from_format_1(checkpoint, recipe, trust)
        return _from_checkpoint(checkpoint, recipe, trust)
    repository = _repository(place)
    if repository.find(CONFIG):
        return _from_whole_model(repository, recipe, trust)
    return _from_adapter(repository, recipe, trust)


def open_to_run(place: str, recipe: Recipe, trust: bool) -> TrainedModel:
    """Open a model as `open_trained` does, to run it. A model that is published in FP8 or MXFP4 keeps its format."""
    trained = open_trained(place, recipe, trust)
    if trained.has_base or trained.spec.adapter or not storage_of(stored_settings(trained.spec.source)):
        return trained
    # Only a frozen model keeps its format. A new adapter freezes the model, and adds exactly zero to its output.
    frozen = with_values(trained.recipe, {"method.name": "lora"}, _ORIGIN)
    return replace(trained, recipe=frozen, spec=trained.spec.for_method(frozen))


def _repository(place: str) -> Repository:
    """Open a local folder, or the Hub repository `org/name[@revision]`. A Hub repository is pinned to one commit."""
    name = place
    revision = None
    if not Path(place).is_absolute():
        name, _, revision = place.partition("@")
    repository = Repository("RUN", name, revision or None)
    return repository.pinned(ADAPTER_CONFIG if repository.holds_an_adapter() else CONFIG)


def pinned_place(name: str) -> str:
    """Turn the Hub name `org/name[@revision]` of a model or an adapter into `org/name@commit`."""
    repository = _repository(name)
    return f"{repository.name}@{repository.revision}"


def _run_of(folder: Path) -> dict[str, Any] | None:
    """Return the parsed run.json of the run that wrote the model in `folder`.

    Return None if `folder` is not directly inside that run's folder.
    """
    with suppress(BadInput):
        is_in_a_run = folder.is_absolute() and (folder.parent / "run.json").is_file()
        run = read_record(folder.parent) if is_in_a_run else None
        if not run:
            return None
        if record := read_result_record(folder):
            is_its_result = record.run == run.get("identity") and folder.name.startswith("model")
        else:
            is_its_result = folder.name == "model" and bool(run.get("model_step"))
        return run if is_its_result else None
    return None


def _recipe_file(path: Path) -> Path | None:
    """Return the path of the recipe.yaml for a checkpoint or for a run's model folder, or None if there is none."""
    if path.is_absolute() and is_checkpoint(path):
        file = path / "recipe.yaml"
    elif _run_of(path):
        file = path.parent / "recipe.yaml"
    else:
        return None
    return file if file.is_file() else None


def _check_is_as_trained(place: str, recipe: Recipe, fixed: tuple[str, ...]) -> None:
    """Raise `BadInput` if the user overrides a recipe key with a different value than the model was trained with.

    Only the keys that start with one of the prefixes in `fixed` are checked.
    """
    now = flat_settings(recipe)
    keys = [key for key in now if key.startswith(fixed) and key not in _MAY_BE_OVERRIDDEN and recipe.is_overridden(key)]
    trained = flat_settings(recipe_of(place, [])) if keys else {}
    for key in keys:
        if trained.get(key) != now[key] and not (key == "data.chat_template" and _is_same_template(place, now[key])):
            raise BadInput(f"this model was trained with {key}={trained.get(key)!r:.200}. Leave that override out.")


def _is_same_template(place: str, name: str | None) -> bool:
    """Return whether a chat template file still holds the template with which a checkpoint was trained.

    `name` is the path of the template file, and `place` is the path of the checkpoint.
    """
    if not name or not name.startswith("/") or not is_checkpoint(Path(place)) or not Path(name).is_file():
        return False
    stored = read_manifest(Path(place)).settings.get("data.chat_template")
    return stored == f"content {content_digest(Path(name))}" or upgrade.is_unchanged(name, stored)


def _base_settings(base: Base, recipe: Recipe, result: Path, trust: bool) -> dict[str, Any]:
    """Return the `model.name` and `model.revision` with which to load a trained model's base model.

    `base` identifies the base model that was used in training. Both values come from `base`, unless the user overrides
    `model.name`. Raises `BadInput` if the override names a model with different weights.
    """
    if not recipe.is_overridden("model.name"):
        return recorded_base(base, result, "this model")
    name = recipe.model.name
    revision = recipe.model.revision if recipe.is_overridden("model.revision") else None
    if Path(name).is_absolute():
        name = str(local_base(base, Path(name)) or name)
    elif name == base.name:
        revision = revision or base.revision
    if not is_same_base(base, ModelSource.open(name, revision, trust)) and base.digest:
        raise BadInput(f"model.name={name} has other weights than {base.name}, which this model was trained on.")
    return {"model.name": name, "model.revision": revision}


def _with_tokenizer_of(
    repository: Repository, recipe: Recipe, values: dict[str, Any], trust: bool
) -> tuple[Recipe, ModelSpec]:
    """Return an updated recipe, and a `ModelSpec` for it that uses a trained model's tokenizer.

    `repository` holds the trained model's files. `values` maps the recipe keys to update, such as `model.name`, to
    their new values.
    """
    # A trained model's tokenizer files already have the run's added tokens and chat template. So clear the recipe keys
    # that would apply them a second time.
    baked: dict[str, Any] = {}
    if repository.has_tokenizer():
        baked["model.special_tokens"] = {}
    if not recipe.is_overridden("data.chat_template"):
        baked["data.chat_template"] = None
    recipe = with_values(recipe, {"model.adapter": None} | baked | values, _ORIGIN)
    source = ModelSource.open(recipe.model.name, recipe.model.revision, trust).with_tokenizer_of(repository)
    return recipe, ModelSpec.of(recipe, source)


def _from_checkpoint(checkpoint: Checkpoint, recipe: Recipe, trust: bool) -> TrainedModel:
    start = Start.within(checkpoint.path)
    manifest = checkpoint.manifest
    record = read_result_record(start.result)
    if not record:
        raise BadInput(f"the checkpoint of step {manifest.step} lacks its start/ folder. Copy that from its run.")
    record = record.model_copy(update=_facts_of(checkpoint))
    try:
        values = _base_settings(record.base, recipe, checkpoint.path, trust)
    except BadInput:
        # The base model cannot be found. But if the run's model/ folder holds full weights from this same step, open
        # that folder instead, since it needs no base model.
        model = checkpoint.path.parent.parent / "model"
        holds_this_step = (_run_of(model) or {}).get("model_step") == manifest.step
        if holds_this_step and (model / CONFIG).is_file() and not recipe.is_overridden("model.name"):
            return _from_whole_model(_repository(str(model)), recipe, trust)
        raise
    values["model.adapter"] = str(start.adapter) if record.starting_adapter else None
    recipe, spec = _with_tokenizer_of(Repository("RUN", str(start.result)), recipe, values, trust)
    spec = spec.as_trained(manifest.shapes, recipe)
    record = record.with_base_at(recipe.model.name, spec.source.repository.revision)
    return TrainedModel(
        spec=spec,
        recipe=recipe,
        record=record,
        checkpoint=checkpoint,
        recipe_file=checkpoint.path / "recipe.yaml",
        open_start=lambda: spec,
    )


def _facts_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the fields of a model's metadata (shardfit.json) that are copied from a checkpoint's checkpoint.json."""
    manifest = checkpoint.manifest
    return {"step": manifest.step, "steps": manifest.steps, "precision": manifest.precision}


def _from_adapter(repository: Repository, recipe: Recipe, trust: bool) -> TrainedModel:
    record = adapter_record(repository)
    folder = Path(repository.name)
    name = repository.name if repository.is_local else f"{repository.name}@{repository.revision}"
    run = _run_of(folder)
    starting_adapter = recipe.model.adapter
    if run and not record.step:
        record = record.model_copy(update={"step": run["model_step"], "steps": run["steps"]})
    values = _base_settings(record.base, recipe, folder, trust) | {"model.adapter": name}
    base = ModelSource.open(values["model.name"], values.get("model.revision"), trust)
    if recipe.method.name == "lora" and stored_settings(base).get("load_in_4bit"):
        values = {"method.name": "qlora"} | values  # An adapter from elsewhere does not say which it is.
    recipe, spec = _with_tokenizer_of(repository, recipe, values, trust)
    record = record.with_base_at(recipe.model.name, spec.source.repository.revision)
    if upgrade.is_sampled(record.base.digest):
        record = record.model_copy(update={"base": new_record(spec, recipe, has_conversations=False).base})

    def open_start() -> ModelSpec:
        """Return the spec of the model before this training: the base model, plus any adapter that the run began from.

        A run copies the adapter that it begins from into its start/ folder, and that copy is used here. If there is no
        copy, the adapter is read from its original path, provided that the files there have not changed.
        """
        copy = Start.within(folder.parent).adapter
        if record.starting_adapter and copy.is_dir() and adapter_digest(copy) == record.starting_adapter:
            return _with_tokenizer_of(repository, recipe, {"model.adapter": str(copy)}, trust)[1]
        if run and starting_adapter and upgrade.is_unchanged(starting_adapter, run["settings"]["model.adapter"]):
            return _with_tokenizer_of(repository, recipe, {"model.adapter": starting_adapter}, trust)[1]
        if record.starting_adapter or starting_adapter:
            return _without_starting_adapter(spec)
        return spec.without_adapter_weights()

    return TrainedModel(
        spec=spec,
        recipe=recipe,
        record=record,
        checkpoint=None,
        recipe_file=_recipe_file(folder),
        open_start=open_start,
    )


def _from_whole_model(repository: Repository, recipe: Recipe, trust: bool) -> TrainedModel:
    """Open a fully trained or merged model. In the returned recipe, `model.name` is this model and not its base."""
    folder = Path(repository.name)
    asked = recipe
    record = repository.record()
    run = _run_of(folder)
    itself = {"model.name": repository.name, "model.revision": repository.revision, "model.rope_scaling": None}
    source = ModelSource(repository, trust)
    is_in_4_bits = (getattr(source.config(), "quantization_config", None) or {}).get("load_in_4bit")
    whole = {"model.adapter": None, "method.name": "qlora" if is_in_4_bits else "full"}
    recipe, spec = _with_tokenizer_of(repository, recipe, itself | whole, trust)
    if not record:
        named = asked.model if run else recipe.model
        steps = {"step": run["model_step"], "steps": run["steps"]} if run else {}
        record = ResultRecord(base=Base(name=named.name, revision=named.revision), **steps)

    def open_start() -> ModelSpec:
        if record.starting_adapter:
            log.warning("this model was merged, so its base is the model without the adapter that it began from.")
        values = _base_settings(record.base, asked, folder, trust)
        return _with_tokenizer_of(repository, asked, values | whole, trust)[1]

    return TrainedModel(
        spec=spec,
        recipe=recipe,
        record=record,
        checkpoint=None,
        recipe_file=_recipe_file(folder),
        open_start=open_start,
    )


def _from_format_1(checkpoint: Checkpoint, recipe: Recipe, trust: bool) -> TrainedModel:
    """Open a checkpoint in the old format 1, which holds no copy of the run's tokenizer or chat template.

    So the base model, the chat template and any starting adapter are located with `upgrade.inputs_as_trained`. The
    metadata that newer checkpoints store in shardfit.json is rebuilt from those inputs.
    """
    manifest = checkpoint.manifest
    result = finished_model(checkpoint.path.parent.parent)
    source, values = upgrade.inputs_as_trained(checkpoint.path, recipe, trust, result)
    recipe = with_values(recipe, values, _ORIGIN)
    spec = ModelSpec.of(recipe, source).as_trained(manifest.shapes, recipe)
    record = new_record(spec, recipe, manifest.data.has_conversations)
    record = record.model_copy(update=_facts_of(checkpoint) | {"reference": None, "run": _identity_of(checkpoint)})
    has_lost_its_start = recipe.model.adapter == str(result)
    open_start = partial(_without_starting_adapter, spec) if has_lost_its_start else lambda: spec
    return TrainedModel(
        spec=spec,
        recipe=recipe,
        record=record,
        checkpoint=checkpoint,
        recipe_file=checkpoint.path / "recipe.yaml",
        open_start=open_start,
    )


def _identity_of(checkpoint: Checkpoint) -> str | None:
    with suppress(BadInput):
        return (read_record(checkpoint.path.parent.parent) or {}).get("identity")
    return None


def _without_starting_adapter(spec: ModelSpec) -> ModelSpec:
    log.warning("the adapter that this one began from is not at hand, so its base is the model without one.")
    return spec.without_adapter_weights()
