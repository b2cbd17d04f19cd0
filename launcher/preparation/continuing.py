"""Completing a recipe that starts from a model or adapter that an earlier run trained.

The earlier run supplies the settings that the user left out.
"""

import logging
from collections.abc import Iterable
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
# When training starts from an existing adapter, these settings are inherited from the run that trained the adapter, in
# addition to the LoRA settings in `ADAPTER_KEYS`.
_SUPPLIED = ("method.name", "model.rope_scaling", "data.system_prompt", "data.template_args", "data.date")


def continued(recipe: Recipe, trust: bool) -> Recipe:
    """Fill in the settings needed to continue training an earlier run's model, and return the completed recipe.

    If a key that names a model, such as `model.name`, is a run's folder, it is replaced by the folder of that run's
    trained model. If training starts from an existing adapter, the adapter's settings are added to the recipe.
    """
    named = {"model.name": recipe.model.name, "model.adapter": recipe.model.adapter}
    named |= {"objective.reference": recipe.objective.reference, "objective.teacher": recipe.objective.teacher}
    values: dict[str, Any] = {key: model_folder(name, trust) for key, name in named.items() if name}
    name = values["model.name"]
    adapter = values.get("model.adapter")
    if Path(name).is_absolute() and is_adapter_folder(Path(name)):
        if adapter:
            raise BadInput(f"model.name={name} is an adapter too. Merge it first, with `shardfit export --merge`.")
        adapter = name
        name = NO_MODEL
    if adapter:
        values |= _from_adapter(recipe, adapter, name)
    now = flat_settings(recipe)
    return with_values(recipe, {key: value for key, value in values.items() if now.get(key) != value}, _ORIGIN)


def model_folder(name: str, trust: bool) -> str:
    """If `name` is the path of a run or a checkpoint, return a folder with its model. Otherwise return `name`.

    A checkpoint is first exported to a folder inside its run folder, such as model-step-100/, unless that export
    already exists.
    """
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
            record = read_result_record(folder)
            if record and (record.run, record.step) == (identity, step):
                return str(folder)
        folder = place_for_result(run, step)
        log.info("Writing step %d out as %s, to start from.", step, folder)
        trained = open_trained(held, recipe_of(held, []), trust)
        with destination.locked(folder):
            write_model(trained, folder)
        return str(folder)


def _from_adapter(recipe: Recipe, adapter: str, name: str) -> dict[str, Any]:
    """Return the recipe values to take from `adapter`, the existing adapter that training starts from.

    These are the adapter's base model, its LoRA settings such as the rank, and some other settings that it was trained
    with, such as `data.system_prompt`.
    """
    path = Path(adapter)
    if path.is_absolute() and (path / CONFIG).is_file() and not (path / ADAPTER_CONFIG).is_file():
        raise BadInput(f"model.adapter={adapter} is a whole model. Give it as model.name.")
    repository = adapter_repository(adapter)
    record = adapter_record(repository)
    base = record.base
    chosen = _chosen_keys(recipe)
    values: dict[str, Any] = {
        "model.adapter": adapter if repository.is_local else f"{repository.name}@{repository.revision}"
    }
    run = Path(recipe.model.name)
    if name == NO_MODEL:
        values |= recorded_base(base, path, f"model.adapter={adapter}")
    elif name == base.name and base.is_on_the_hub and "model.revision" not in chosen:
        values["model.revision"] = base.revision
    elif base.digest and is_run(run):
        # The adapter's base model is itself the result of a run, and `model.name` is that run's folder. The run may
        # have trained further since the adapter was made. So search the run's saved models for the exact weights that
        # the adapter was trained on.
        folder = local_base(base, run)
        if folder:
            values["model.name"] = str(folder)
    if "model.revision" in chosen:
        values.pop("model.revision", None)
    supplied = {key: record.settings[key] for key in (*_SUPPLIED, *ADAPTER_KEYS) if key in record.settings}
    if record.settings.get("method.embeddings") is True:
        supplied["method.embeddings"] = True
    if recipe.objective.needs.compares_replies:
        supplied.pop("method.dropout", None)
    if "method.name" in chosen and supplied.get("method.name", recipe.method.name) != recipe.method.name:
        log.warning(
            "this adapter was trained with method=%s, so method=%s goes on from another model than the one that it "
            "left. Leave method out to keep that.",
            supplied["method.name"],
            recipe.method.name,
        )
    # An adapter cannot be used with method=full. Do not overwrite `full` with the method that the adapter was trained
    # with, so that the recipe's validation reports the conflict.
    if recipe.method.name == "full":
        return values
    return values | {key: value for key, value in supplied.items() if key not in chosen or key in ADAPTER_KEYS}


