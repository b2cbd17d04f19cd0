"""Where files are kept."""

import os
import re
from pathlib import Path

_LEVELS_UP, _LEVELS_DOWN = 5, 3
RESULT_RECORD = "shardfit.json"
# Matches the name of anything that shardfit, a tracker or SLURM writes into a run folder.
RUN_FILES = re.compile(
    r"(run|plan|audit|samples)\.json|metrics\.jsonl|recipe\.yaml|job\.sbatch|report\.html"
    r"|model(-step-[\d.]+|-earlier[\d.]*)?|checkpoints|reference|profile|start|damaged|submitted|tensorboard|wandb"
)


def bundled_folder() -> Path:
    package = Path(__file__).resolve().parent.parent
    return package / "bundled" if (package / "bundled").is_dir() else package.parent / "recipes"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardfit"
    return Path(os.environ.get("SHARDFIT_CACHE") or default).expanduser().absolute()


def runs_folder() -> Path:
    return Path(os.environ.get("SHARDFIT_RUNS") or "runs").expanduser().absolute()


def named_templates() -> dict[str, Path]:
    return {file.stem: file for file in sorted((bundled_folder() / "templates").glob("*.jinja"))}


def is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        return " · shardfit</title>".encode() in stream.read(2**20)


def moved_along(path: Path, result: Path) -> list[Path]:
    """List where an input at `path` would be if it was moved together with a result, as in a project's folder."""
    endings = [path.parts[-count:] for count in range(1, min(len(path.parts), _LEVELS_DOWN + 1))]
    return [folder.joinpath(*ending) for folder in result.parents[:_LEVELS_UP] for ending in endings]
