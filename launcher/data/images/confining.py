"""Limiting the local files that a data set on the Hub may name as its images.

Anyone may write such a data set. Without a limit, its rows could put the user's private pictures into a model.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.recipe.schema import Source
from launcher.utils.places import cache_folder


def check_may_read(path: Path, source: Source) -> None:
    """Raise ValueError if `source` is on the Hub, and `path` is outside both `data.image_dir` and the caches."""
    if source.is_local:
        return
    # A symbolic link inside `data.image_dir` is the user's own, so it may lead anywhere.
    if source.image_dir and path.is_relative_to(source.image_dir) and ".." not in path.parts:
        return
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(os.path.realpath(folder)) for folder in _allowed_folders(source)):
        raise ValueError(
            f"a data set on the Hub may not name the local file {path!s:.500}. To allow the files of a folder, add "
            "data.image_dir=<folder>"
        )


def _allowed_folders(source: Source) -> Iterator[str | Path]:
    if source.image_dir:
        yield source.image_dir
    yield cache_folder()
    from datasets import config
    from huggingface_hub import constants

    yield constants.HF_HUB_CACHE
    yield from (config.HF_DATASETS_CACHE, config.DOWNLOADED_DATASETS_PATH, config.EXTRACTED_DATASETS_PATH)
