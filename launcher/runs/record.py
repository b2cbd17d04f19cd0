"""Reading run.json, and the names that a run takes in its folder. This needs no torch, so that listing is quick."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.runs.upgrade import upgraded_run, with_added_keys

FORMAT_VERSION = 2
# A run replaces or deletes these as it goes.
REPLACED = (
    "model",
    "checkpoints",
    "run.json",
    "plan.json",
    "metrics.jsonl",
    "audit.json",
    "samples.json",
    "reference",
    "profile",
)
_ALL_NAMES = (*REPLACED, "recipe.yaml", "start", "damaged", "submitted", "job.sbatch")
_EARLIER_RESULT = re.compile(r"model-(step-\d+|earlier)(\.\d+)?")


def earlier_results(run: Path) -> list[Path]:
    return sorted(
        folder for folder in run.glob("model-*") if _EARLIER_RESULT.fullmatch(folder.name) and folder.is_dir()
    )


def place_for_result(run: Path, step: int | None) -> Path:
    """Name a new folder, beside model/, for the result of a step."""
    name = f"model-step-{step}" if step else "model-earlier"
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(run / name for name in names if not os.path.lexists(run / name))


def read_record(run: Path) -> dict[str, Any] | None:
    """Read run.json, or return None if no run has begun here."""
    file = run / "run.json"
    if not file.exists():
        taken = [name for name in _ALL_NAMES if (run / name).is_symlink() or (run / name).exists()]
        taken += [folder.name for folder in earlier_results(run)]
        if run.is_file() or taken:
            listed = f": {', '.join(taken)}" if taken else ""
            raise BadInput(f"{run} holds files that a run would overwrite{listed}. Choose another output.dir.")
        return None
    try:
        record = json.loads(file.read_bytes())
        if (version := record["version"]) > FORMAT_VERSION:
            raise BadInput(f"{file} has version {version}; this shardfit reads up to {FORMAT_VERSION}. Upgrade it.")
        record = upgraded_run(record) if version == 1 else with_added_keys(record)
        checked = {"settings": dict(record["settings"]), "defaulted": dict(record["defaulted"])}
        return record | checked | {"steps": record["steps"], "finished": record["finished"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{file} is damaged, or is not shardfit's. Choose another output.dir.") from None
