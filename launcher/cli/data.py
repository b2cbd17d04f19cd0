import json
import os
import sys
from typing import Annotated

import typer

from launcher.cli import common


def data(
    words: common.RecipeAndOverrides = None,
    rows: Annotated[int, typer.Option(metavar="N", min=0, help="How many examples to show.")] = 3,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every example as a JSON line of token ids and labels.")
    ] = False,
) -> None:
    """Show examples as the model sees them, with their lengths and how well they pack."""
    from rich.console import Console

    from launcher import api

    with common.exiting_on_error(as_json):
        preview = api.preview_data(common.recipe_from(words, recipe_dir), trust_remote_code=trust_remote_code)
    if as_json:
        try:
            for row in preview.as_token_ids():
                print(json.dumps(row))
            sys.stdout.flush()
        except BrokenPipeError:  # The program that reads our output has closed the pipe, as `| head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    in_colour = bool(console.color_system) and not console.no_color
    for heading, text in preview.first_documents(rows, in_colour):
        console.print(heading, style="bold")
        console.print(text, end="\n\n")
    console.print(preview.summary())
