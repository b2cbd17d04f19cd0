"""Deciding whether the Python code that a recipe names may run. A recipe is data, so by itself it runs none."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import BadInput
from launcher.recipe.layers import Setting
from launcher.recipe.metrics import file_and_function, is_code
from launcher.recipe.schema import METRIC_KEYS, Recipe


def named_code(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield each `file.py:function` in the recipe, after the key that holds it."""
    for key in METRIC_KEYS:
        section, name = key.split(".")
        value = getattr(getattr(recipe, section), name, [])
        specs = [value] if isinstance(value, str) else value
        yield from ((key, spec) for spec in specs if is_code(spec))


def check_code_may_run(recipe: Recipe, trust_recipe_code: bool) -> None:
    """Raise `BadInput` unless the user has allowed every function that the recipe names.

    The user allows a function by naming it in an override, or allows them all with `trust_recipe_code`.
    """
    typed = {spec for key, spec in named_code(recipe) if is_typed(recipe, key)}
    for key, spec in named_code(recipe):
        if spec in typed:
            continue
        setting = recipe.written[key]
        file, _ = file_and_function(spec)
        if setting.is_remote and not _is_within_reach(Path(file), setting):
            raise BadInput(
                f"{setting.origin} is remote, so it cannot run {file} on this machine. To run that file, name it "
                f"yourself: {shlex.quote(f'{key}={spec}')}"
            )
        if not trust_recipe_code:
            raise BadInput(
                f"{key} (in {setting.origin}) would run the Python code in {file}. Read that file, and if you trust "
                "it, add --trust-recipe-code (from Python, trust_recipe_code=True)."
            )


def check_code_exists(recipe: Recipe) -> None:
    for key, spec in named_code(recipe):
        file, _ = file_and_function(spec)
        if not os.path.isfile(file):  # noqa: PTH113 (Path raises for too long a name)
            raise BadInput(f"{key} (in {recipe.written[key].origin}) names {file}, and there is no such file.")


def is_typed(recipe: Recipe, key: str) -> bool:
    """Return whether the user gave a key as an override, and not through any file."""
    return recipe.is_overridden(key) and not recipe.written[key].is_from_a_file


def _is_within_reach(file: Path, setting: Setting) -> bool:
    """A recipe from git may name a file of its repository, and one from the web a file under the working folder."""
    return file.resolve().is_relative_to((setting.root or Path.cwd()).resolve())
