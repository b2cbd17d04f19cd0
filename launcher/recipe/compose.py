"""Composing a recipe from its defaults, its files and the command line.

Every file and override is first reduced to a flat list of `Setting`s, each a key, a value and where it was written (see
`layers.py`). The settings are applied in order to a copy of the bundled defaults, so later settings win. The files in a
`defaults:` list come first, then the recipe file itself, then the command line.

The sections `objective`, `method` and `strategy` are *groups*, whose keys depend on the option that is chosen. Choosing
an option, such as `method=qlora`, swaps in that option's keys and keeps the user's values for the keys that still
exist. Finally `${...}` references are resolved, local paths are made absolute, and pydantic validates the result.

A recipe keeps the settings that it was composed from, so that `amended` can compose it again with more overrides.
"""

import copy
import difflib
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from pydantic import ValidationError

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.finding import find_recipe, group_options, recipe_folders
from launcher.recipe.interpolation import References, escape
from launcher.recipe.layers import (
    GROUPS,
    RESET,
    Override,
    Overrides,
    Setting,
    dict_settings,
    file_settings,
    listed_overrides,
    override_settings,
)
from launcher.recipe.objectives import OBJECTIVES
from launcher.recipe.peers import suggestion_for
from launcher.recipe.remote import is_url
from launcher.recipe.schema import (
    LAYOUT_KEYS,
    LOCAL_PATH_KEYS,
    MAYBE_PATH_KEYS,
    METRIC_KEYS,
    SOURCE_KEYS,
    Recipe,
    Source,
)
from launcher.recipe.values import as_list, expand_k
from launcher.utils.places import bundled_folder

log = logging.getLogger(__name__)

NO_MODEL = "???"
_HUB_DATA = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_FILE_LIKE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|md|gz|zst|bz2|xz|xlsx?|ods|zip)", re.IGNORECASE)
_WHOLE_MAPPINGS = ("device_map", "rope_scaling", "reward")


def load_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    overrides: Overrides = (),
    *,
    recipe_dirs: Sequence[str | os.PathLike[str]] = (),
) -> Recipe:
    """Compose and validate a recipe, which is a name, a file, a URL or a dict.

    `overrides` is a list such as `["train.steps=10"]`, or a dict such as `{"train.steps": 10}`.
    """
    return compose_recipe(*read_recipe(recipe, recipe_dirs), listed_overrides(overrides))


def read_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None, recipe_dirs: Sequence[str | os.PathLike[str]] = ()
) -> tuple[str, list[Setting]]:
    """Find a recipe. Return its name, and the settings from its file and from the files that it extends."""
    folders = recipe_folders(recipe_dirs)
    if recipe is None:
        return "train", []
    if isinstance(recipe, Mapping):
        return "train", dict_settings(recipe, folders)
    if not isinstance(recipe, str | os.PathLike):
        raise BadInput(
            f"a recipe should be a name, a path or a dict, not a {type(recipe).__name__}. Overrides are the second "
            'argument, as in train(None, ["train.steps=10"]).'
        )
    try:
        found = find_recipe(os.fspath(recipe), folders)
    except BadInput:
        run = os.path.expanduser(recipe)  # noqa: PTH111
        if not os.path.isfile(os.path.join(run, "run.json")):  # noqa: PTH113, PTH118
            raise
        return _settings_of_run(Path(run).resolve())
    return found.name, file_settings(found, folders)


def _settings_of_run(run: Path) -> tuple[str, list[Setting]]:
    """Return the recipe name and the settings with which to resume the run in the folder `run`.

    If the run folder holds a copy of the chat template or of the initial adapter, the settings use the copy's path
    instead of the original's.
    """
    if not (run / "recipe.yaml").is_file():
        raise BadInput(f"the run in {run} has not taken a step. Start it by its own command.")
    settings = file_settings(find_recipe(str(run / "recipe.yaml"), []), [])
    copies = {"model.adapter": run / "start/adapter", "data.chat_template": run / "start/chat_template.jinja"}
    for at, setting in enumerate(settings):
        if setting.key in copies and str(setting.value).startswith("/") and copies[setting.key].exists():
            settings[at] = replace(setting, value=escape(str(copies[setting.key])))
    return run.name, [*settings, Setting("output.dir", escape(str(run)), str(run))]


