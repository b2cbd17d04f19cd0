"""Examples that a Python caller passes in memory. They are written to the cache, where ranks can read them."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher.data.data_frames import frame_rows, is_pandas, series_values
from launcher.data.images.values import BrokenImage
from launcher.data.messages import as_json_value, without_nulls
from launcher.data.readers.image_features import undecoded_rows
from launcher.errors import BadInput
from launcher.utils.disk import drafted_file
from launcher.utils.places import cache_folder


def stored_examples(examples: Any, argument: str) -> Path:
    """Write a `datasets.Dataset`, a DataFrame, or a list of dicts or strings, to a JSON file in the cache.

    Return the file's path. The file's name includes a hash of the examples.
    """
    folder = cache_folder() / "examples"
    digest = hashlib.sha256()
    rows = _rows(examples, argument)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Write the rows to a temporary file first. The final file's name includes a hash of all the rows, so it is not
        # known yet.
        with tempfile.TemporaryFile(dir=folder) as spool:
            # Write a JSON array and not JSON Lines. With only one row, a JSON Lines file would be a single object,
            # which the reader might mistake for a whole table in the form {column: [values]}.
            spool.write(b"[")
            for number, row in enumerate(rows):
                line = _line(row, f"{argument}[{number}]")
                spool.write(b",\n" + line if number else line)
                digest.update(line)
            spool.write(b"]\n")
            spool.seek(0)
            path = folder / f"{argument}-{digest.hexdigest()[:16]}.json"
            with drafted_file(path) as draft, draft.open("wb") as file:
                shutil.copyfileobj(spool, file)
        return path
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}. Set SHARDFIT_CACHE to another folder.") from None


def _rows(examples: Any, argument: str) -> Iterable[Any]:
    if isinstance(examples, list | tuple):
        return examples
    if is_pandas(examples, "DataFrame"):
        return frame_rows(examples, argument)
    if is_pandas(examples, "Series"):
        return series_values(examples)
    import datasets

    if isinstance(examples, datasets.Dataset):
        return map(without_nulls, undecoded_rows(examples.with_format(None)))
    advice = {
        "DatasetDict": 'Choose a split, as in data["train"].',
        "DataFrame": "Give data.to_pandas().",
        "IterableDataset": "Give list(data.take(N)).",
    }.get(type(examples).__name__, "For files, use the override data.path=.")
    kind = f"{type(examples).__module__.partition('.')[0]}.{type(examples).__name__}".removeprefix("builtins.")
    raise BadInput(f"{argument} should be a list, a datasets.Dataset or a pandas.DataFrame, not a {kind}. {advice}")


def _line(row: Any, place: str) -> bytes:
    if not isinstance(row, str | Mapping):
        raise BadInput(f'{place} should be a text or a dict such as {{"messages": [...]}}, not {row!r:.40}.')
    try:
        return json.dumps({"text": row} if isinstance(row, str) else dict(row), default=as_json_value).encode()
    except BrokenImage as error:
        raise BadInput(f"{place}: {error}.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{place} cannot be written as JSON: {error}.") from None
