"""The `shardfit recipes` subcommands, and building a `Recipe` from command-line arguments.

Nothing here imports torch, except `shardfit recipes check --gpus`.
"""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.compose import NO_MODEL, compose_recipe, group_defaults, read_recipe
from launcher.recipe.files import read_settings_text
from launcher.recipe.finding import find_recipe, group_options, recipe_folders, recipes_in
from launcher.recipe.layers import GROUPS, Setting
from launcher.recipe.saved import recipe_yaml
from launcher.recipe.schema import Recipe
from launcher.utils.places import bundled_folder
from launcher.utils.units import format_bytes

_OVERRIDE = re.compile(r"~[\w.]+$|\+*[\w.]+=")
_LONGEST_FILE_NAME = 255


def from_words(words: list[str], folders: Sequence[Path], is_check: bool = False) -> Recipe:
    """Build the `Recipe` that the command-line arguments describe.

    With `is_check`, the recipe need not name a model.
    """
    return compose_recipe(*_read(words, folders), is_check)


def sweep_from_words(words: list[str], folders: Sequence[Path]) -> list[Recipe]:
    """Compose the recipe of each run of a `--multirun` command line, each with a run folder of its own."""
    from launcher.recipe.sweep import sweep
    from launcher.runs.sweeps import in_their_own_folders

    return list(in_their_own_folders(sweep(*_read(words, folders))))


def _read(words: list[str], folders: Sequence[Path]) -> tuple[str, list[Setting], list[str]]:
    """Split the command-line arguments `words` into a recipe and its `key=value` overrides, and read the recipe.

    Returns the recipe's name, the recipe's settings, and the overrides.
    """
    if words and (Path(words[0][:_LONGEST_FILE_NAME]).exists() or not _OVERRIDE.match(words[0])):
        return *read_recipe(words[0], folders), words[1:]
    return *read_recipe(None, folders), words


def available(folders: Sequence[Path]) -> list[dict[str, str]]:
    """List the recipes in the user's recipe folders, followed by those that ship with shardfit.

    If two recipes have the same name, only the one in the earlier folder is listed.
    """
    files: dict[str, Path] = {}
    for folder in (*recipe_folders(folders), bundled_folder()):
        files |= {name: file for name, file in recipes_in(folder).items() if name not in files}
    return [
        {"name": name, "file": str(file), "about": " ".join(opening_comments(file))} for name, file in files.items()
    ]


def as_yaml(recipe: Recipe) -> str:
    return recipe_yaml(recipe)


def copy(name: str, to: Path | None, folders: Sequence[Path]) -> Path:
    """Write every key that the recipe `name` sets or inherits to a new file, and return the file's path.

    `to` is either the new file or the folder to create it in.
    """
    recipe = compose_recipe(*read_recipe(name, folders), [], is_check=True)
    comments = opening_comments(find_recipe(name, recipe_folders(folders)).path)
    file = to if to and not to.is_dir() else (to or Path()) / f"{recipe.name}.yaml"
    _write_new(file, "".join(f"# {line}\n" for line in comments) + recipe_yaml(recipe, as_written=True))
    return file


def copy_sample(name: str) -> None:
    """Copy a bundled file of examples, or a script that makes some, into the working folder."""
    samples = {file.name: file for file in (bundled_folder() / "samples").iterdir() if file.is_file()}
    if name not in samples:
        raise BadInput(f"there is no sample {name}. {did_you_mean(name, samples)}")
    _write_new(Path(name), samples[name].read_text(encoding="utf-8"))


def check(name: str, folders: Sequence[Path], trust_remote_code: bool, **hardware: Any) -> str:
    """Validate the recipe `name`, and return a one-line summary.

    `hardware` holds keyword arguments for `HardwareFlags`. If `hardware["gpus"]` is set, also check that training with
    the recipe fits in the memory of those GPUs.
    """
    recipe = compose_recipe(*read_recipe(name, folders), [], is_check=True)
    if recipe.model.name == NO_MODEL:
        return "valid; it names no model, so it is one to extend"
    if not hardware["gpus"]:
        return "valid"
    from launcher.commands.plan import plan_without_data
    from launcher.hardware.inventory import HardwareFlags
    from launcher.preparation.request import Request

    plan = plan_without_data(Request(recipe, HardwareFlags(**hardware), trust_remote_code))
    return f"fits with strategy={plan.strategy}, in {format_bytes(plan.tightest.needed_bytes)} per GPU"


def convert(words: list[str], to: Path | None, count_gpus: Callable[[], int]) -> str:
    """Convert another tool's config or command to a recipe, and return the recipe as YAML.

    If `to` is given, the YAML is also written to that file.
    """
    from launcher.recipe.importing import import_settings

    text = import_settings(words, count_gpus).yaml(to.parent if to else None)
    if to:
        _write_new(to, text)
    return text


def completions() -> list[str]:
    """List what shell completion can offer: recipe names, choices such as `method=lora`, and override keys."""
    bundled = bundled_folder()
    words = [name for folder in (*recipe_folders(), bundled) for name in recipes_in(folder)]
    sections = yaml.safe_load((bundled / "defaults.yaml").read_text())
    for group in GROUPS:
        words += [f"{group}={option}" for option in group_options(group)]
        sections[group] = {key: None for option in group_options(group) for key in group_defaults(group, option)}
    return words + [f"{name}.{key}=" for name, keys in sections.items() if isinstance(keys, dict) for key in keys]


def opening_comments(file: Path) -> list[str]:
    """Return the comment lines that a recipe begins with, without their `#`."""
    lines = takewhile(lambda line: line.startswith("#"), read_settings_text(file).splitlines())
    return ["".join(filter(str.isprintable, line.removeprefix("#").removeprefix(" "))) for line in lines]


def _write_new(file: Path, text: str) -> None:
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}. Name a new file.") from None
