"""Readable names for runs whose folders are named by a hash. A name lists the settings in which the runs differ."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

_MOST_DIFFERENCES = 3
# Matches a run folder's name that was generated automatically: either a recipe's name (group 1) followed by a hash, or
# a plain number.
_AUTOMATIC_NAME = re.compile(r"(.*?)(-\d+)?-[0-9a-f]{8}(-\d+)?|\d+")


def run_names(records: dict[Path, dict[str, Any]]) -> dict[Path, str]:
    """Return a display name for each run. `records` maps each run's folder to the contents of its run.json.

    A run from a sweep is named by its swept values, such as `optimizer.lr=1e-4`. If several runs of one recipe have
    automatically named folders, each is named by the settings in which those runs differ, provided that at most
    `_MOST_DIFFERENCES` settings differ. Any other run is named by its folder.
    """
    names = {path: path.name for path in records}
    families = defaultdict(list)  # Groups the runs that have the same parent folder and the same recipe name.
    for path, record in records.items():
        variant = record.get("variant")
        match = _AUTOMATIC_NAME.fullmatch(path.name)
        if isinstance(variant, list) and variant:
            names[path] = " ".join(map(str, variant))
        elif match and isinstance(record.get("settings"), dict):
            families[path.parent, match[1]].append(path)
    for family in families.values():
        settings = [records[path]["settings"] for path in family]
        keys = [key for key in sorted(set().union(*settings)) if len({str(run.get(key)) for run in settings}) > 1]
        # Each run is normally named by the settings in which the runs differ, as in `optimizer.lr=1e-4`. If one of
        # those settings is a hash of the data or of a file, the names would be unreadable, so the runs keep their
        # folder names.
        is_readable = all(
            "." in key and not str(run.get(key)).startswith("content ") for key in keys for run in settings
        )
        if is_readable and 0 < len(keys) <= _MOST_DIFFERENCES:
            for path, run in zip(family, settings, strict=True):
                names[path] = " ".join(f"{key}={run.get(key, 'default')}" for key in keys)
    listed = list(names.values())
    folders = [path.name for path in records]

    def told_apart(path: Path, name: str) -> str:
        folder = path.name if folders.count(path.name) == 1 else str(path)
        return folder if name == path.name else f"{name} ({folder})"

    return {path: name if listed.count(name) == 1 else told_apart(path, name) for path, name in names.items()}
