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
        typer.Argument(
            metavar="[FOLDER]...", help="Runs, or folders of runs. By default, the runs folder and the working folder."
        ),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """List runs, each with its state, step, losses, time left and SLURM job. Sort a sweep, and mark its winner."""
    with common.exiting_on_error(as_json):
        listed = launcher.list_runs(*folders or [])
    if as_json:
        common.print_json({"version": 1, "ok": True, "runs": listed})
    elif listed:
        print(describe_runs(listed))
    else:
        print(f"There is no run in {', '.join(map(str, folders or [runs_folder()]))}.")
