"""Finding the columns of a row that hold its images, and reading those images."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.data.columns import FILE_NAME_COLUMN, IMAGE_COLUMNS, plain_name
from launcher.data.images.confining import check_may_read
from launcher.data.images.files import IMAGE_SUFFIXES, ImageFile
from launcher.data.images.values import MissingImage, content_of, image_file, is_surely_an_image, listed_images
from launcher.recipe.schema import Source
from launcher.utils.places import cache_folder

if TYPE_CHECKING:  # The readers import this module.
    from launcher.data.readers.record import Record

# Matches the name of the file that describes the images in a folder with the layout of Hugging Face's `imagefolder`.
METADATA_FILE = re.compile(r"(.*/)?metadata\.[^/]+", re.IGNORECASE)


def image_columns(record: Record, source: Source) -> list[str]:
    """List the columns that hold a row's images. A column counts even if it is empty in this row.

    A column that `data.columns.images` names is always used. Otherwise a column needs both a usual name and a value
    that could be an image. For example, `"image": "ubuntu:22.04"` is no image.
    """
    named, file_names = _candidates(tuple(record.fields), tuple(source.columns.items()))
    if "images" in source.columns:
        return named[:1]
    if file_names and METADATA_FILE.fullmatch(record.file):
        found = [name for name in file_names if all(map(is_surely_an_image, listed_images(record.fields[name])))]
        if found:
            return found
    if not named:
        return []
    cells = {name: listed_images(record.fields[name]) for name in named}
    filled = [name for name, values in cells.items() if any(_may_be_an_image(one, record, source) for one in values)]
    return filled[:1] or [name for name, values in cells.items() if not values][:1]


@lru_cache(maxsize=256)
def _candidates(present: tuple[str, ...], mapped: tuple[tuple[str, str], ...]) -> tuple[list[str], list[str]]:
    """Return two lists of columns: those with a name like `image`, best first, and those with one like `file_name`."""
    user_columns = dict(mapped)
    if "images" in user_columns:
        return [name for name in present if plain_name(name) == plain_name(user_columns["images"])], []
    taken = set(map(plain_name, user_columns.values()))
    free = [name for name in present if plain_name(name) not in taken]
    named = [name for usual in IMAGE_COLUMNS for name in free if plain_name(name) == usual]
    return named, [name for name in free if FILE_NAME_COLUMN.fullmatch(plain_name(name))]


def _may_be_an_image(value: Any, record: Record, source: Source) -> bool:
    """Return whether a value in a column with a name like `image` should be read as an image."""
    if is_surely_an_image(value) or isinstance(value, bytes | bytearray):
        return True
    if isinstance(value, dict):
        content = content_of(value)
        if content is None or isinstance(content, list):
            return any(map(is_surely_an_image, value.values()))
        return _may_be_an_image(content, record, source)
    # With `data.format` and no setting for images, the data may be text whose `image` is, say, a container's name.
    needs_proof = source.format != "auto" and not (source.image_dir or source.fetch_images)
    if not isinstance(value, str):
        return not needs_proof and not isinstance(value, int | float)
    text = value[:1000].strip().lower()
    if re.fullmatch(r"\[.*\]", text):  # A list that `listed_images` could not parse, such as [a.png, b.png].
        return not needs_proof or any(suffix in text for suffix in IMAGE_SUFFIXES)
    if text.startswith("file://") or (not needs_proof and re.fullmatch(r"\S*[/\\]\S*", text)):
        return True
    folder = image_folder(record, source)
    # Unlike `Path`, `os.path` does not raise for an unknown user or for a name that is too long.
    path = (folder or Path()) / os.path.expanduser(value)  # noqa: PTH111
    return (folder is not None or path.is_absolute()) and os.path.isfile(path)  # noqa: PTH113


def image_folder(record: Record, source: Source) -> Path | None:
    """Return the folder from which a row's relative image paths start, or None for a data set on the Hub."""
    if source.image_dir:
        return Path(source.image_dir)
    return _folder_of(record.file) if source.is_local else None


@lru_cache(maxsize=16)
def _folder_of(file: str) -> Path:
    path = Path(file)
    # Examples that a Python caller passes in memory are written to the cache, but their paths start from the caller's
    # working directory.
    if path.parent == cache_folder() / "examples":
        return Path()
    return path if path.is_dir() else path.parent


def read_images(values: Iterable[Any], record: Record, source: Source, column: str | None) -> list[ImageFile]:
    """Return the image for each of `values`, which come from a row's `column`, or from its turns if that is None."""
    folder = image_folder(record, source)
    check = partial(check_may_read, source=source)
    try:
        return [image_file(value, folder, source.fetch_images, check) for value in values]
    except MissingImage as error:
        advice = "If the paths start from another folder, add data.image_dir=<folder>"
        if column:
            advice += f". To train without that column, add {shlex.quote(f'data.ignore_columns={column}')}"
        raise ValueError(f"{error}. {advice}") from None
