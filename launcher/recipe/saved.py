"""Writing a recipe as YAML for a run folder, and listing the settings that decide whether two runs are the same."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from launcher.recipe.compose import load_recipe
from launcher.recipe.files import Dumper, parse_mapping
from launcher.recipe.interpolation import escape
from launcher.recipe.metrics import without_folder
from launcher.recipe.schema import (
    ADAPTER_KEYS,
    LAYOUT_KEYS,
    LOCAL_PATH_KEYS,
    MAYBE_PATH_KEYS,
    METRIC_KEYS,
    SOURCE_KEYS,
    Recipe,
)
from launcher.utils.digests import adapter_digest, content_digest

# The recipe keys that control how data is read. They affect only which examples are read. So the check of whether two
# runs are the same ignores these keys, and compares a hash of the examples instead.
_READING_KEYS = tuple(
    f"data.{name}"
    for name in (
        "format",
        "columns",
        "drop_rows",
        "ignore_columns",
        "split",
        "subset",
        "limit",
        "image_dir",
        "fetch_images",
    )
)
_LENGTH_KEYS = ("train.steps", "train.epochs", "train.patience", "train.eval_every", "train.evals_per_epoch")
# The recipe keys that control how a step is judged. They change no step's weights, so a begun run may change them.
_JUDGING_KEYS = ("train.metrics", "train.max_new_tokens", "train.best_by")
_NOT_DECISIVE = (
    *_LENGTH_KEYS,
    *_JUDGING_KEYS,
    *SOURCE_KEYS,
    *_READING_KEYS,
    *LAYOUT_KEYS,
    "model.other_base",
    "objective.store",
    "objective.teacher_strategy",
    "objective.server",
    "data.lossy_template",
)
_PACKAGES = ("shardfit", "torch", "transformers", "tokenizers", "peft", "bitsandbytes")


def _resolved(recipe: Recipe) -> dict[str, Any]:
    tree = recipe.model_dump(mode="json", exclude_unset=True)
    tree["optimizer"]["lr"] = recipe.learning_rate
    tree["optimizer"]["betas"] = list(recipe.resolved_optimizer.resolved_betas)
    return tree


def recipe_yaml(recipe: Recipe, as_written: bool = False) -> str:
    """Return the composed recipe as YAML.

    With `as_written`, `${...}` references stay unresolved and a relative `output.dir` stays relative.
    """
    tree = escape(recipe.model_dump(mode="json", exclude_unset=True))
    if not as_written:
        return _dump(tree)
    written = {setting.key: setting.value for setting in recipe.source[0]}
    for key, value in written.items():
        section, _, name = key.partition(".")
        if ("${" in str(value) or key == "output.dir") and name in tree.get(section, {}):
            tree[section][name] = value
    return _dump(tree)


def portable_yaml(recipe: Recipe, data_fingerprint: str | None = None) -> str:
    """Return the recipe as YAML that can be run on other hardware.

    The strategy and the speed and memory settings, such as `train.micro_batch_size`, get their values from the recipe's
    files. Command-line overrides of them are ignored, since they may suit only this hardware. `output.dir` is reset to
    `auto`.
    """
    tree = escape(_resolved(recipe))
    for key, value in recipe.portable_layout.items():
        section, _, name = key.partition(".")
        tree[section] = tree[section] | {name: value} if name else value
    tree["output"]["dir"] = "auto"
    # Record each package's version without a build suffix such as +cu130, because the suffix depends on the hardware.
    versions = {package: version(package).partition("+")[0] for package in _PACKAGES}
    tree["provenance"] = {"versions": versions, "data": data_fingerprint}
    return _dump(tree)


def without_local_paths(text: str) -> str:
    """Shorten each local path in a recipe's YAML to its file name, for a model card that others will read."""

    def shortened(value: Any) -> Any:
        if isinstance(value, dict) and "path" in value:
            paths = {name: shortened(value[name]) for name in ("path", "image_dir") if name in value}
            return _with_short_image_template(value) | paths
        if isinstance(value, list):
            return list(map(shortened, value))
        return Path(value).name if isinstance(value, str) and value.startswith("/") else value

    tree = parse_mapping(text, "the run's recipe")
    for section, _, name in (key.partition(".") for key in (*LOCAL_PATH_KEYS, *MAYBE_PATH_KEYS, *METRIC_KEYS)):
        if name in tree.get(section, {}):
            tree[section][name] = shortened(tree[section][name])
    objective = tree.get("objective", {})
    if isinstance(objective.get("reward"), dict):
        objective["reward"] = _rewards_without_folders(objective["reward"])
    if objective.get("server"):
        objective["server"] = None
    if "data" in tree:
        tree["data"] = _with_short_image_template(tree["data"])
    return _dump(tree)


