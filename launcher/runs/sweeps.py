"""The folders of a sweep's runs. They go by the runs' values, so a sweep can be widened or put in another order."""

import hashlib
import re
from pathlib import Path

from launcher.places import runs_folder
from launcher.recipe.compose import with_values
from launcher.recipe.saved import is_decisive
from launcher.recipe.schema import Recipe
from launcher.runs.upgrade import numbered_run

_LONGEST_NAME = 100


def in_their_own_folders(recipes: list[Recipe]) -> list[Recipe]:
    named = [recipe.output.dir for recipe in recipes if recipe.output.dir != "auto"]
    share_a_folder = len(set(named)) < len(named)
    return [_placed(recipe, number, share_a_folder) for number, recipe in enumerate(recipes)]


def _placed(recipe: Recipe, number: int, shares_a_folder: bool) -> Recipe:
    if recipe.output.dir == "auto":
        # The hash in an automatic folder's name leaves these keys out.
        apart = [override for override in recipe.variant if not is_decisive(override.partition("=")[0].lstrip("+"))]
        if not apart:
            return recipe
        pattern = rf"{re.escape(recipe.name)}-(\d+)-[0-9a-f]{{8}}"
        numbered = numbered_run(runs_folder().glob("*"), recipe.variant, number, pattern)
        return recipe.model_copy(update={"name": f"{recipe.name}-{numbered[1] if numbered else folder_name(apart)}"})
    if not shares_a_folder:
        return recipe
    sweep = Path(recipe.output.dir)
    numbered = numbered_run(sweep.glob("*"), recipe.variant, number, r"(\d+)")
    own = sweep / (numbered[1] if numbered else folder_name(list(recipe.variant)))
    return with_values(recipe, {"output.dir": str(own)}, "the sweep")


def folder_name(overrides: list[str]) -> str:
    """Spell overrides as a folder's name, with a hash where a value had to be cut or changed."""
    words = sorted(override.lstrip("+") for override in overrides)
    exact = "_".join(words)
    name = re.sub(r"[^\w.=+-]+", "_", exact, flags=re.ASCII)
    if name == exact and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(ascii(words).encode()).hexdigest()[:8]}"
