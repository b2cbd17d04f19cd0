"""Listing the files that a folder or a glob names."""

import glob
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from launcher.errors import BadInput, did_you_mean
from launcher.utils.places import RESULT_RECORD, RUN_FILES, TEACHER_STATES, cache_folder, is_report

_LEVELS_IN_A_RUN = 5
# Matches the names of files that SLURM and MLflow write in or beside a run folder. They are never read as data.
_LOG_OR_REPORT = re.compile(r"slurm-[\d_]+\.(log|out)|mlflow\.db(-\w+)?")


def files_named_by(path: Path) -> list[Path]:
    """List the files of a folder or a glob in name order, leaving out any that shardfit wrote."""
    files = list(_files_under(path)) if path.is_dir() else [file for file in glob_matches(path) if file.is_file()]
    if not files and not path.is_dir():
        beside = [other.name for other in itertools.islice(path.parent.glob("*"), 1000)]
        hint = did_you_mean(path.name, beside)
        raise BadInput(f"there is no data at {path}. {hint if hint.endswith('?') else 'Name a file or a folder.'}")
    is_run = cache(_is_run)
    is_result = cache(lambda folder: (folder / RESULT_RECORD).is_file())
    own_cache = cache_folder()

    def is_ours(file: Path) -> bool:
        if _LOG_OR_REPORT.fullmatch(file.name) or (file.name == "report.html" and is_report(file)):
            return True
        if file.is_relative_to(own_cache) and not path.is_relative_to(own_cache):
            return True
        if file.parent.parent.name == TEACHER_STATES:
            return True
        entries = [file, *file.parents][:_LEVELS_IN_A_RUN]
        return any(
            (RUN_FILES.fullmatch(entry.name) and is_run(entry.parent))
            or (not path.is_relative_to(entry.parent) and is_result(entry.parent))
            for entry in entries
        )

    return [file for file in files if not is_ours(file)]


def glob_matches(pattern: Path) -> list[Path]:
    """List the paths that match a glob.

    The pattern's leading folders are taken literally as far as they exist. So in `data[v2]/*.csv`, the brackets are not
    glob syntax if there is a folder named `data[v2]`.
    """
    root = next(folder for folder in pattern.parents if _is_folder(folder))
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names)]


def _is_folder(path: Path) -> bool:
    with suppress(OSError):
        return path.is_dir()
    return False


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from _files_under(entry)
        elif entry.is_file():
            yield entry


def _is_run(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError), (folder / "run.json").open("rb") as file:
        return json.loads(file.read(2**22)).keys() >= {"version", "settings", "finished"}
    return False
