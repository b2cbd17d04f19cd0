"""Where shardfit keeps its cache, its runs and its bundled recipes, and how to recognise files that it wrote."""

import os
import re
from pathlib import Path

# A moved input is looked for under this many of a result's parent folders, by this many trailing parts of its path.
_LEVELS_UP = 5
_LEVELS_DOWN = 3
RESULT_RECORD = "shardfit.json"
# Matches the name of anything that shardfit, a tracker or SLURM writes into a run folder.
RUN_FILES = re.compile(
    r"(run|plan|audit|samples)\.json|metrics\.jsonl|recipe\.yaml|job\.sbatch|report\.html"
    r"|model(-step-[\d.]+|-earlier[\d.]*)?|checkpoints|reference|profile|start|damaged|submitted|tensorboard|wandb"
)


def bundled_folder() -> Path:
    """Return the folder of bundled recipes: inside the package when installed, or beside it in a checkout."""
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
    """List where an input that was at `path` might be now, if it was moved in the same project folder as `result`."""
    endings = [path.parts[-count:] for count in range(1, min(len(path.parts), _LEVELS_DOWN + 1))]
    return [folder.joinpath(*ending) for folder in result.parents[:_LEVELS_UP] for ending in endings]
