"""Reading the user's data as records, each with the file and line that it came from."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from launcher.data.columns import header_score
from launcher.data.images.files import IMAGE_SUFFIXES
from launcher.data.readers.arrow import hub_records, is_saved_data_set, parquet_records, saved_records
from launcher.data.readers.folders import choose_files, rows_of_the_split
from launcher.data.readers.formats import Format, format_of
from launcher.data.readers.json_files import json_records
from launcher.data.readers.listing import files_named_by, glob_matches
from launcher.data.readers.opening import encoding_of, suffix_of
from launcher.data.readers.record import Note, Record, Score
from launcher.data.readers.reshaping import Reshaper
from launcher.data.readers.tables import Row, table_records, table_rows
from launcher.data.readers.text_files import text_records
from launcher.errors import BadInput
from launcher.recipe.objectives import SINGLE, ExampleKind
from launcher.recipe.schema import Recipe, Source
from launcher.utils.units import counted

_ADVICE_BY_SUFFIX = dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "Unpack it.")
_ADVICE_BY_SUFFIX |= {".arrow": "Name the folder that save_to_disk wrote.", ".numbers": "Export it as Excel or CSV."}
_ADVICE_BY_SUFFIX |= dict.fromkeys(IMAGE_SUFFIXES, "Name a data file that lists it in a column named image.")
_FORMATS_READ = "The formats are JSON Lines, JSON, CSV, TSV, Excel, Parquet and plain text."


class Reader:
    """Iterates over the records of several data sources in turn.

    After an iteration, `notes` holds warnings about any files or rows that were skipped.
    """

    def __init__(self, sources: Sequence[Source], limit: int | None = None, kind: ExampleKind = SINGLE) -> None:
        self.sources = sources
        self.limit = limit
        # What each row must hold: a single example, as in SFT, or a preference pair, as in DPO.
        self.kind = kind
        self.name = ", ".join(source.path for source in sources)
        self.notes: list[str] = []
        # The column names read so far, normalised so that "User Name" becomes "user_name". They are recorded only for a
        # source that sets `drop_rows` or `ignore_columns`, or whose `columns` has a template like "{Subject}: {Body}".
        self.columns_seen: set[str] = set()

    def __iter__(self) -> Iterator[tuple[Source, Record]]:
        return ((source, record) for source, record, _ in self.with_saved_fields())

    def with_saved_fields(self) -> Iterator[tuple[Source, Record, dict[str, Any]]]:
        """Also yield each row's fields as they were before `data.ignore_columns` and templates were applied."""
        self.notes = []
        return self._each_source()

    def _each_source(self) -> Iterator[tuple[Source, Record, dict[str, Any]]]:
        left = self.limit
        for source in self.sources:
            limit = min(filter(None, (source.limit, left)), default=None)
            reshaper = Reshaper(source)
            count = 0
            # With `drop_rows`, more than `limit` rows may have to be read to get `limit` examples, so read without a
            # limit.
            records = self._records(source, None if source.drop_rows else limit)
            kept = ((record, saved.saved_fields) for saved in records if (record := reshaper.apply(saved)))
            for record, saved_fields in itertools.islice(kept, limit):
                count += 1
                yield source, record, saved_fields
            reshaper.check_templates()
            self.columns_seen.update(reshaper.columns_seen)
            if reshaper.dropped:
                self.notes.append(f"data.drop_rows left out {counted(reshaper.dropped, 'row')} of {source.path}.")
            if not count:
                raise BadInput(" ".join([f"{source.path} holds no examples.", *self.notes]))
            if left is not None:
                left -= count
                if not left:
                    return

    def _records(self, source: Source, limit: int | None) -> Iterator[Record]:
        path = Path(source.path)
        score = partial(header_score, source)
        note = self.notes.append
        try:
            if not source.is_local:
                yield from hub_records(source, limit)
                return
            if is_saved_data_set(path):
                yield from saved_records(path, str(source.split))
                return
            if path.is_file():
                files = {path: format_of(path, score)}
            else:
                files = choose_files(files_named_by(path), source, score, note)
            for file, detected in files.items():
                records = file_records(file, _as_asked(file, detected, source), str(source.split), score, note)
                yield from rows_of_the_split(records, file, source, note)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename or path}: {error.strerror}.") from None


def readers_of(recipe: Recipe) -> list[Reader]:
    """Return a reader for the training data, followed by a reader for `data.eval_path` if that is set."""
    data = recipe.data
    kind = recipe.objective.needs.examples
    training = Reader(data.sources(data.path), data.limit, kind)
    return [training, Reader(data.sources(data.eval_path), kind=kind)] if data.eval_path else [training]


def _as_asked(file: Path, found: Format, source: Source) -> Format:
    """Decide whether a file that looks like JSON or a table is read as rows or as plain text.

    The user's `data.format` and `data.columns` decide. Raises BadInput if the file is ambiguous and neither is set.
    """
    if source.format == "text" and found.kind in ("json", "table") and (found.is_unclear or suffix_of(file) == ".txt"):
        return found if found.has_known_columns and source.columns else Format("text")
    if found.is_unclear and source.format == "auto" and not source.columns:
        likeness = "JSON" if found.kind == "json" else "a table"
        raise BadInput(
            f"{file} looks like {likeness}, with no columns that are known. If it is plain text, add data.format=text. "
            "To read its rows, name their columns, as in data.columns.prompt=<column> data.columns.completion=<column>."
        )
    return found


def file_records(file: Path, found: Format, split: str, score: Score, note: Note) -> Iterator[Record]:
    """Read one file's records in the format that was detected. `split` chooses a workbook's sheet."""
    if found.kind == "pointer":
        raise BadInput(f"{file} is a Git LFS pointer, and not the data. Clone its repository, and `git lfs pull`.")
    if found.kind == "binary":
        raise BadInput(f"{file} is not text. {_ADVICE_BY_SUFFIX.get(suffix_of(file), _FORMATS_READ)}")
    if found.kind == "parquet":
        return parquet_records(file)
    if found.kind != "workbook":
        encoding = encoding_of(file)
        if not encoding.startswith("utf"):
            note(f"{file} is not Unicode, and is read in Windows' code page {encoding.removeprefix('cp')}.")
    if found.kind in ("table", "workbook"):
        return table_records(file, rows_of(file, found, split, score, note), note, has_lines=found.kind == "table")
    return json_records(file, score) if found.kind == "json" else text_records(file)


def rows_of(file: Path, found: Format, split: str, score: Score, note: Note) -> Iterable[Row]:
    """Return the rows of a CSV, TSV or spreadsheet file, starting with the header row."""
    if found.kind == "table":
        return table_rows(file, score, note)
    from launcher.data.readers.workbooks import sheet_rows

    return sheet_rows(file, split, score, note)


def is_at_hand(sources: Sequence[Source]) -> bool:
    """Return whether every source is local and exists, so that reading them needs no download."""
    return bool(sources) and all(
        source.is_local and (Path(source.path).exists() or glob_matches(Path(source.path))) for source in sources
    )
