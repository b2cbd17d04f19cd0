import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli import common
from launcher.cli.completion import complete
from launcher.errors import BadInput, ShardfitError

recipes = typer.Typer(no_args_is_help=True, help="List, copy, check and convert recipes.", rich_markup_mode=None)
Name = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's name, file or URL.", autocompletion=complete)]


@recipes.command("list")
def list_recipes(recipe_dir: common.RecipeDirs = None, as_json: common.Json = False) -> None:
    """List your team's recipes and the bundled ones."""
    from launcher import api

    with common.exiting_on_error(as_json):
        listed = api.recipes.available(recipe_dir or [])
    if as_json:
        common.print_json({"version": 1, "ok": True, "recipes": listed})
        return
    width = max(len(entry["name"]) for entry in listed)
    for entry in listed:
        first_sentence = entry["about"].partition(". ")[0].removesuffix(".")
        print(f"{entry['name']:<{width}}  {first_sentence}".rstrip())


@recipes.command()
def show(
    words: common.RecipeAndOverrides = None, recipe_dir: common.RecipeDirs = None, as_json: common.Json = False
) -> None:
    """Print a recipe with its defaults and overrides applied."""
    from launcher import api

    with common.exiting_on_error(as_json):
        recipe = common.recipe_from(words, recipe_dir, is_check=True)
    if as_json:
        common.print_json(recipe.model_dump(mode="json", exclude_unset=True))
    else:
        print(api.recipes.as_yaml(recipe), end="")


@recipes.command()
def copy(
    name: Name,
    to: Annotated[Path | None, typer.Argument(metavar="[TO]", help="A new file, or a folder for it.")] = None,
    recipe_dir: common.RecipeDirs = None,
) -> None:
    """Write a recipe, with every key, into a file of your own."""
    from launcher import api

    with common.exiting_on_error(False):
        file = api.recipes.copy(name, to, recipe_dir or [])
    print(file)


@recipes.command()
def sample(
    name: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="tickets.csv, chat.jsonl, pairs.jsonl, feedback.csv, questions.csv or draw_parcels.py."
        ),
    ],
) -> None:
    """Copy a small file of model-written examples, or a script that draws pictures, into the working folder."""
    from launcher import api

    with common.exiting_on_error(False):
        api.recipes.copy_sample(name)
    print(name)


@recipes.command()
def check(
    names: Annotated[
        list[str], typer.Argument(metavar="RECIPE...", help="Recipes' names, files or URLs.", autocompletion=complete)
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
    from launcher import api

    hardware = {"gpus": gpus, "nodes": nodes, "link": link, "host_memory": host_memory}
    results: list[dict[str, Any]] = []
    codes = set()
    for name in names:
        try:
            summary = api.recipes.check(name, recipe_dir or [], trust_remote_code, **hardware)
            results.append({"recipe": name, "ok": True, "summary": summary})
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
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the recipe to this new file instead of printing it.")
    ] = None,
    gpu_count: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many GPUs the original ran on.")
    ] = None,
) -> None:
    """Convert another tool's settings to a recipe with the same global batch size, and list what is dropped."""
    from launcher import api

    def count_gpus() -> int:
        why = "its batch is per GPU and ours is global"
        if gpu_count is None and not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise BadInput(f"{why}. Add --gpu-count N, the number of GPUs that it ran on.")
        count = gpu_count or typer.prompt(f"How many GPUs did it run on ({why})", type=int, err=True)
        if count < 1:
            raise BadInput(f"it cannot have run on {count} GPUs.")
        return count

    with common.exiting_on_error(False):
        text = api.recipes.convert(words, to, count_gpus)
        if to:
            print("\n".join(api.recipes.opening_comments(to)), file=sys.stderr)
    print(f"{to}\n" if to else text, end="")
