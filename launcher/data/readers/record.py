"""One example as it was read, and where it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Of one line, row or array element, so that a stray quote cannot swallow a whole file.
MAX_RECORD_CHARACTERS = 2**28

# Says how many of some names are known columns. It is infinite if they make up a whole example.
Score = Callable[[list[str]], float]
# Takes a sentence for the user, about something that was passed over.
Note = Callable[[str], None]


@dataclass(frozen=True)
class Record:
    """One example. Without `has_lines`, `line` counts rows. A long text is several, of which one `begins` it."""

    fields: dict[str, Any]
    file: str
    line: int
    has_lines: bool = True
    begins: bool = True
    ends: bool = True

    @property
    def place(self) -> str:
        return f"{self.file}, {'line' if self.has_lines else 'row'} {self.line}"
