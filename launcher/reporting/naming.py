"""Naming runs by the values that set them apart, where their folders' names are hashes."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

_MOST_DIFFERENCES = 3
_OF_A_FAMILY = re.compile(r"(.*?)(-\d+)?-[0-9a-f]{8}(-\d+)?|\d+")


def run_names(records: dict[Path, dict[str, Any]]) -> dict[Path, str]:
    """Name runs from their run.json: by a sweep's own values, by the few settings that differ, or by their folders."""
    names, families = {path: path.name for path in records}, defaultdict(list)
    for path, record in records.items():
        if isinstance(variant := record.get("variant"), list) and variant:
            names[path] = " ".join(map(str, variant))
        elif (match := _OF_A_FAMILY.fullmatch(path.name)) and isinstance(record.get("settings"), dict):
            families[path.parent, match[1]].append(path)
    for family in families.values():
        settings = [records[path]["settings"] for path in family]
        keys = [key for key in sorted(set().union(*settings)) if len({str(one.get(key)) for one in settings}) > 1]
        is_readable = all(
            "." in key and not str(one.get(key)).startswith("content ") for key in keys for one in settings
        )
        if is_readable and 0 < len(keys) <= _MOST_DIFFERENCES:
            for path, own in zip(family, settings, strict=True):
                names[path] = " ".join(f"{key}={own.get(key, 'default')}" for key in keys)
    listed, folders = list(names.values()), [path.name for path in records]

    def told_apart(path: Path, name: str) -> str:
        folder = path.name if folders.count(path.name) == 1 else str(path)
        return folder if name == path.name else f"{name} ({folder})"

    return {path: name if listed.count(name) == 1 else told_apart(path, name) for path, name in names.items()}
