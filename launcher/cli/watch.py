import sys
from typing import Annotated

import typer

from launcher.cli import common
from launcher.errors import Refusal


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Any program, with its arguments.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 3 if the command succeeds but a GPU stayed idle.")
    ] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", min=0.01, max=3600, help="Time between samples.")] = 0.2,
    as_json: common.Json = False,
) -> None:
    """Run a command, and say which GPUs it leaves idle."""
    from launcher import api

    with common.exiting_on_error(as_json):
        watched = api.watch(command, interval=interval, keeps_stdout_free=as_json)
    if as_json:
        common.print_json(watched.as_json())
    else:
        print(watched.describe(), file=sys.stderr)
    raise typer.Exit(watched.exit_code or (Refusal.exit_code if strict and watched.watcher.idle else 0))
