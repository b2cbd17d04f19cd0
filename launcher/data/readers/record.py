"""One row of data as it was read, and where it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The maximum number of characters in one line, row or array element. Without a limit, an unclosed quote would make the
# reader load the rest of the file as one value.
MAX_RECORD_CHARACTERS = 2**28

# A function that scores how much a list of names looks like a header. It counts the names that shardfit recognises as
# columns, such as `prompt`. It returns infinity if the names include every column that some data format requires.
Score = Callable[[list[str]], float]
# A function that takes a warning for the user, such as that a file or a row was skipped.
Note = Callable[[str], None]


@dataclass(frozen=True)
class Record:
    """One row's fields and origin. For formats without lines, such as Parquet, `line` is a row number.

    A long plain text file is read in parts, with one record per part. Only the first part has `begins` set, and only
    the last has `ends` set.
    """

    fields: dict[str, Any]
    file: str
    line: int
    has_lines: bool = True
    begins: bool = True
    ends: bool = True
    # The columns that the reader left out of `fields`, because the row has null or NaN there.
    empty_columns: tuple[str, ...] = ()

    @property
    def saved_fields(self) -> dict[str, Any]:
        """Every column of the row, with None for those that are empty."""
        return self.fields | dict.fromkeys(self.empty_columns)

    @property
    def place(self) -> str:
        return f"{self.file}, {'line' if self.has_lines else 'row'} {self.line}"
