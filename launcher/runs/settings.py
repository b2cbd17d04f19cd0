"""Comparing a stored run's settings with a recipe's, so that a run resumes with the values that it began with."""

from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.saved import default_settings, flat_settings
from launcher.recipe.schema import LAYOUT_KEYS, MAYBE_PATH_KEYS, SOURCE_KEYS, Recipe
from launcher.runs.upgrade import upgraded_settings

_NEVER_DEFAULTED = ("model.name", "model.adapter", *SOURCE_KEYS, *LAYOUT_KEYS)


def differences(stored: dict[str, Any], now: dict[str, Any], recipe: Recipe) -> dict[str, tuple[Any, Any]]:
    """Compare a run's `stored` settings with those in `now`. Map each key that differs to (stored value, value now).

    `stored` lacks any recipe key that was added to shardfit after the run began. For such a key, the key's default is
    used as the stored value.

    Besides recipe keys such as `train.seed`, the settings hold digests of the data, under keys that have no dot.
    """
    values = flat_settings(recipe)
    stored = upgraded_settings(stored, now, {key: values[key] for key in MAYBE_PATH_KEYS if values.get(key)})
    if newer_keys := [key for key in now if key in values and key not in stored]:
        defaults = default_settings(recipe)
        stored |= {key: defaults[key] for key in newer_keys}
    keys = sorted({*now, *(key for key in stored if "." not in key)})
    return {key: (stored.get(key), now.get(key)) for key in keys if stored.get(key) != now.get(key)}


def check_same_settings(place: Path, stored: dict[str, Any], now: dict[str, Any], recipe: Recipe, advice: str) -> None:
    """Raise `BadInput`, listing the differences, unless the run stored at `place` has the settings `now`."""
    if changed := differences(stored, now, recipe):
        lines = [f"{key}: {before!r:.200} there, {after!r:.200} now" for key, (before, after) in changed.items()]
        raise BadInput("\n  ".join([f"{place} holds a run with other settings.", *lines, advice]))


def defaulted_values(asked: Recipe, resolved: Recipe, before: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe keys that the user left to their defaults, each with its value in the `resolved` recipe.

    `asked` is the recipe that the command was given, before defaults were filled in.

    When a run is resumed, `asked` may be the run's saved recipe.yaml, which lists every key, even those that the user
    never set. `before` identifies those keys: it maps each key that the user left unset when the run began to its value
    then. A key that has the same value in `asked` and in `before` still counts as left to its default.
    """
    return {
        key: value
        for key, value in flat_settings(resolved).items()
        if key not in _NEVER_DEFAULTED and (key not in asked.written or (key in before and before[key] == value))
    }


def values_to_keep(record: dict[str, Any], asked: Recipe, resolved: Recipe) -> dict[str, Any]:
    """Map each recipe key whose default has changed since the run began to the value that the run began with.

    A resumed run must go on using these values. `record` is the content of the run's run.json. `asked` is the recipe as
    the user wrote it, and `resolved` is that recipe with today's defaults. A key that the user set is never returned.
    """
    now = flat_settings(resolved)
    kept = {
        key: value
        for key, value in record["defaulted"].items()
        if key not in asked.written and key in now and now[key] != value
    }
    # Keep an adapter or a teacher from the Hub pinned to the commit that the run began with.
    for key, name in (("model.adapter", asked.model.adapter), ("objective.teacher", asked.objective.teacher)):
        pinned = record["settings"].get(key)
        if name and isinstance(pinned, str) and pinned.startswith(f"{name}@") and pinned != now[key]:
            kept[key] = pinned
    return kept
