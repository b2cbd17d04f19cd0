"""`shardfit report`: one HTML page of plots for some runs."""

import logging
from pathlib import Path

from launcher.errors import BadInput
from launcher.reporting.naming import run_names
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from launcher.results.ranking import Entrant, standings
from launcher.runs.record import read_record, runs_under
from launcher.utils.places import is_report

log = logging.getLogger(__name__)


def report(places: list[Path], to: Path | None) -> Path:
    """Write an HTML report, and return its path. Each of `places` is a run, or a folder of runs such as a sweep's.

    Without `to`, a report on one place goes into that folder, and a report on several goes into the working folder.
    """
    if not places:
        raise BadInput("a report needs a run, or a sweep's folder.")
    # Skip plain files, because a shell pattern such as runs/* may match logs and databases as well as run folders.
    folders = list(dict.fromkeys(place.resolve() for place in places if len(places) == 1 or not place.is_file()))
    runs = {run: RunFiles.read(run) for folder in folders or places for run in _runs_at(folder)}
    names = run_names({path: run.record.model_dump() for path, run in runs.items()})
    ranked = standings([_entrant(run, names[path]) for path, run in runs.items()])
    page = render_report([runs[path] for path in ranked], list(ranked.values()))
    default_folder = folders[0] if len(folders) == 1 else Path()
    file = (to or default_folder / "report.html").absolute()
    try:
        if file.is_file() and file.stat().st_size and not is_report(file):
            raise BadInput(f"{file} exists, and is not a report. Name another file with --to.")
        file.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}. Name another file with --to.") from None
    return file


def _runs_at(folder: Path) -> list[Path]:
    """Return `folder` itself if it is a run, and otherwise the runs under it that have begun."""
    runs = [] if (folder / "plan.json").is_file() else sorted(runs_under(folder))
    begun = [run for run in runs if (run / "plan.json").is_file()]
    if begun and len(begun) < len(runs):
        waiting = ", ".join(run.name for run in runs if run not in begun)
        log.info("The report leaves out the runs that have not begun: %s.", waiting)
    return begun or [folder]


def _entrant(run: RunFiles, name: str) -> Entrant:
    try:
        record = read_record(run.path) or {}
    except BadInput:  # The plots need no run.json. Without it, the run is only left unranked.
        record = {}
    return Entrant(run.path, name, record, run.lines, is_done=bool(record.get("finished")))
