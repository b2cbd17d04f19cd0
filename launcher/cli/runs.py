from pathlib import Path
from typing import Annotated

import typer

import launcher
from launcher.cli import common
from launcher.reporting.tables import describe_runs
from launcher.utils.places import runs_folder


def runs(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER]...", help="Runs, or folders of them; by default the usual one, and this."),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """List runs, each with its state, step, losses, time left and SLURM job."""
    with common.exiting_on_error(as_json):
        found = launcher.list_runs(*folders or [])
    if as_json:
        common.print_json({"version": 1, "ok": True, "runs": found})
    else:
        print(
            describe_runs(found) if found else f"There is no run in {', '.join(map(str, folders or [runs_folder()]))}."
        )
