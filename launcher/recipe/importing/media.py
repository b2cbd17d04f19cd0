"""Finding out whether an imported job's data holds images, video or audio. Nothing is downloaded."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from launcher.recipe.importing import jobs
from launcher.recipe.importing.conversion import Conversion

_IMAGE_DATA_WORDS = "multimodal|mllm|llava instruct|vqa"
_CHARACTERS_READ = 1_000_000
# Matches the name of a column, such as `images`, or the type of a part of a turn, such as `image_url`.
_MEDIA_NAME = re.compile(r"(image|video|audio)(s|_url)?")
_BETWEEN_ROWS = re.compile(r"[\s,\[]*")


def data_sources(made: Conversion, key: str = "data.path") -> list[dict[str, Any]]:
    """Return the sources in the recipe's `key`, each as a dict that has a `path`."""
    sources = made.get(key, [])
    listed = sources if isinstance(sources, list) else [sources]
    return [source if isinstance(source, dict) else {"path": source} for source in listed]


def data_paths(made: Conversion, key: str = "data.path") -> list[str]:
    return [str(source.get("path")) for source in data_sources(made, key)]


def kinds_in(path: str) -> set[str] | None:
    """Return which of `image`, `video` and `audio` a data set holds, or None if that cannot be told.

    A local JSON or JSON Lines file is judged by its first rows. Any other data set is judged by its name, which can
    suggest images but cannot rule them out.
    """
    if rows := list(_first_rows(path)):
        return {kind for row in rows for kind in _kinds_in_row(row)}
    return {"image"} if is_named_for_images(path) else None


def is_named_for_images(path: str) -> bool:
    return jobs.has_word(PurePath(path).name, _IMAGE_DATA_WORDS)


def refuse_image_data(paths: Iterable[Any]) -> None:
    """Raise BadInput if a data set's name suggests images. This is for tools whose image settings are not imported."""
    for path in map(str, paths):
        if is_named_for_images(path):
            otherwise = "If it holds only text, import the settings without it, and then set data.path."
            raise jobs.refusal(jobs.OTHER_IMAGE_TRAINING, f"the data is {path}", otherwise)


def refuse_video_and_audio(paths: Iterable[str]) -> None:
    """Raise BadInput if a data set has video or audio in its first rows or, if they cannot be read, in its name.

    Call this only for a job that is known to read media. A text data set may well be named `video-game-reviews`.
    """
    for path in paths:
        rows = list(_first_rows(path))
        if kinds := {kind for row in rows for kind in _kinds_in_row(row)} - {"image"}:
            raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"{path} has {min(kinds)}")
        if not rows and jobs.has_word(PurePath(path).name, jobs.VIDEO_OR_AUDIO.words):
            otherwise = "If it has neither, import the settings with another name for it, and then set data.path."
            raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"the data is {path}", otherwise)


def _first_rows(path: str) -> Iterator[dict[str, Any]]:
    """Yield the rows at the start of a local JSON or JSON Lines file. Yield nothing for any other path."""
    file = os.path.expanduser(path)  # noqa: PTH111 (Path raises for an unknown user)
    if not file.endswith((".json", ".jsonl", ".ndjson")) or not os.path.isfile(file):  # noqa: PTH113
        return
    # Parsing ends with a ValueError at the end of the text that was read. Faults in the data are reported by
    # `shardfit data`, and not by the import.
    with suppress(OSError, ValueError, RecursionError), open(file, encoding="utf-8-sig") as stream:  # noqa: PTH123
        text = stream.read(_CHARACTERS_READ)
        position = 0
        while gap := _BETWEEN_ROWS.match(text, position):
            row, position = json.JSONDecoder().raw_decode(text, gap.end())
            if isinstance(row, dict):
                yield row


def _kinds_in_row(row: dict[str, Any]) -> set[str]:
    # An empty column of images counts, because later rows may fill it.
    names = [column for column, value in row.items() if value or column in ("image", "images")]
    turns = [turn for value in row.values() for turn in _dicts_in(value)]
    names += [str(part.get("type")) for turn in turns for part in _dicts_in(turn.get("content"))]
    return {match[1] for name in names if (match := _MEDIA_NAME.fullmatch(name))}


def _dicts_in(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
