from pathlib import Path
from typing import Annotated

import typer

from launcher.cli import common
from launcher.errors import BadInput


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders; several are overlaid.")],
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default report.html, in the run folder if there is only one."),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page of plots, which needs no network."""
    from launcher.reporting.report import render_report
    from launcher.reporting.run_files import RunFiles
    from launcher.utils.places import is_report

    with common.exiting_on_error(as_json):
        # A pattern such as runs/* may also match logs and databases.
        folders = list(dict.fromkeys(run.resolve() for run in runs if len(runs) == 1 or not run.is_file()))
        page = render_report([RunFiles.read(folder) for folder in folders or runs])
        file = (to or (folders[0] if len(folders) == 1 else Path()) / "report.html").absolute()
        try:
            if file.is_file() and file.stat().st_size and not is_report(file):
                raise BadInput(f"{file} exists, and is not a report. Name another file with --to.")
            file.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise BadInput(f"cannot write {file}: {error.strerror}. Name another file with --to.") from None
    if as_json:
        common.print_json({"version": 1, "ok": True, "report": str(file)})
    else:
        print(file)
