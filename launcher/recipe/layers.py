"""Reducing recipe files, dicts and overrides to one form: a flat list of settings, in the order they apply."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from launcher.errors import BadInput, first_line
from launcher.recipe.files import key_lines, parse_mapping, read_settings_text
from launcher.recipe.finding import Found, find_recipe
from launcher.recipe.python_values import plain_mapping
from launcher.recipe.schema import COMMAND_LINE, METRIC_KEYS, SOURCE_KEYS, STRING_KEYS
from launcher.recipe.values import is_regex

GROUPS = ("objective", "method", "strategy")
MAX_FILES = 32
RECIPE_DICT = "the recipe dict"
# A sentinel that stands as the value of a `~key` override. Such an override restores the key's default.
RESET = object()


@dataclass(frozen=True)
class Setting:
    """One recipe key with its value, and the place (`origin`) where the value was written.

    If the value is a relative path, it is relative to `folder`, or to the working directory if `folder` is None.
    """

    key: str
    value: Any
    origin: str = COMMAND_LINE
    folder: Path | None = None
    is_from_a_file: bool = False
    # Whether the file came from the web or from git.
    is_remote: bool = False
    # The folder of the checkout, if the file came from git.
    root: Path | None = None


# One override: `key=value` as on the command line, or one entry of a Python caller's dict.
Override = str | Setting
# What a Python caller may give as overrides: a list of `key=value`, or a dict with nested or dotted keys.
Overrides = Iterable[Override] | Mapping[str, Any] | None


def file_settings(found: Found, folders: Sequence[Path]) -> list[Setting]:
    """List the settings of the files that a recipe's `defaults:` list names, and the recipe's own settings.

    The recipe's own settings come last, unless `_self_` in that list gives them another place.
    """
    return list(_expand((found,), folders, opened=[]))


def dict_settings(recipe: Mapping[str, Any], folders: Sequence[Path]) -> list[Setting]:
    """List the settings of a recipe that is given as a dict. It is read as a file in the working directory would be."""

    def placed(key: str, value: Any, written_at: str) -> Setting:
        return Setting(key, value, RECIPE_DICT, is_from_a_file=True)

    # A choice such as `objective: dpo` decides which other keys exist, so it comes first.
    choices = (*GROUPS, *(f"{group}.name" for group in GROUPS))
    entries = sorted(plain_mapping(recipe, RECIPE_DICT).items(), key=lambda entry: entry[0] not in choices)
    return list(_with_defaults(dict(entries), RECIPE_DICT, placed, (), folders, opened=[]))


def _expand(chain: tuple[Found, ...], folders: Sequence[Path], opened: list[Found]) -> Iterator[Setting]:
    """Yield the settings of the recipe file `chain[-1]`, including those of the files in its `defaults:` list.

    The earlier entries of `chain` are the files whose `defaults:` lists led to that file.
    """
    found = chain[-1]
    if found.path in [parent.path for parent in chain[:-1]]:
        raise BadInput(f"recipes extend each other in a circle: {' -> '.join(file.shown for file in chain)}.")
    opened.append(found)
    if len(opened) > MAX_FILES:
        raise BadInput(f"{opened[0].shown} extends more than the limit of {MAX_FILES} files.")
    text = read_settings_text(found.path)
    content = parse_mapping(text, found.shown)
    lines = key_lines(text)

    def placed(key: str, value: Any, written_at: str) -> Setting:
        line = lines.get(written_at) or lines.get(written_at.partition(".")[0])
        origin = f"{found.shown}, line {line}" if line else found.shown
        is_remote = bool(found.url or found.root)
        return Setting(key, value, origin, found.folder, is_from_a_file=True, is_remote=is_remote, root=found.root)

    yield from _with_defaults(content, found.shown, placed, chain, folders, opened)


def _with_defaults(
    content: dict[str, Any],
    shown: str,
    placed: Callable[[str, Any, str], Setting],
    chain: tuple[Found, ...],
    folders: Sequence[Path],
    opened: list[Found],
) -> Iterator[Setting]:
    """Yield the settings in a recipe's `content`, and those of the files in its `defaults:` list.

    `shown` names the recipe in messages. `placed` makes a `Setting` from a key, its value, and the key under which the
    recipe wrote that value.
    """
    entries = content.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise BadInput(f"{shown}: defaults should be a list, such as `defaults: [base]`.")
    flat = [pair for name, whole in content.items() for pair in _flatten(str(name), whole, shown)]
    settings = [placed(key, value, key) for key, value in flat]
    # As in Hydra, a `_self_` entry in `defaults:` marks where the file's own settings are applied. Without that entry
    # they are applied last.
    if "_self_" not in entries:
        entries = [*entries, "_self_"]
    for entry in entries:
        if entry == "_self_":
            yield from settings
        elif isinstance(entry, str):
            yield from _expand((*chain, find_recipe(entry, folders, chain)), folders, opened)
        else:
            yield placed(*_group_choice(entry, shown), "defaults")


def _group_choice(entry: Any, file: str) -> tuple[str, Any]:
    if isinstance(entry, dict) and len(entry) == 1:
        ((written, choice),) = entry.items()
        group = str(written).removeprefix("override ").strip().lstrip("/")
        if group in GROUPS:
            return f"{group}.name", choice
    raise BadInput(f"{file}: {entry!r} in defaults is neither a recipe nor a choice of strategy, method or objective.")


def _flatten(key: str, value: Any, file: str) -> Iterator[tuple[str, Any]]:
    if key == "hydra" or key.startswith("hydra.") or "_target_" in key or _names_code(value):
        raise BadInput(f"{file}: a recipe is data, so `hydra:` and `_target_` are not allowed ({key}).")
    if "." in key or key in ("version", "provenance"):
        yield key, value
    elif isinstance(value, dict):
        # Yield a section's `name` key first, because a choice such as `method.name` decides which other keys exist.
        for name in sorted(value, key=lambda name: name != "name"):
            yield f"{key}.{name}", value[name]
    elif value is not None:
        yield f"{key}.name" if key in GROUPS else key, value


def _names_code(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or any(map(_names_code, value.values()))
    return isinstance(value, list) and any(map(_names_code, value))


def listed_overrides(overrides: Overrides) -> list[Override]:
    """Return a Python caller's overrides as a list.

    A dict's values are never parsed as the command line's are, so a text keeps its commas, quotes and `${...}`.
    """
    if isinstance(overrides, str):
        raise BadInput(f"overrides should be a list of strings, or a dict: [{overrides!r}].")
    if isinstance(overrides, Mapping):
        values = plain_mapping(overrides, "the overrides")
        return [Setting(*pair) for key, value in values.items() for pair in _flatten(key, value, "the overrides")]
    listed = list(overrides or ())
    for override in listed:
        if not isinstance(override, Override):
            raise BadInput(f"overrides should be a list of key=value strings, or one dict, and has {override!r:.60}.")
    return listed


def override_key(override: Override) -> str:
    """Return the key that an override sets. For `~key`, which restores a default, the `~` is kept."""
    return override.key if isinstance(override, Setting) else override.partition("=")[0].lstrip("+")


def override_settings(overrides: Sequence[Override]) -> list[Setting]:
    settings = []
    for override in overrides:
        if isinstance(override, Setting):
            settings.append(override)
        else:
            settings += [Setting(*pair) for pair in _flatten(*_parse_override(override), COMMAND_LINE)]
    return settings


def _parse_override(text: str) -> tuple[str, Any]:
    """Parse a `key=value` override.

    For a key that holds a string, the value is taken literally. Most other values are parsed by Hydra's grammar.
    """
    written_key, equals, raw = text.partition("=")
    key = written_key.lstrip("+")
    if key.startswith("~"):
        return key[1:], RESET
    if not equals:
        advice = "Write key=value, such as train.steps=10, and put quotes around one that has a space."
        if os.path.isfile(text) and not text.endswith((".yaml", ".yml")):  # noqa: PTH113 (Path raises on a long text)
            advice = f"If that file is the data, write {shlex.quote(f'data.path={text}')}."
        raise BadInput(f"{text!r} is not an override. {advice}")
    # Parse a device map as YAML, because it may be JSON with quoted keys, which Hydra's grammar rejects.
    if key == "strategy.device_map" and raw.startswith("{"):
        return key, parse_mapping(re.sub(r":(?=\d+[,}])(?<!cuda:)", ": ", raw.replace(":cuda", ": cuda")), key)
    # Parse the rewards' weights as YAML too, because Hydra's grammar rejects the colon in a key such as file.py:score.
    if key == "objective.reward" and raw.startswith("{"):
        return key, parse_mapping(re.sub(r":(?=[-+.\d][-+.\de]*\s*[,}])", ": ", raw), key)
    if key in SOURCE_KEYS and raw.startswith("[") and raw.endswith("]"):
        if "{" in raw or raw[1:2] in "'\"":
            # Hydra's syntax allows `[{path:a.csv}]`, but this list is parsed as YAML, which needs `[{path: a.csv}]`. So
            # add a space after each key's colon.
            spaced = re.sub(r"([{,] ?[a-z_]+):", r"\1: ", raw)
            return key, parse_mapping(f"sources: {spaced}", key)["sources"]
        return key, [part.strip() for part in raw[1:-1].split(",")]
    is_quoted = len(raw) > 1 and raw[0] == raw[-1] and raw[0] in "'\""
    if _takes_literal_text(key, raw) and not is_quoted:
        return key, None if raw == "null" else raw
    try:
        override = OverridesParser.create().parse_override(f"key={raw}")
    except HydraException as error:
        raise BadInput(f"cannot read the override {text!r}: {first_line(error)}. Put the value in quotes.") from None
    if override.is_sweep_override():
        raise BadInput(
            f"{text!r} gives several values. For a list, write '{key}=[{raw}]'; for a sweep, add --multirun."
        )
    return key, override.value()


def _takes_literal_text(key: str, raw: str) -> bool:
    """Return whether an override's value is taken as written, without Hydra's grammar."""
    if key in STRING_KEYS or key.startswith("data.columns."):
        return True
    if raw.startswith("[") and raw.endswith("]"):
        return False
    if key == "method.targets":
        return is_regex(raw) and not raw.startswith("${")
    return key in ("data.ignore_columns", *METRIC_KEYS) or key.startswith(("model.special_tokens.", "data.drop_rows."))
