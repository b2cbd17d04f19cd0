"""Choosing a folder for each run of a sweep.

A run is matched to its folder by the values of the swept keys, such as `train.seed=2`, and not by its index in the
sweep. So if the user adds or reorders values and launches the sweep again, the existing runs still resume.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.compose import load_recipe, with_values
from launcher.recipe.layers import GROUPS
from launcher.recipe.saved import flat_settings, is_decisive
from launcher.recipe.schema import Recipe
from launcher.runs.record import read_record
from launcher.runs.upgrade import numbered_run
from launcher.utils.places import runs_folder

_LONGEST_NAME = 100


def in_their_own_folders(recipes: list[Recipe]) -> list[Recipe]:
    """Return a sweep's recipes, each with its `output.dir` or its `name` changed so that no two runs share a folder."""
    explicit_dirs = [recipe.output.dir for recipe in recipes if recipe.output.dir != "auto"]
    share_a_folder = len(set(explicit_dirs)) < len(explicit_dirs)
    runs_in = cache(_runs_in)
    placed = []
    for number, recipe in enumerate(recipes):
        if recipe.output.dir == "auto":
            placed.append(_named(recipe, number))
            continue
        sweep = Path(recipe.output.dir)
        folder = _begun(recipe, number, runs_in(sweep))
        if folder is None:
            folder = sweep / folder_name(list(recipe.variant)) if share_a_folder else sweep
        placed.append(recipe if folder == sweep else with_values(recipe, {"output.dir": str(folder)}, "the sweep"))
    return placed


def _named(recipe: Recipe, number: int) -> Recipe:
    """Append swept values to a recipe's name where needed, so that each run of a sweep gets its own folder.

    With `output.dir=auto`, a folder's name is the recipe's name plus a hash. The hash covers only the settings that
    affect the trained weights. A sweep over any other setting, such as the parallelism strategy, would therefore give
    every run the same folder. So the swept values of those other settings are appended to the name.
    """
    unhashed = [override for override in recipe.variant if not is_decisive(_key(override))]
    if not unhashed:
        return recipe
    pattern = rf"{re.escape(recipe.name)}-(\d+)-[0-9a-f]{{8}}"
    numbered = numbered_run(runs_folder().glob("*"), recipe.variant, number, pattern)
    suffix = numbered[1] if numbered else folder_name(unhashed)
    return recipe.model_copy(update={"name": f"{recipe.name}-{suffix}"})


def _key(override: str) -> str:
    """Return the recipe key that an override sets. For example, return `method.name` for the override `method=lora`."""
    key = override.partition("=")[0].lstrip("+")
    return f"{key}.name" if key in GROUPS else key


@dataclass(frozen=True)
class _Run:
    """A run that already exists in a sweep's folder.

    `swept` holds the overrides that the sweep gave this run, by key, as in `{"train.seed": "train.seed=2"}`. `values`
    maps every key of the run's recipe to its value.
    """

    folder: Path
    swept: dict[str, str]
    values: dict[str, Any]


def _runs_in(sweep: Path) -> list[_Run]:
    runs = []
    for file in (*sorted(sweep.glob("*/run.json")), *sweep.glob("run.json")):
        with suppress(BadInput):
            swept = {_key(override): override for override in (read_record(file.parent) or {}).get("variant", [])}
            saved = file.with_name("recipe.yaml")
            runs.append(_Run(file.parent, swept, flat_settings(load_recipe(saved)) if saved.exists() else {}))
    return runs


def _begun(recipe: Recipe, number: int, runs: list[_Run]) -> Path | None:
    """Return the folder of the existing run that one recipe of a sweep should resume, or None.

    The user may have edited the sweep since that run began. So the run and the recipe must have equal values for the
    keys that are swept now, and also for the keys that were swept then.

    `number` is the recipe's index in the sweep. It is needed because older releases named the folders by index.
    """
    sweep = Path(recipe.output.dir)
    values = flat_settings(recipe)
    swept = {_key(override): override for override in recipe.variant}

    def agrees(run: _Run, key: str) -> bool:
        if key in swept and key in run.swept:
            return swept[key] == run.swept[key]
        return key in values and key in run.values and values[key] == run.values[key]

    for run in sorted(runs, key=lambda run: run.swept != swept):
        keys = {*swept, *run.swept}
        # An existing run that was not part of a sweep has no swept keys to identify it. So compare more keys: every key
        # that the user set in `recipe` and that affects the trained weights.
        if not run.swept:
            keys |= {key for key in recipe.written if key in values and is_decisive(key)}
        if (swept or run.swept) and all(agrees(run, key) for key in keys):
            return run.folder
    numbered = numbered_run(sweep.glob("*"), recipe.variant, number, r"(\d+)") if swept else None
    return sweep / numbered[1] if numbered else None


def folder_name(overrides: list[str]) -> str:
    """Turn overrides into a folder name. A hash is appended if the name had to be shortened or sanitized."""
    words = sorted(override.lstrip("+") for override in overrides)
    exact = "_".join(words)
    name = re.sub(r"[^\w.=+-]+", "_", exact, flags=re.ASCII)
    if name == exact and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(ascii(words).encode()).hexdigest()[:8]}"