def compose_recipe(
    name: str,
    settings: Sequence[Setting],
    overrides: Iterable[Override],
    is_check: bool = False,
    is_quiet: bool = False,
) -> Recipe:
    """Compose and validate a recipe.

    With `is_check`, the recipe is only being checked, so an unset `model.name` or environment variable is not an error.
    """
    draft = _Draft(is_check, is_quiet)
    for setting in settings:
        draft.apply(setting)
    for key in ("strategy.config", "strategy.device_map"):
        draft.anchor(key)
    # Record the strategy and the speed and memory settings, such as `train.micro_batch_size`, before the command line
    # overrides them. Such overrides may suit only this hardware. A run's saved recipe should work on other hardware
    # too, so it holds the values recorded here.
    portable = {key: copy.deepcopy(draft.get(key)) for key in ("strategy", *LAYOUT_KEYS)}
    overrides = list(overrides)
    pending = override_settings(overrides)
    while pending:
        setting = pending.pop(0)
        group, _, inner = setting.key.partition(".")
        choices = [at for at, later in enumerate(pending) if later.key == f"{group}.name"]
        if group in GROUPS and choices and inner.partition(".")[0] not in draft.tree[group]:
            # In `method.rank=8 method=lora`, the key `method.rank` exists only once LoRA has been chosen. So postpone
            # this override until after the one that makes the choice.
            pending.insert(choices[0] + 1, setting)
        else:
            draft.apply(setting)
    return draft.validate(
        name=name, source=(tuple(settings), overrides), portable_layout=portable, written=draft.sources
    )


def amended(recipe: Recipe, overrides: Iterable[Override]) -> Recipe:
    """Return the recipe composed again, with `overrides` applied after its original command-line overrides."""
    composed = compose_recipe(recipe.name, recipe.source[0], [*recipe.source[1], *overrides], is_quiet=True)
    return composed.model_copy(update={"variant": recipe.variant})


def with_values(recipe: Recipe, values: dict[str, Any], origin: str) -> Recipe:
    """Return a copy of the recipe with `values` set. An error about one of the values names `origin` as its source."""
    return amended(recipe, as_settings(values, origin)) if values else recipe


def as_settings(values: dict[str, Any], origin: str) -> list[Setting]:
    return [Setting(key, escape(value), origin) for key, value in values.items()]


@cache
def _hydra_defaults(*choices: str) -> dict[str, Any]:
    # The calling program may use Hydra itself, so save Hydra's global state here and restore it afterwards.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(bundled_folder()), version_base="1.3"):
            return cast(dict[str, Any], OmegaConf.to_container(compose("defaults", list(choices))))
    finally:
        if callers is not None:
            GlobalHydra.instance().initialize(callers)


def group_defaults(group: str, option: str) -> dict[str, Any]:
    if group == "objective":
        return {"name": option, **OBJECTIVES[option].defaults}
    return copy.deepcopy(_hydra_defaults(f"{group}={option}")[group])


