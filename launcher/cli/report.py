from pathlib import Path
from typing import Annotated

import typer

from launcher.cli import common


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Runs, or a sweep's folder. Several runs are drawn on the same plots."),
    ],
    to: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The file to write. By default report.html: in the folder named, or here if several are.",
        ),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page of plots, which needs no network."""
    from launcher import api

    with common.exiting_on_error(as_json):
        file = api.report(*runs, to=to)
    if as_json:
        common.print_json({"version": 1, "ok": True, "report": str(file)})
    else:
        print(file)
