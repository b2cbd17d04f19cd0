"""One row of data as it was read, and where it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The limit on one line, row or array element, so that a stray quote cannot swallow a whole file.
MAX_RECORD_CHARACTERS = 2**28

# Scores a list of column names: how many are known, or infinity if they make up a whole example.
Score = Callable[[list[str]], float]
# Receives a warning for the user about something that was skipped.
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