class _Draft:
    """A recipe being composed, and where each of its values came from."""

    def __init__(self, is_check: bool, is_quiet: bool) -> None:
        self._is_check = is_check
        self._is_quiet = is_quiet
        self._provenance: Any = None
        self.tree = copy.deepcopy(_hydra_defaults())
        self.sources: dict[str, Setting] = {}

    def get(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return self.tree[section][name] if name else self.tree[section]

    def apply(self, setting: Setting) -> None:
        if setting.key == "version":
            if setting.value != 1:
                raise BadInput(f"{setting.origin} has version {setting.value!r}; this shardfit reads version 1.")
            return
        if setting.key == "provenance":
            self._provenance = None if setting.value is RESET else setting.value
            return
        section, name, inner = self._locate(setting)
        value = setting.value
        if value is RESET:
            if section in GROUPS and name != "name":
                value = group_defaults(section, self.tree[section]["name"])[name]
            else:
                value = copy.deepcopy(_hydra_defaults()[section][name])
            inner = ""
        if section in GROUPS and name == "name":
            self._switch(section, str(value).lower(), setting)
            return
        current = self.tree[section][name]
        if inner and name == "reward":
            # Each metric's file is found, and allowed to run, by the place where the whole key was written.
            raise BadInput(
                f"{setting.key} (in {setting.origin}) sets one weight. Give them all, as in "
                "'objective.reward={exact_match: 1, rewards.py:score: 0.5}'."
            )
        if inner:
            value = {inner: value}
        # If the old and the new value are both dicts, merge them. For the keys in `_WHOLE_MAPPINGS`, the new dict
        # replaces the old one, because a mix of two device maps or RoPE scalings is meaningless.
        if isinstance(current, dict) and isinstance(value, dict) and value and (inner or name not in _WHOLE_MAPPINGS):
            value = current | value
        self.tree[section][name] = value
        self.sources[f"{section}.{name}"] = setting

    def _locate(self, setting: Setting) -> tuple[str, str, str]:
        """Split a key such as `data.columns.prompt` into its section (`data`), name (`columns`) and rest (`prompt`).

        The rest is empty for a key with two parts. An unknown key raises BadInput, with a suggestion.
        """
        section, name, inner = [*setting.key.split(".", 2), "", ""][:3]
        if isinstance(self.tree.get(section), dict) and name in self.tree[section]:
            return section, name, inner
        problem = f"{setting.key} (in {setting.origin})"
        if section in self.tree and not name:
            raise BadInput(f"{problem} is a section. Set one of its keys: {', '.join(self.tree[section])}.")
        if section in GROUPS:
            owners = [option for option in group_options(section) if name in group_defaults(section, option)]
            if owners:
                chosen = self.tree[section]["name"]
                raise BadInput(
                    f"{problem} does not apply to {section}={chosen}. It needs {section}={'|'.join(owners)}."
                )
        keys = [f"{title}.{key}" for title, keys in self.tree.items() if isinstance(keys, dict) for key in keys]
        same_name = [key for key in keys if key.endswith(f".{name or section}")]
        if not same_name and (hint := suggestion_for(name or section)):
            raise BadInput(f"{problem} is not a recipe key. {hint}")
        if section not in self.tree and difflib.get_close_matches(section, self.tree):
            raise BadInput(f"{problem} is in no section of a recipe. {did_you_mean(section, self.tree)}")
        raise BadInput(f"{problem} is not a recipe key. {did_you_mean(setting.key, same_name or keys)}")

    def _switch(self, group: str, option: str, setting: Setting) -> None:
        """Switch `objective`, `method` or `strategy` to another option, such as `method=lora`.

        The user's settings are kept for the keys that the new option also has.
        """
        if option not in group_options(group):
            hint = did_you_mean(option, group_options(group))
            raise BadInput(f"{group}={option} (in {setting.origin}) does not exist. {hint}")
        fresh = group_defaults(group, option)
        self.sources.pop(f"{group}.name", None)
        for name, value in self.tree[group].items():
            key = f"{group}.{name}"
            if key in self.sources and name in fresh:
                fresh[name] = value
            elif key in self.sources:
                origin = self.sources.pop(key).origin
                if not self._is_quiet:
                    log.info("%s=%s has no %s, so that setting from %s is dropped.", group, option, key, origin)
        self.tree[group] = fresh
        self.sources[f"{group}.name"] = setting

    def validate(self, **history: Any) -> Recipe:
        if self.tree["model"]["name"] == NO_MODEL and not (self._is_check or self.tree["model"]["adapter"]):
            raise BadInput("no model is named. Add model.name=<a hub name or a folder>, or give a recipe.")
        references = References(self.tree, self._is_check)
        self.tree = references.resolved()
        for key in (*LOCAL_PATH_KEYS, *MAYBE_PATH_KEYS):
            self.anchor(key, key in references.from_environment)
        for key in METRIC_KEYS:
            self._anchor_metrics(key)
        if "max_new_tokens" in self.tree["objective"] and "train.max_new_tokens" not in self.sources:
            self._judge_replies_as_sampled()
        try:
            recipe = Recipe(**self.tree, provenance=self._provenance, **history)
        except ValidationError as error:
            raise BadInput(self._explain(error)) from None
        self._check_who_allows_fetching(recipe)
        return recipe

    def _judge_replies_as_sampled(self) -> None:
        """Give held-out replies the length of those that are trained on, unless that length is itself invalid."""
        length = expand_k(self.get("objective.max_new_tokens"))
        if type(length) is int and length > 0:
            self.tree["train"]["max_new_tokens"] = length

    def _check_who_allows_fetching(self, recipe: Recipe) -> None:
        """Raise BadInput if a remote recipe turns on `fetch_images`, and the user has not done so too."""
        data = recipe.data
        keys = ["data.fetch_images"]
        if not data.fetch_images:
            written = {key: getattr(data, key.removeprefix("data.")) for key in SOURCE_KEYS}
            keys = [key for key in SOURCE_KEYS if any(source.fetch_images for source in data.sources(written[key]))]
        for key in keys:
            if key in self.sources and self.sources[key].is_remote:
                raise BadInput(
                    f"{self.sources[key].origin} is remote, so it cannot turn on fetch_images, which requests every "
                    "URL in the data. To allow that, add data.fetch_images=true."
                )

    def anchor(self, key: str, from_environment: bool = False) -> None:
        """Make the local paths in a key's value absolute."""
        section, name = key.split(".")

        def anchored(value: Any) -> Any:
            if key in SOURCE_KEYS and isinstance(value, list):
                return list(map(anchored, value))
            if key in SOURCE_KEYS and isinstance(value, dict) and "path" in value:
                return self._with_image_dir_anchored(key, value) | {"path": anchored(value["path"])}
            return self._absolute(key, value, from_environment) if isinstance(value, str) and value else value

        if name in self.tree[section]:
            self.tree[section][name] = anchored(self.tree[section][name])

    def _anchor_metrics(self, key: str) -> None:
        """Make the file of each `file.py:function` in a key's value absolute."""
        if key not in self.sources:
            return
        base = self.sources[key].folder or Path.cwd()

        def anchored(spec: Any) -> Any:
            if not isinstance(spec, str) or ".py:" not in spec:
                return spec
            return os.path.normpath(base / os.path.expanduser(spec))  # noqa: PTH111

        section, name = key.split(".")
        value = self.get(key) if key == "train.best_by" else as_list(self.get(key))
        if isinstance(value, dict):
            self.tree[section][name] = {anchored(spec): weight for spec, weight in value.items()}
        else:
            self.tree[section][name] = list(map(anchored, value)) if isinstance(value, list) else anchored(value)

    def _with_image_dir_anchored(self, key: str, source: dict[str, Any]) -> dict[str, Any]:
        """Return one source from the list in `key`, with its own `image_dir` made absolute."""
        folder = source.get("image_dir")
        if not isinstance(folder, str) or not folder or folder.startswith("${") or key not in self.sources:
            return source
        base = self.sources[key].folder or Path.cwd()
        return source | {"image_dir": os.path.normpath(base / os.path.expanduser(folder))}  # noqa: PTH111

    def _absolute(self, key: str, value: str, from_environment: bool) -> str:
        is_auto = value == "auto" and key not in (*MAYBE_PATH_KEYS, *SOURCE_KEYS)
        is_unresolved = value.startswith("${")
        if is_auto or key not in self.sources or is_unresolved:
            return value
        if key in SOURCE_KEYS and is_url(value):
            raise BadInput(
                f"{key} (in {self.sources[key].origin}) is a URL. Download the file, or name it as org/name."
            )
        base = (key != "output.dir" and self.sources[key].folder) or Path.cwd()
        path = os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (Path raises for an unknown user)
        # A data source of the form org/name normally means a data set on the Hub. A value from an environment variable
        # is always treated as a local path instead, because it may be private and must not be sent to the Hub.
        looks_like_hub_name = _HUB_DATA.fullmatch(value) and not _FILE_LIKE.fullmatch(value)
        is_hub_data = key in SOURCE_KEYS and not from_environment and looks_like_hub_name
        # Use os.path.exists, because Path.exists raises if the value is too long for a path, as a chat template may be.
        if os.path.exists(path) or (key in LOCAL_PATH_KEYS and not is_hub_data):  # noqa: PTH110
            return path
        if from_environment and not self._is_check:
            raise BadInput(f"{key} reads the environment, so it must name a local path, and that path does not exist.")
        return path if from_environment else value

    def _explain(self, error: ValidationError) -> str:
        problems: dict[str, list[Any]] = {}
        for problem in error.errors():
            problems.setdefault(".".join(map(str, problem["loc"][:2])), []).append(problem)
        lines = []
        for key, of_key in problems.items():
            where = ""
            if key in self.sources:
                where = f"{key}={self.get(key)!r:.200} (in {self.sources[key].origin}): "
            elif key.startswith("provenance"):
                where = f"{key}: "
            lines.append(f"{where}{_reason(of_key)}")
        return "\n  ".join(lines)


def _reason(problems: list[Any]) -> str:
    """Merge pydantic's errors for one key into a sentence.

    There may be several errors, because pydantic reports one for each type that the key accepts.
    """
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            name = str(problem["loc"][-1])
            return f"{name} is not a key there. {did_you_mean(name, Source.model_fields)}"
    reasons = [
        problem["msg"].removeprefix("Value error, ").replace("Input should", "should", 1) for problem in problems
    ]
    nearest = []
    for problem in problems:
        if problem["type"] == "literal_error":
            choices = re.findall("'(.*?)'", problem["ctx"]["expected"])
            nearest += difflib.get_close_matches(str(problem["input"]), choices, 1)
    return f"{', or '.join(dict.fromkeys(reasons))}." + (f" Did you mean {nearest[0]}?" if nearest else "")