def _rewards_without_folders(weights: dict[str, float]) -> dict[str, float]:
    return {without_folder(spec): weight for spec, weight in weights.items()}


def _with_short_image_template(options: dict[str, Any]) -> dict[str, Any]:
    """Shorten `columns.images` in the `data` section or in one source: `/home/me/{id}.jpg` becomes `{id}.jpg`."""
    columns = options.get("columns")
    if not isinstance(columns, dict) or not isinstance(columns.get("images"), str):
        return options
    template = columns["images"]
    # The template is one path, or a list of paths in quotes.
    folder = r"""(?<=["'])(file://|[~/])[^"']*/""" if template.lstrip().startswith("[") else r"^\s*(file://|[~/]).*/"
    return options | {"columns": columns | {"images": re.sub(folder, "", template, flags=re.IGNORECASE)}}


def _dump(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def command_line_layout(recipe: Recipe) -> list[str]:
    """List the hardware-specific settings that the command line changed, such as `train.micro_batch_size=2`.

    `portable_yaml` omits these overrides from the recipe that a run saves.
    """
    tree = recipe.model_dump(mode="json", exclude_unset=True)
    before = dict(recipe.portable_layout)
    before |= {f"strategy.{name}": value for name, value in before.pop("strategy").items()}
    now = {f"strategy.{name}": value for name, value in tree["strategy"].items()}
    now |= {key: tree[key.split(".")[0]][key.split(".")[1]] for key in LAYOUT_KEYS}
    return [
        f"{key}={escape(value) if isinstance(value, str) else json.dumps(value)}"
        for key, value in now.items()
        if value != before.get(key, None if key == "strategy.config" else "auto")
    ]


def flat_settings(recipe: Recipe) -> dict[str, Any]:
    return _flat(_resolved(recipe))


def is_decisive(key: str) -> bool:
    return key.partition(".")[0] not in ("strategy", "output") and (key not in _NOT_DECISIVE or key in SOURCE_KEYS)


def decisive_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that affect the trained model, except those for the run's length, such as `train.steps`.

    If a value is a local path, such as a model's folder, it is replaced by a hash of the content at that path.
    """
    left_out = (*_NOT_DECISIVE, *(ADAPTER_KEYS if recipe.model.adapter else ()))
    settings = {key: value for key, value in flat_settings(recipe).items() if key not in left_out}
    for key in MAYBE_PATH_KEYS:
        if str(settings.get(key)).startswith("/") and (path := Path(settings[key])).exists():
            settings[key] = f"content {adapter_digest(path) if key == 'model.adapter' else content_digest(path)}"
    if "objective.reward" in settings:
        # A function's code is left out, because a function that crashed has to be edited before its run can go on.
        settings["objective.reward"] = _rewards_without_folders(recipe.objective.reward)
    if recipe.data.weights:
        settings["data weights"] = " ".join(map(str, recipe.data.weights))
    return settings


def default_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the default value of each key, given the recipe's choice of method and objective."""
    choices = [f"method={recipe.method.name}", f"objective={recipe.objective.name}"]
    return flat_settings(load_recipe(None, ["model.name=none", *choices]))


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    sections = ("model", "data", "objective", "method", "train", "optimizer")
    return {f"{section}.{name}": value for section in sections for name, value in tree[section].items()}
