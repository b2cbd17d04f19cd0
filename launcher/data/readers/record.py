"""One row of data as it was read, and where it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The maximum number of characters in one line, row or array element. Without a limit, an unclosed quote would make the
# reader load the rest of the file as one value.
MAX_RECORD_CHARACTERS = 2**28

# A function that scores how much a list of names looks like a header. It returns the number of known column names, or
# infinity if the names include every column that an example needs.
Score = Callable[[list[str]], float]
# A function that takes a warning for the user, such as that a file or a row was skipped.
Note = Callable[[str], None]


@dataclass(frozen=True)
class Record:
    """One row's fields and origin. For formats without lines, such as Parquet, `line` is a row number.

    A long text file is several records: the first has `begins` set, and the last has `ends` set.
    """

    fields: dict[str, Any]
    file: str
    line: int
    has_lines: bool = True
    begins: bool = True
    ends: bool = True

    @property
    def place(self) -> str:
        return f"{self.file}, {'line' if self.has_lines else 'row'} {self.line}"
