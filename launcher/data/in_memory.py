"""Examples that a Python caller holds, written into the cache, from where ranks and later jobs read them."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher.data.messages import as_json_value, without_nulls
from launcher.errors import BadInput
from launcher.utils.places import cache_folder


def stored_examples(examples: Any, argument: str) -> Path:
    """Write a `datasets.Dataset`, or a list of dicts or texts, to a file that is named after its content."""
    folder, digest = cache_folder() / "examples", hashlib.sha256()
    rows = _rows(examples, argument)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            with (draft := Path(scratch) / "rows").open("wb") as file:
                file.write(b"[")  # An array, since one object alone might be read as a whole table.
                for number, row in enumerate(rows):
                    line = _line(row, f"{argument}[{number}]")
                    file.write(b",\n" + line if number else line)
                    digest.update(line)
                file.write(b"]\n")
            return draft.replace(folder / f"{argument}-{digest.hexdigest()[:16]}.json")
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}. Set SHARDFIT_CACHE to another folder.") from None


def _rows(examples: Any, argument: str) -> Iterable[Any]:
    if isinstance(examples, list | tuple):
        return examples
    import datasets

    if isinstance(examples, datasets.Dataset):
        return map(without_nulls, examples.with_format(None))
    advice = {
        "DatasetDict": 'Choose a split, as in data["train"].',
        "DataFrame": 'Give data.to_dict("records").',
        "IterableDataset": "Give list(data.take(N)).",
    }.get(type(examples).__name__, "For files, use the override data.path=.")
    raise BadInput(f"{argument} should be a list or a datasets.Dataset, not a {type(examples).__name__}. {advice}")


def _line(row: Any, place: str) -> bytes:
    if not isinstance(row, str | Mapping):
        raise BadInput(f'{place} should be a text or a dict such as {{"messages": [...]}}, not {row!r:.40}.')
    try:
        return json.dumps({"text": row} if isinstance(row, str) else dict(row), default=as_json_value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{place} cannot be written as JSON: {error}.") from None
