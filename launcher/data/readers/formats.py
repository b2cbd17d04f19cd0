"""Detecting a file's format from its content. The file's suffix is used only when the content is ambiguous."""

import csv
import itertools
import json
import math
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.data.readers.json_files import json_records
from launcher.data.readers.opening import first_bytes, open_text, suffix_of
from launcher.data.readers.record import Score
from launcher.errors import BadInput

Kind = Literal["json", "table", "workbook", "parquet", "text", "binary", "pointer"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"
_OLD_OFFICE_FILE = b"\xd0\xcf\x11\xe0"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin"}
_SAMPLE_LINES = 30
_LONGEST_LINE = 2**22
_OPENS_AN_OBJECT = re.compile(r"""[\s\ufeff]*(\[\s*)?\{\s*\"""")
# Matches control characters and bytes that could not be decoded. A large share of these marks a file as binary.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\udc80-\udcff]")
_COLUMN_NAME = re.compile(r"[^\W\d][\w ./()#-]{0,40}|")


@dataclass(frozen=True)
class Format:
    kind: Kind
    # Whether the file's first row has all the columns for some kind of example, such as `prompt` and `completion`.
    has_known_columns: bool = False
    # Whether the file resembles JSON or a table, but could just as well be plain text.
    is_unclear: bool = False

    @property
    def has_rows(self) -> bool:
        return self.kind in ("json", "table", "workbook", "parquet")


def format_of(file: Path, score: Score) -> Format:
    """Detect a file's format.

    The first of these tests that matches decides: (1) the file's magic bytes, (2) whether it starts with a valid JSON
    row, (3) whether it has a header with the columns that an example needs, (4) its suffix, and (5) whether its lines
    merely resemble JSON or a table.
    """
    head = first_bytes(file, len(_LFS_POINTER))
    suffix = suffix_of(file)
    if head == _LFS_POINTER:
        return Format("pointer")
    if head.startswith(b"PAR1\x15") or suffix == ".parquet":
        return Format("parquet", has_known_columns=True)
    if head.startswith((b"PK\x03\x04", _OLD_OFFICE_FILE)):
        return Format("workbook" if _is_workbook(file, suffix) else "binary")
    with open_text(file) as stream:
        lines = list(itertools.islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), _SAMPLE_LINES))
    if _is_binary("".join(lines)[:4096]):
        return Format("binary")
    lines = [line for line in lines if line.strip()]
    names = _first_json_names(file, score) if _OPENS_AN_OBJECT.match("".join(lines)[:4096]) else []
    if names:
        is_known = score(names) == math.inf
        return Format("json", has_known_columns=is_known, is_unclear=not is_known and suffix not in _JSON_SUFFIXES)
    if _has_known_header(lines, score):
        return Format("table", has_known_columns=True)
    if suffix in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES):
        return Format("json" if suffix in _JSON_SUFFIXES else "table")
    # The file has a workbook's suffix but not a workbook's content. Let the workbook reader report it as damaged.
    if suffix in _WORKBOOK_SUFFIXES:
        return Format("workbook")
    # The file starts like JSON, but no row could be read from it, so it may be plain text. With `is_unclear`, the user
    # gets an error that asks for `data.format=text`, instead of silently training on the file as text.
    if _OPENS_AN_OBJECT.match("".join(lines)[:4096]) or _is_list_of_texts(lines):
        return Format("json", is_unclear=True)
    return Format("table", is_unclear=True) if _has_aligned_cells(lines) else Format("text")


def is_one_json_object(file: Path, score: Score) -> bool:
    """Return whether a JSON file is a single object, like a config file, and not a list of rows."""
    with suppress(BadInput):
        return len(list(itertools.islice(json_records(file, score), 2))) < 2
    return suffix_of(file) == ".json"


def _is_binary(sample: str) -> bool:
    """Return whether a text sample is binary data: it contains a NUL, and over 5% of it is control characters.

    A NUL alone is not enough, because text exported from fixed-width fields can contain stray NULs.
    """
    return "\0" in sample and 20 * len(_NOT_TEXT.findall(sample)) > len(sample)


def _is_workbook(file: Path, suffix: str) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        if _WORKBOOK_PARTS & set(archive.namelist()):
            return True
    return suffix in _WORKBOOK_SUFFIXES


def _first_json_names(file: Path, score: Score) -> list[str]:
    with suppress(BadInput, StopIteration):
        return list(next(json_records(file, score)).fields)
    return []


def _is_list_of_texts(lines: list[str]) -> bool:
    """Return whether a file's first lines are a JSON array of strings, or the start of a longer one."""
    text = "".join(lines).rstrip()
    if text.endswith('",'):
        text = text.removesuffix(",") + "]"
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        return isinstance(value, list) and bool(value) and all(isinstance(entry, str) for entry in value)
    return False


def _cells(lines: list[str], delimiter: str) -> list[list[str]]:
    with suppress(csv.Error):
        return list(csv.reader(lines, delimiter=delimiter))
    return []


def _has_known_header(lines: list[str], score: Score) -> bool:
    """Return whether one of a file's first five lines is a table header with all the columns that an example needs.

    Several lines are tried because there may be a title above the header.
    """
    for (index, line), delimiter in itertools.product(enumerate(lines[:-1][:5]), "\t,;|"):
        if delimiter not in line or len(line) > 4096:
            continue
        names = [cell.strip() for row in _cells([line], delimiter) for cell in row]
        # A sentence such as "Check the fonts, text, and colours" can look like a header with a `text` column. So
        # require one more sign of a header: two known column names, tabs as the delimiter, or no space after the
        # delimiter.
        is_sure = sum(score([name]) > 0 for name in names) > 1 or delimiter == "\t" or f"{delimiter} " not in line
        is_header = index == 0 or (line[0].strip() and f"{delimiter} " not in line and delimiter in lines[index + 1])
        if len(names) > 1 and is_sure and is_header and score(names) == math.inf:
            return True
    return False


def _has_aligned_cells(lines: list[str]) -> bool:
    """Return whether the lines look like a table, because they split into equal numbers of cells.

    With commas or semicolons as the delimiter, the first line must also look like a header.
    """
    if len(lines) > 2 and "\t" in lines[0].strip() and len({line.strip().count("\t") for line in lines[:5]}) == 1:
        return True
    for delimiter in ",;":
        rows = _cells(lines, delimiter)[:5]
        is_aligned = len(rows) > 2 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1
        if is_aligned and rows[0][-1] and all(map(_COLUMN_NAME.fullmatch, rows[0])):
            return True
    return False
