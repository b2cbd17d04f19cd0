"""The folders of a sweep's runs. They go by the runs' values, so a sweep can be widened or put in another order."""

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
    named = [recipe.output.dir for recipe in recipes if recipe.output.dir != "auto"]
    share_a_folder, runs_in = len(set(named)) < len(named), cache(_runs_in)
    placed = []
    for number, recipe in enumerate(recipes):
        if recipe.output.dir == "auto":
            placed.append(_named(recipe, number))
            continue
        sweep = Path(recipe.output.dir)
        folder = _begun(recipe, number, runs_in(sweep))
        folder = folder or (sweep / folder_name(list(recipe.variant)) if share_a_folder else sweep)
        placed.append(recipe if folder == sweep else with_values(recipe, {"output.dir": str(folder)}, "the sweep"))
    return placed


def _named(recipe: Recipe, number: int) -> Recipe:
    """Put into a recipe's name the swept values that the hash in an automatic folder's name leaves out."""
    apart = [override for override in recipe.variant if not is_decisive(_key(override))]
    if not apart:
        return recipe
    pattern = rf"{re.escape(recipe.name)}-(\d+)-[0-9a-f]{{8}}"
    numbered = numbered_run(runs_folder().glob("*"), recipe.variant, number, pattern)
    return recipe.model_copy(update={"name": f"{recipe.name}-{numbered[1] if numbered else folder_name(apart)}"})


def _key(override: str) -> str:
    key = override.partition("=")[0].lstrip("+")
    return f"{key}.name" if key in GROUPS else key


@dataclass(frozen=True)
class _Run:
    """A run that has begun: its swept overrides by their keys, and the values of its recipe."""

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
    """Find the run that has this recipe's values, for each key that this sweep varies or that run's did."""
    sweep, values = Path(recipe.output.dir), flat_settings(recipe)
    swept = {_key(override): override for override in recipe.variant}

    def agrees(run: _Run, key: str) -> bool:
        if key in swept and key in run.swept:
            return swept[key] == run.swept[key]
        return key in values and key in run.values and values[key] == run.values[key]

    for run in sorted(runs, key=lambda run: run.swept != swept):
        keys = {*swept, *run.swept}
        if not run.swept:  # It may be any run at all, so all that the user wrote has to agree.
            keys |= {key for key in recipe.written if key in values and is_decisive(key)}
        if (swept or run.swept) and all(agrees(run, key) for key in keys):
            return run.folder
    numbered = numbered_run(sweep.glob("*"), recipe.variant, number, r"(\d+)") if swept else None
    return sweep / numbered[1] if numbered else None


def folder_name(overrides: list[str]) -> str:
    """Spell overrides as a folder's name, with a hash where a value had to be cut or changed."""
    words = sorted(override.lstrip("+") for override in overrides)
    exact = "_".join(words)
    name = re.sub(r"[^\w.=+-]+", "_", exact, flags=re.ASCII)
    if name == exact and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(ascii(words).encode()).hexdigest()[:8]}"
