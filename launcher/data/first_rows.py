"""A look at the first rows of each local source, so that a wrong column is reported before any library is imported."""

import itertools
import time
from pathlib import Path

from launcher.data.examples import shape_of
from launcher.data.readers import Reader, is_at_hand
from launcher.data.readers.record import Record
from launcher.data.survey import check_columns_used
from launcher.recipe.schema import Recipe, Source

_ROWS = 100
_SECONDS = 0.2


def check_first_rows(recipe: Recipe, must_exist: bool) -> None:
    """Raise what the whole survey would of these rows' columns. Without `must_exist`, absent files are passed over."""
    data, parts, saw_every_shape = recipe.data, set[str](), True
    # Past data.limit, a later source may never be read.
    sources = [*data.sources(data.path)[: 1 if data.limit else None], *data.sources(data.eval_path)]
    for source in sources:
        if not source.is_local or not (must_exist or is_at_hand([source])):
            saw_every_shape = False
            continue
        records, is_whole = _first_records(source, min(_ROWS, data.limit or _ROWS))
        rows = [record.fields for record in records]
        for record in records:
            parts.update(shape_of(record, source, recipe.objective.needs.examples, rows)[1])
        saw_every_shape &= is_whole or (source.path.lower().endswith((".csv", ".tsv")) and Path(source.path).is_file())
    if saw_every_shape and not data.limit:
        check_columns_used(sources, parts)


def _first_records(source: Source, count: int) -> tuple[list[Record], bool]:
    """Read a source's first records, and say whether that is all of them."""
    records, deadline = [], time.monotonic() + _SECONDS
    for _, record in itertools.islice(Reader([source]), count):
        records.append(record)
        if time.monotonic() > deadline:
            return records, False
    return records, len(records) < count
