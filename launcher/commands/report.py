"""`shardfit report`: one HTML page of plots for some runs."""

from pathlib import Path

from launcher.errors import BadInput
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from launcher.utils.places import is_report


def report(runs: list[Path], to: Path | None) -> Path:
    """Write an HTML report on `runs`, and return its path.

    Without `to`, a report on one run goes into that run's folder, and a report on several goes into the working folder.
    """
    # Skip plain files, because a shell pattern such as runs/* may match logs and databases as well as run folders.
    folders = list(dict.fromkeys(run.resolve() for run in runs if len(runs) == 1 or not run.is_file()))
    page = render_report([RunFiles.read(folder) for folder in folders or runs])
    default_folder = folders[0] if len(folders) == 1 else Path()
    file = (to or default_folder / "report.html").absolute()
    try:
        if file.is_file() and file.stat().st_size and not is_report(file):
            raise BadInput(f"{file} exists, and is not a report. Name another file with --to.")
        file.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}. Name another file with --to.") from None
    return file
