"""Where files are kept."""

import os
from pathlib import Path


def bundled_folder() -> Path:
    package = Path(__file__).resolve().parent
    return package / "bundled" if (package / "bundled").is_dir() else package.parent / "recipes"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardfit"
    return Path(os.environ.get("SHARDFIT_CACHE") or default).expanduser().absolute()


def runs_folder() -> Path:
    return Path(os.environ.get("SHARDFIT_RUNS") or "runs").expanduser().absolute()


def named_templates() -> dict[str, Path]:
    return {file.stem: file for file in sorted((bundled_folder() / "templates").glob("*.jinja"))}
