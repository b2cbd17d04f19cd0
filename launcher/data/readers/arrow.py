"""Reading Parquet files, `save_to_disk` folders and Hub data sets.

pyarrow and datasets are slow to import, so they are imported inside the functions that need them.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.data.messages import as_json_value, without_nulls
from launcher.data.readers.image_features import undecoded_rows
from launcher.data.readers.record import Record
from launcher.errors import BadInput, ShardfitError, did_you_mean, first_line
from launcher.recipe.schema import Source
from launcher.utils.disk import drafted_file
from launcher.utils.places import cache_folder

_BATCH_ROWS = 256
# The number of rows that are read at once if a column holds bytes, which may be images of several megabytes each.
_BATCH_ROWS_WITH_BYTES = 8
# Matches an image in the JSON of a cached row. It is either {"path": ...}, which names a file in the image cache, or a
# stub such as {"python": "PngImageFile"}, which has only the image's Python class and no pixels.
_CACHED_IMAGE = re.compile(r"""\{"python": "\w*Image\w*"\}|\{"path": (?P<path>"[^"]*/images/\w\w/[0-9a-f]{64}")\}""")


def is_saved_data_set(folder: Path) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all((folder / name).is_file() for name in names) for names in marks)


def parquet_records(file: Path) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with _reading(str(file)), ParquetFile(file, buffer_size=2**20, pre_buffer=False) as opened:
        has_bytes = any("binary" in str(column) for column in opened.schema_arrow.types)
        batches = opened.iter_batches(_BATCH_ROWS_WITH_BYTES if has_bytes else _BATCH_ROWS)
        yield from _numbered((row for batch in batches for row in batch.to_pylist()), str(file))


def saved_records(folder: Path, split: str) -> Iterator[Record]:
    import datasets

    with _reading(str(folder)):
        loaded = datasets.load_from_disk(str(folder))
        if isinstance(loaded, dict):
            if split not in loaded:
                raise BadInput(f"{folder} has no split {split!r}. Set data.split. {did_you_mean(split, loaded)}")
            loaded = loaded[split]
        yield from _numbered(undecoded_rows(loaded.with_format(None)), str(folder))


def hub_records(source: Source, limit: int | None) -> Iterator[Record]:
    name, _, revision = source.path.partition("@")
    options: dict[str, Any] = {"name": source.subset, "split": source.split, "revision": revision or None}
    with _reading(name, "It is no file or folder here, so it was taken for a data set on the hub. "):
        # Download the whole split if there is no row limit, or if the split is a slice such as `train[:10%]`, which
        # cannot be streamed.
        if limit is None or not str(source.split).isidentifier():
            import datasets

            yield from _numbered(undecoded_rows(datasets.load_dataset(name, **options), source), name)
        else:
            with _first_rows(source, name, options, limit).open(encoding="utf-8") as lines:
                yield from _numbered(map(json.loads, lines), name)


def _first_rows(source: Source, name: str, options: dict[str, Any], limit: int) -> Path:
    """Return the path of a cached file with the first `limit` rows of a Hub data set, downloading them if needed.

    The cache has one such file per commit of the data set, and the current commit's file is returned. If the Hub is
    unreachable, the current commit is unknown, so the file that was used most recently is returned.
    """
    key = hashlib.sha256(repr((name, options, limit)).encode()).hexdigest()[:32]
    folder = cache_folder() / "rows" / key
    commit = _commit_of(name, options["revision"])
    if commit is None:
        earlier = sorted(folder.glob("*.jsonl"), key=lambda file: file.stat().st_mtime_ns)
        if not earlier:
            raise BadInput(f"the Hub cannot be reached, and the cache has no rows of {name}. Run `shardfit prepare`.")
        return earlier[-1]
    file = folder / f"{commit}.jsonl"
    if not file.exists() or _has_lost_images(file):
        import datasets

        rows = datasets.load_dataset(name, **options | {"revision": commit}, streaming=True)
        folder.mkdir(parents=True, exist_ok=True)
        with drafted_file(file) as draft, draft.open("w", encoding="utf-8") as lines:
            for row in itertools.islice(undecoded_rows(rows, source), limit):
                lines.write(json.dumps(row, default=as_json_value) + "\n")
    # Mark the file as the most recently used. This may fail if the cache belongs to another user.
    with suppress(OSError):
        file.touch()
    return file


def _has_lost_images(file: Path) -> bool:
    """Return whether a file of cached rows refers to an image that the cache does not hold."""
    with file.open(encoding="utf-8") as lines:
        images = (image for line in lines for image in _CACHED_IMAGE.finditer(line))
        return any(not image["path"] or not Path(json.loads(image["path"])).is_file() for image in images)


def _commit_of(name: str, revision: str | None) -> str | None:
    """Return the commit that a revision points to, or None if the Hub cannot be reached."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        return str(HfApi().dataset_info(name, revision=revision, timeout=10, expand=["sha"]).sha)
    except (HfHubHTTPError, HFValidationError):
        raise
    except Exception:
        # The Hub did not answer. The exception's class depends on the HTTP client that huggingface_hub uses.
        return None


def _numbered(rows: Iterable[dict[str, Any]], name: str) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        fields = without_nulls(row)
        empty_columns = tuple(column for column in row if column not in fields)
        yield Record(fields, name, number, has_lines=False, empty_columns=empty_columns)


@contextmanager
def _reading(name: str, context: str = "") -> Iterator[None]:
    try:
        yield
    except ShardfitError:
        raise
    except Exception as error:  # pyarrow and datasets raise many classes of error for bad input.
        reason = " ".join(str(error).split())[:400] or first_line(error)
        hint = " Set data.subset." if "Config name" in reason else ""
        hint += " Set data.split." if "split" in reason.lower() else ""
        raise BadInput(f"cannot read {name}. {context}{reason}{hint}") from None
