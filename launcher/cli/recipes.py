import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli import common
from launcher.cli.completion import complete
from launcher.errors import BadInput, ShardfitError, did_you_mean

recipes = typer.Typer(no_args_is_help=True, help="Find, start from, check and convert recipes.", rich_markup_mode=None)
Name = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's name, file or URL.", autocompletion=complete)]


@recipes.command("list")
def list_recipes(recipe_dir: common.RecipeDirs = None, as_json: common.Json = False) -> None:
    """List your team's recipes and the bundled ones."""
    from launcher.recipe.finding import recipe_folders, recipes_in
    from launcher.utils.places import bundled_folder

    with common.exiting_on_error(as_json):
        files: dict[str, Path] = {}
        for folder in (*recipe_folders(recipe_dir or []), bundled_folder()):
            files |= {name: file for name, file in recipes_in(folder).items() if name not in files}
        listed = [{"name": name, "file": str(file), "about": " ".join(_comments(file))} for name, file in files.items()]
    if as_json:
        common.print_json({"version": 1, "ok": True, "recipes": listed})
        return
    for entry in listed:
        print(
            f"{entry['name']:<{max(map(len, files))}}  {entry['about'].partition('. ')[0].removesuffix('.')}".rstrip()
        )


@recipes.command()
def show(
    words: common.RecipeAndOverrides = None, recipe_dir: common.RecipeDirs = None, as_json: common.Json = False
) -> None:
    """Print a recipe as it is composed, with every key."""
    from launcher.recipe.saved import recipe_yaml

    with common.exiting_on_error(as_json):
        recipe = common.recipe_from(words, recipe_dir, is_check=True)
    if as_json:
        common.print_json(recipe.model_dump(mode="json", exclude_unset=True))
    else:
        print(recipe_yaml(recipe), end="")


@recipes.command()
def copy(
    name: Name,
    to: Annotated[Path | None, typer.Argument(metavar="[TO]", help="A new file, or a folder for it.")] = None,
    recipe_dir: common.RecipeDirs = None,
) -> None:
    """Write a recipe, with every key, into a file of your own."""
    from launcher.recipe.compose import compose_recipe, read_recipe
    from launcher.recipe.finding import find_recipe, recipe_folders
    from launcher.recipe.saved import recipe_yaml

    with common.exiting_on_error(False):
        stem, settings = read_recipe(name, recipe_dir or [])
        recipe = compose_recipe(stem, settings, [], is_check=True)
        heading = "".join(f"# {line}\n" for line in _comments(find_recipe(name, recipe_folders(recipe_dir or [])).path))
        file = to if to and not to.is_dir() else (to or Path()) / f"{recipe.name}.yaml"
        _write_new(file, heading + recipe_yaml(recipe, as_written=True))
    print(file)


@recipes.command()
def sample(
    name: Annotated[str, typer.Argument(metavar="FILE", help="tickets.csv, chat.jsonl or pairs.jsonl.")],
) -> None:
    """Copy a small file of model-written examples into the working folder."""
    from launcher.utils.places import bundled_folder

    samples = {file.name: file for file in (bundled_folder() / "samples").iterdir()}
    with common.exiting_on_error(False):
        if name not in samples:
            raise BadInput(f"there is no sample {name}. {did_you_mean(name, samples)}")
        _write_new(Path(name), samples[name].read_text(encoding="utf-8"))
    print(name)


@recipes.command()
def check(
    names: Annotated[
        list[str], typer.Argument(metavar="RECIPE...", help="Names, files or URLs.", autocompletion=complete)
    ],
    gpus: common.Gpus = None,
    nodes: common.Nodes = 1,
    link: common.Link = None,
    host_memory: common.HostMemory = None,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Check recipes, and with --gpus that they fit. It needs no data and no GPU."""
    from launcher.recipe.compose import NO_MODEL, compose_recipe, read_recipe

    def examine(name: str) -> str:
        recipe = compose_recipe(*read_recipe(name, recipe_dir or []), [], is_check=True)
        if recipe.model.name == NO_MODEL:
            return "valid; it names no model, so it is one to extend"
        if not gpus:
            return "valid"
        from launcher.commands.plan import plan_without_data
        from launcher.hardware.inventory import HardwareFlags
        from launcher.preparation.request import Request
        from launcher.utils.units import format_bytes

        plan = plan_without_data(
            Request(recipe, HardwareFlags(None, None, host_memory, gpus, nodes, link), trust_remote_code)
        )
        return f"fits with strategy={plan.strategy}, in {format_bytes(plan.tightest.needed_bytes)} per GPU"

    results: list[dict[str, Any]] = []
    codes = set()
    for name in names:
        try:
            results.append({"recipe": name, "ok": True, "summary": examine(name)})
        except ShardfitError as error:
            results.append({"recipe": name, **error.as_json(), "summary": error.describe()})
            codes.add(error.exit_code)
        if not as_json:
            print(f"{name}: {results[-1]['summary']}", flush=True)
    if as_json:
        common.print_json({"version": 1, "ok": not codes, "recipes": results})
    raise typer.Exit(min(codes, default=0))


@recipes.command("import")
def import_recipe(
    words: Annotated[
        list[str],
        typer.Argument(metavar="FILE | -- COMMAND...", help="Another tool's YAML, a script, or a command."),
    ],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file, in place of standard output.")] = None,
    gpu_count: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many GPUs the original ran on.")
    ] = None,
) -> None:
    """Convert another tool's settings, keeping the global batch. List what is dropped, and refuse other jobs."""
    from launcher.recipe.importing import import_settings

    def count_gpus() -> int:
        why = "its batch is per GPU and ours is global"
        if gpu_count is None and not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise BadInput(f"{why}. Add --gpu-count N, the number of GPUs that it ran on.")
        count = gpu_count or typer.prompt(f"How many GPUs did it run on ({why})", type=int, err=True)
        if count < 1:
            raise BadInput(f"it cannot have run on {count} GPUs.")
        return count

    with common.exiting_on_error(False):
        text = import_settings(words, count_gpus).yaml(to.parent if to else None)
        if to:
            _write_new(to, text)
            print("\n".join(_comments(to)), file=sys.stderr)
    print(f"{to}\n" if to else text, end="")


def _comments(file: Path) -> list[str]:
    """Return the comment lines that a recipe begins with."""
    from itertools import takewhile

    from launcher.recipe.files import read_settings_text

    lines = takewhile(lambda line: line.startswith("#"), read_settings_text(file).splitlines())
    return ["".join(filter(str.isprintable, line.removeprefix("#").removeprefix(" "))) for line in lines]


def _write_new(file: Path, text: str) -> None:
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}. Name a new file.") from None
