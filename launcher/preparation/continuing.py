"""A recipe that starts from an earlier result. The result supplies whatever the user has not written."""

import logging
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.model.adapters.config import read_adapter_config
from launcher.model.repository import adapter_repository
from launcher.model.result_record import read_result_record
from launcher.model.source import ModelSource
from launcher.recipe.compose import NO_MODEL, with_values
from launcher.recipe.layers import RESET
from launcher.recipe.saved import default_settings, flat_settings
from launcher.recipe.schema import ADAPTER_KEYS, Recipe
from launcher.results.bases import adapter_record, is_same_base, local_base, recorded_base
from launcher.results.exporting import destination
from launcher.results.exporting.writing import write_model
from launcher.results.locating import finished_model, held_place, is_checkpoint, is_run
from launcher.results.opening import open_trained, recipe_of
from launcher.runs.checkpoints.choosing import CheckpointChoice
from launcher.runs.checkpoints.manifest import read_manifest
from launcher.runs.record import earlier_results, place_for_result, read_record
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG, is_adapter_folder

log = logging.getLogger(__name__)

_ORIGIN = "model.adapter"
_SUPPLIED = ("method.name", "model.rope_scaling", "data.system_prompt", "data.template_args", "data.date")


def continued(recipe: Recipe, trust: bool) -> Recipe:
    """Put the folder of each run that a recipe names in its place, and fill in what a starting adapter supplies."""
    named = {"model.name": recipe.model.name, "model.adapter": recipe.model.adapter}
    named["objective.reference"] = recipe.objective.reference
    values: dict[str, Any] = {key: _model_folder(name, trust) for key, name in named.items() if name}
    name, adapter = values["model.name"], values.get("model.adapter")
    if Path(name).is_absolute() and is_adapter_folder(Path(name)):
        if adapter:
            raise BadInput(f"model.name={name} is an adapter too. Merge it first, with `shardfit export --merge`.")
        name, adapter = NO_MODEL, name
    if adapter:
        values |= _from_adapter(recipe, adapter, name)
    now = flat_settings(recipe)
    return with_values(recipe, {key: value for key, value in values.items() if now.get(key) != value}, _ORIGIN)


def _model_folder(name: str, trust: bool) -> str:
    """Give the folder that holds a run's result. A checkpoint is first written out as one, beside its run's."""
    path = Path(name)
    if not path.is_absolute() or not (is_run(path) or is_checkpoint(path)):
        return name
    if is_run(path) and (model := finished_model(path)):
        return str(model)
    with held_place(name, CheckpointChoice()) as held:
        if not is_checkpoint(Path(held)):
            return held
        step = read_manifest(Path(held)).step
        run = path if is_run(path) else path.parent.parent
        if not is_run(run):
            raise BadInput(f"{name} is a checkpoint outside its run. Write it out first, with `shardfit export`.")
        identity = (read_record(run) or {}).get("identity")
        for folder in earlier_results(run):
            if (record := read_result_record(folder)) and (record.run, record.step) == (identity, step):
                return str(folder)
        folder = place_for_result(run, step)
        log.info("Writing step %d out as %s, to start from.", step, folder)
        trained = open_trained(held, recipe_of(held, []), trust)
        with destination.locked(folder):
            write_model(trained, folder)
        return str(folder)


