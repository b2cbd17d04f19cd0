"""Turning the arguments of the functions in `api.py` into paths, overrides and a `Recipe`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.data.first_rows import check_first_rows
from launcher.data.in_memory import stored_examples
from launcher.launch.origin import sees_all_files
from launcher.recipe.compose import amended, load_recipe
from launcher.recipe.interpolation import escape
from launcher.recipe.layers import Override, Overrides, listed_overrides
from launcher.recipe.schema import Recipe

PathLike = str | os.PathLike[str]
RecipeLike = Recipe | PathLike | Mapping[str, Any] | None


def absolute_path(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def all_overrides(overrides: Overrides, data: Any = None, eval_data: Any = None) -> list[Override]:
    """List the caller's overrides, followed by overrides that point the recipe at `data` and `eval_data`.

    `data` and `eval_data` are examples in memory. They are written to the cache, where the ranks can read them.
    """
    listed = listed_overrides(overrides)
    if data is not None:
        listed.append(f"data.path={escape(str(stored_examples(data, 'data')))}")
    if eval_data is not None:
        listed.append(f"data.eval_path={escape(str(stored_examples(eval_data, 'eval_data')))}")
        listed.append("~data.eval_fraction")
    return listed


def composed_recipe(recipe: RecipeLike, overrides: Overrides, data: Any, eval_data: Any) -> Recipe:
    """Build the `Recipe` from the caller's recipe, overrides and in-memory data."""
    listed = all_overrides(overrides, data, eval_data)
    if not isinstance(recipe, Recipe):
        return load_recipe(recipe, listed)
    return amended(recipe, listed) if listed else recipe


def checked_recipe(
    recipe: RecipeLike, overrides: Overrides, data: Any, eval_data: Any, needs_data: bool = True
) -> Recipe:
    """Build the `Recipe` as `composed_recipe` does, and validate the first rows of its data."""
    composed = composed_recipe(recipe, overrides, data, eval_data)
    check_first_rows(composed, must_exist=needs_data and sees_all_files())
    return composed
