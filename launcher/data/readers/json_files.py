"""A streaming reader for JSON Lines and JSON arrays, which keeps track of line numbers."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from launcher.data.messages import WrittenNumber, is_nan
from launcher.data.readers.json_layouts import rows_within
from launcher.data.readers.opening import check_decoded, open_text
from launcher.data.readers.record import MAX_RECORD_CHARACTERS, Record, Score
from launcher.errors import BadInput

_BLOCK = 2**20
# Matches the whitespace between JSON values. It includes the byte-order mark, which occurs in the middle of a file that
# was made by concatenating others.
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_DECODER = json.JSONDecoder(parse_float=WrittenNumber)


def json_records(file: Path, score: Score) -> Iterator[Record]:
    """Yield the rows of a JSON or JSON Lines file.

    A file that is a single object may be one row, or a whole table such as {column: [values]}. The function `score`
    helps to tell these apart. It rates how much a list of keys looks like the column names of training data.
    """
    with open_text(file) as stream:
        values = _Values(stream, file)
        if values.peek() == "{":
            first = values.record()
            rows = None if values.peek() else rows_within(first.fields, score)
            if rows is None:
                yield first
            for number, row in enumerate(rows or [], 1):
                yield _checked(Record(row, str(file), number, has_lines=False))
        while values.peek():
            if not values.skip("["):
                yield values.record()
                continue
            while not values.skip("]"):
                yield values.record(may_be_text=True)
                if not values.skip(",") and values.peek() != "]":
                    raise BadInput(f"{file}, line {values.line} should go on with a comma, or end the array with ].")


def _checked(record: Record) -> Record:
    """Check that a record is a JSON object, and remove its NaN fields, which pandas writes for empty cells."""
    if not isinstance(record.fields, dict):
        raise BadInput(f'{record.place} should be an object such as {{"text": "..."}}, not {record.fields!r:.40}.')
    empty_columns = tuple(name for name, value in record.fields.items() if is_nan(value))
    for name in empty_columns:
        del record.fields[name]
    return replace(record, empty_columns=empty_columns) if empty_columns else record


class _Values:
    """A cursor over a stream of JSON values, which buffers only as much text as the next value needs."""

    def __init__(self, stream: TextIO, file: Path) -> None:
        self._stream = stream
        self._file = file
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not whitespace, or an empty string at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def record(self, may_be_text: bool = False) -> Record:
        """Read the next JSON value as a record. With `may_be_text`, a bare string is read as `{"text": string}`."""
        self.peek()
        value, end = self._decode()
        check_decoded(self._text[self._at : end], self._file, self.line)
        value = {"text": value} if may_be_text and isinstance(value, str) else value
        record = _checked(Record(value, str(self._file), self.line))
        self._move_to(end)
        return record

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Parsing may have failed only because the buffer ends in the middle of a value, so read more and retry.
                # But no JSON token spans lines, so if a newline follows the error's position, the JSON is really
                # invalid.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._broken(error) from None
            except (RecursionError, ValueError):
                message = f"{self._file}, line {self.line} is nested too deeply or holds too long a number."
                raise BadInput(message) from None

    def _broken(self, error: json.JSONDecodeError) -> BadInput:
        below = self._text.count("\n", self._at, error.pos)
        where = f"line {self.line + below}, column {error.colno}" if below else f"column {error.colno}"
        return BadInput(
            f"{self._file}, line {self.line} is not valid JSON: {error.msg.removesuffix(' at')} at {where}. "
            "Each example should be one object, with its text in double quotes."
        )

    def _read_more(self) -> bool:
        kept = len(self._text) - self._at
        if kept > MAX_RECORD_CHARACTERS:
            raise BadInput(
                f"{self._file}, line {self.line} runs past the limit of {MAX_RECORD_CHARACTERS:,} characters."
            )
        if more := self._stream.read(max(_BLOCK, kept)):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position
