"""Where shardfit keeps its cache, its runs and its bundled recipes, and how to recognise files that it wrote."""

import os
import re
from pathlib import Path

# Limits on how far `moved_along` searches for a run's input, such as a base model, that is no longer at its old path.
# The search tries up to `_LEVELS_UP` ancestor folders of the trained model. To each, it appends up to `_LEVELS_DOWN`
# trailing components of the old path.
_LEVELS_UP = 5
_LEVELS_DOWN = 3
RESULT_RECORD = "shardfit.json"
# The name of the default folder for a teacher's stored hidden states.
TEACHER_STATES = "teacher-states"
# Matches the name of anything that shardfit, an experiment tracker or SLURM writes into a run folder.
RUN_FILES = re.compile(
    r"(run|plan|audit|samples)\.json|metrics\.jsonl|recipe\.yaml|job\.sbatch|report\.html"
    r"|model(-step-[\d.]+|-earlier[\d.]*)?|checkpoints|reference|profile|start|damaged|submitted|tensorboard|wandb"
    rf"|replies|rollouts(-earlier[\d.]*)?|{TEACHER_STATES}"
)


def bundled_folder() -> Path:
    """Return the folder of the recipes that ship with shardfit.

    The folder is inside the package in an installed copy, and beside the package in a git checkout.
    """
    package = Path(__file__).resolve().parent.parent
    return package / "bundled" if (package / "bundled").is_dir() else package.parent / "recipes"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardfit"
    return Path(os.environ.get("SHARDFIT_CACHE") or default).expanduser().absolute()


def runs_folder() -> Path:
    return Path(os.environ.get("SHARDFIT_RUNS") or "runs").expanduser().absolute()


def named_templates() -> dict[str, Path]:
    """Map the name of each bundled chat template to its file."""
    return {file.stem: file for file in sorted((bundled_folder() / "templates").glob("*.jinja"))}


def is_report(file: Path) -> bool:
    """Return whether `shardfit report` wrote this HTML file."""
    with file.open("rb") as stream:
        return " · shardfit</title>".encode() in stream.read(2**20)


def moved_along(path: Path, result: Path) -> list[Path]:
    """List the paths where a run's input, such as its base model, might be if the whole project folder was moved.

    `path` is the input's old path, and `result` is the current path of the trained model. Each candidate is an ancestor
    folder of `result`, followed by the last few components of `path`. For example, if `path` is /old/models/base and
    `result` is /new/runs/a, one candidate is /new/models/base.
    """
    endings = [path.parts[-count:] for count in range(1, min(len(path.parts), _LEVELS_DOWN + 1))]
    return [folder.joinpath(*ending) for folder in result.parents[:_LEVELS_UP] for ending in endings]