def _repeats_a_run(recipe: Recipe) -> bool:
    """Return whether `model.adapter` was read from a recipe.yaml that an earlier run saved.

    If so, the user is repeating that run. The caller then treats every value in the file as the user's explicit choice,
    even a value that equals the default.
    """
    setting = recipe.written.get("model.adapter")
    return bool(recipe.provenance and setting and setting.is_from_a_file and setting.value)


def _chosen_keys(recipe: Recipe) -> set[str]:
    """Return the recipe keys that the user set on purpose.

    A key does not count if a recipe file merely sets it to its default value, because a copied recipe lists every
    default. There are two exceptions: `method.name` counts whenever it is set, and so does every key when the user is
    repeating an earlier run from its saved recipe.yaml.
    """
    if _repeats_a_run(recipe):
        return {key for key, setting in recipe.written.items() if setting.value is not RESET}
    values = flat_settings(recipe)
    defaults = default_settings(recipe)
    return {
        key
        for key, setting in recipe.written.items()
        if setting.value is not RESET
        if not setting.is_from_a_file or key == "method.name" or values.get(key) != defaults.get(key)
    }


def check_adapter_suits(asked: Recipe, recipe: Recipe, source: ModelSource) -> None:
    """Check that a new run is compatible with the existing adapter that it starts from, if there is one.

    Raises `BadInput` if the adapter was trained on a different base model. Also raises it if a user's setting would be
    ignored, as when the user asks for LoRA rank 32 but the adapter has rank 16.

    `asked` is the recipe as the user wrote it. `recipe` is the same recipe with the adapter's settings filled in.
    """
    if not (adapter := recipe.model.adapter):
        return
    repository = adapter_repository(adapter)
    record = adapter_record(repository)
    base = record.base
    if not recipe.model.other_base and not is_same_base(base, source):
        is_replaced = base.name == source.repository.name and base.is_local
        theirs = f"other weights than {base.name} holds now" if is_replaced else base.name
        raise BadInput(
            f"model.adapter={adapter} was trained on {theirs}, and model.name is {_title(source)}. Leave model.name "
            "out to use the adapter's own base, or add model.other_base=true."
        )
    vision = record.settings.get("method.vision", "frozen")
    if vision != "frozen" and "method.vision" not in _chosen_keys(asked):
        log.info(
            "The adapter was trained with method.vision=%s. What it learnt there is kept, and trains further only if "
            "you add that.",
            vision,
        )
    wanted = flat_settings(asked)
    used = flat_settings(recipe)
    if isinstance(targets := wanted.get("method.targets"), list):
        # A target module can be named by its full path or by its last component, such as q_proj. So compare only the
        # last components.
        modules = read_adapter_config(repository).target_modules
        endings = [modules] if isinstance(modules, str) else _last_parts(modules)
        # Also accept the `method.targets` that the adapter was trained with. That list can differ from the adapter's
        # own `target_modules`, to which `method.vision=all` adds the vision tower's modules.
        is_same = _last_parts(targets) == endings or targets == record.settings.get("method.targets")
        used["method.targets"] = targets if is_same else endings
    for key in sorted(_chosen_keys(asked).intersection(ADAPTER_KEYS)):
        is_of_a_saved_run = _repeats_a_run(asked) and asked.written[key].is_from_a_file
        if wanted[key] != used[key] and not is_of_a_saved_run:
            raise BadInput(
                f"{key}={wanted[key]} (in {asked.written[key].origin}) would be ignored: model.adapter has "
                f"{key}={used[key]}, and goes on with that. Leave it out or add '~{key}'; or merge the adapter with "
                "`shardfit export --merge`, and train a new one on the result."
            )


def _last_parts(module_names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in module_names})


def _title(source: ModelSource) -> str:
    repository = source.repository
    return repository.name if repository.is_local else f"{repository.name} at {repository.revision}"
