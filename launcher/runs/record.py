"""Reading run.json. This needs no torch, so that listing runs is quick."""

import json
from pathlib import Path
from typing import Any

from launcher.errors import BadInput

FORMAT_VERSION = 1
_OURS = ("model", "checkpoints", "recipe.yaml", "metrics.jsonl", "audit.json")


def read_record(run: Path) -> dict[str, Any] | None:
    """Read run.json, or return None if no run has begun here."""
    file = run / "run.json"
    if not file.exists():
        if run.is_file() or any((run / name).exists() for name in _OURS):
            raise BadInput(f"{run} holds files that a run would overwrite. Choose another output.dir.")
        return None
    try:
        record = json.loads(file.read_bytes())
        if (version := record["version"]) != FORMAT_VERSION:
            raise BadInput(f"{file} has version {version}; this shardfit reads version {FORMAT_VERSION}. Upgrade it.")
        steps, is_finished = record["steps"], record["finished"]
        record["defaults"] = int(record.get("defaults", 1))
        return record | {"settings": dict(record["settings"]), "steps": steps, "finished": is_finished}
    except (OSError, ValueError, KeyError, TypeError):
        raise BadInput(f"{file} is damaged. Choose another output.dir, or delete that folder.") from None