def _from_adapter(recipe: Recipe, adapter: str, name: str) -> dict[str, Any]:
    path = Path(adapter)
    if path.is_absolute() and (path / CONFIG).is_file() and not (path / ADAPTER_CONFIG).is_file():
        raise BadInput(f"model.adapter={adapter} is a whole model. Give it as model.name.")
    repository = adapter_repository(adapter)
    record = adapter_record(repository)
    base, chosen = record.base, _chosen_keys(recipe)
    values: dict[str, Any] = {
        "model.adapter": adapter if repository.is_local else f"{repository.name}@{repository.revision}"
    }
    if name == NO_MODEL:
        values |= recorded_base(base, path, f"model.adapter={adapter}")
    elif name == base.name and base.is_on_the_hub and "model.revision" not in chosen:
        values["model.revision"] = base.revision
    elif base.digest and is_run(run := Path(recipe.model.name)) and (folder := local_base(base, run)):
        values["model.name"] = str(folder)
    if "model.revision" in chosen:
        values.pop("model.revision", None)
    supplied = {key: record.settings[key] for key in (*_SUPPLIED, *ADAPTER_KEYS) if key in record.settings}
    supplied |= {"method.embeddings": True} if record.settings.get("method.embeddings") is True else {}
    if recipe.objective.needs.compares_replies:
        supplied.pop("method.dropout", None)
    if "method.name" in chosen and supplied.get("method.name", recipe.method.name) != recipe.method.name:
        log.warning(
            "this adapter was trained with method=%s, so method=%s goes on from another model than the one that it "
            "left. Leave method out to keep that.",
            supplied["method.name"],
            recipe.method.name,
        )
    if recipe.method.name == "full":  # Composing that says what is wrong.
        return values
    return values | {key: value for key, value in supplied.items() if key not in chosen or key in ADAPTER_KEYS}


def _repeats_a_run(recipe: Recipe) -> bool:
    """Say whether the adapter is named by the recipe that a run saved, in which every value is meant as it stands."""
    setting = recipe.written.get("model.adapter")
    return bool(recipe.provenance and setting and setting.is_from_a_file and setting.value)


def _chosen_keys(recipe: Recipe) -> set[str]:
    """List the keys that the user chose. A file that spells out a default, as a copied recipe does, has not."""
    if _repeats_a_run(recipe):
        return {key for key, setting in recipe.written.items() if setting.value is not RESET}
    values, defaults = flat_settings(recipe), default_settings(recipe)
    return {
        key
        for key, setting in recipe.written.items()
        if setting.value is not RESET
        if not setting.is_from_a_file or key == "method.name" or values.get(key) != defaults.get(key)
    }


def check_adapter_suits(asked: Recipe, recipe: Recipe, source: ModelSource) -> None:
    """Refuse a new run on another base than its adapter's, or with settings that the adapter would outrank."""
    if not (adapter := recipe.model.adapter):
        return
    repository = adapter_repository(adapter)
    base = adapter_record(repository).base
    if not recipe.model.other_base and not is_same_base(base, source):
        is_replaced = base.name == source.repository.name and base.is_local
        theirs = f"other weights than {base.name} holds now" if is_replaced else base.name
        raise BadInput(
            f"model.adapter={adapter} was trained on {theirs}, and model.name is {_title(source)}. Leave model.name "
            "out to use the adapter's own base, or add model.other_base=true."
        )
    wanted, used = flat_settings(asked), flat_settings(recipe)
    if isinstance(targets := wanted.get("method.targets"), list):
        own = read_adapter_config(repository).target_modules
        endings = [own] if isinstance(own, str) else sorted({name.rpartition(".")[2] for name in own})
        used["method.targets"] = (
            targets if sorted({name.rpartition(".")[2] for name in targets}) == endings else endings
        )
    for key in sorted(_chosen_keys(asked).intersection(ADAPTER_KEYS)):
        is_of_a_saved_run = _repeats_a_run(asked) and asked.written[key].is_from_a_file
        if wanted[key] != used[key] and not is_of_a_saved_run:
            raise BadInput(
                f"{key}={wanted[key]} (in {asked.written[key].origin}) would be ignored: model.adapter has "
                f"{key}={used[key]}, and goes on with that. Leave it out or add '~{key}'; or merge the adapter with "
                "`shardfit export --merge`, and train a new one on the result."
            )


def _title(source: ModelSource) -> str:
    repository = source.repository
    return repository.name if repository.is_local else f"{repository.name} at {repository.revision}"
