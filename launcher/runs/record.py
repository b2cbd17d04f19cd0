"""Reading run.json, and the names of the files in a run folder.

This module does not import torch, so that `shardfit runs` starts quickly.
"""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.scoring import Scoring
from launcher.runs.upgrade import upgraded_run, with_added_keys

FORMAT_VERSION = 2
# The files and folders that a run overwrites or deletes while it trains.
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


def runs_under(folder: Path) -> set[Path]:
    """Return the run folders at or under `folder`."""
    # Search two levels deep, because the runs of a sweep may be subfolders of one output.dir.
    patterns = ("run.json", "*/run.json", "*/*/run.json")
    return {file.resolve().parent for pattern in patterns for file in folder.glob(pattern)}


def earlier_results(run: Path) -> list[Path]:
    """List the folders, such as model-step-100/, that hold earlier versions of a run's model/ folder."""
    return sorted(
        folder for folder in run.glob("model-*") if _EARLIER_RESULT.fullmatch(folder.name) and folder.is_dir()
    )


def place_for_result(run: Path, step: int | None) -> Path:
    """Return an unused path in the run folder, such as model-step-100/, for keeping the model written at `step`."""
    name = f"model-step-{step}" if step else "model-earlier"
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(run / name for name in names if not os.path.lexists(run / name))


def read_record(run: Path) -> dict[str, Any] | None:
    """Read run.json, upgrading an older format, or return None if no run has begun in this folder.

    Raises `BadInput` if the file is damaged, or if it is missing and the folder has files that a run would overwrite.
    """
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
        version = record["version"]
        if version > FORMAT_VERSION:
            raise BadInput(f"{file} has version {version}; this shardfit reads up to {FORMAT_VERSION}. Upgrade it.")
        record = upgraded_run(record) if version == 1 else with_added_keys(record)
        # Reading the required fields here makes a malformed file fail now, with the message below.
        checked = {"settings": dict(record["settings"]), "defaulted": dict(record["defaulted"])}
        checked |= {"held_out": dict(record["held_out"])} if "held_out" in record else {}
        scoring_of(record)
        return record | checked | {"steps": record["steps"], "finished": record["finished"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{file} is damaged, or is not shardfit's. Choose another output.dir.") from None


def scoring_of(record: dict[str, Any]) -> Scoring:
    """Return how a run scores its steps. `record` is the content of its run.json."""
    return Scoring.model_validate(record.get("scoring", {}))
