"""A quick check of the first rows of each local data set.

The check reports a missing or misnamed column early, before any slow imports.
"""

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


def check_first_rows(recipe: Recipe, must_exist: bool, downloads: bool = False) -> None:
    """Raise BadInput if the first rows of any of the recipe's local data sets have the wrong columns.

    Missing files are skipped unless `must_exist` is true. Data on the Hub is skipped unless `downloads` is.
    """
    if recipe.objective.needs.samples_replies:
        return  # Such rows need no reply, and `preparation/prompts.py` checks them.
    data = recipe.data
    parts: set[str] = set()
    saw_every_shape = True
    # `data.limit` caps the number of training examples. If the first training data set has that many, the later ones
    # are never read. So when a limit is set, do not check the later ones.
    sources = [*data.sources(data.path)[: 1 if data.limit else None], *data.sources(data.eval_path)]
    for source in sources:
        is_checked = (must_exist or is_at_hand([source])) if source.is_local else downloads
        if not is_checked:
            saw_every_shape = False
            continue
        records, is_whole = _first_records(source, min(_ROWS, data.limit or _ROWS))
        rows = [record.fields for record in records]
        for record in records:
            parts.update(shape_of(record, source, recipe.objective.needs.examples, rows)[1])
        # Every row of a CSV or TSV file has the same columns, so the first rows show all the columns that the file has.
        is_table = source.path.lower().endswith((".csv", ".tsv")) and Path(source.path).is_file()
        saw_every_shape &= is_whole or is_table
    if saw_every_shape and not data.limit:
        check_columns_used(sources, parts)


def _first_records(source: Source, count: int) -> tuple[list[Record], bool]:
    """Return up to `count` records from the start of a source, and whether those are all of the source's records."""
    records = []
    deadline = time.monotonic() + _SECONDS
    for _, record in itertools.islice(Reader([source]), count):
        records.append(record)
        if time.monotonic() > deadline:
            return records, False
    return records, len(records) < count
