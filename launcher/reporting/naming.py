"""Readable names for runs whose folders are named by a hash, made from the settings in which the runs differ."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

_MOST_DIFFERENCES = 3
# An automatic folder name, whose first group is the recipe's name; or a plain number.
_AUTOMATIC_NAME = re.compile(r"(.*?)(-\d+)?-[0-9a-f]{8}(-\d+)?|\d+")


def run_names(records: dict[Path, dict[str, Any]]) -> dict[Path, str]:
    """Name each run, given its run.json: by its sweep values, else by a few differing settings, else by its folder."""
    names = {path: path.name for path in records}
    families = defaultdict(list)  # The runs of one recipe in one parent folder.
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
        # The fingerprint of the data and the hashes of files would make poor names.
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
