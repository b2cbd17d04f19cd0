"""One example as it was read, and where it came from."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from launcher.errors import BadInput
from launcher.recipe.files import text_encoding

# Of one line, row or array element, so that a stray quote cannot swallow a whole file.
MAX_RECORD_CHARACTERS = 2**28
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"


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


def kind_of(file: Path) -> str:
    """Give a file's suffix, under any .gz."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def check_is_no_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise BadInput(f"{file} is a Git LFS pointer, and not the data. Clone its repository, and `git lfs pull`.")


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a file with every line end read as a newline. Bytes that are not UTF-8 are left for `check_decoded`."""
    with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
        encoding = text_encoding(stream.peek(4)[:4])
        try:
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except UnicodeError:
            raise BadInput(f"{file} is not valid {encoding} text. Save it as UTF-8.") from None


def check_decoded(text: str, file: Path, first_line: int) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise BadInput(f"{file}, line {line} is not UTF-8. Save the file as UTF-8 (in Excel, `CSV UTF-8`).") from None
    return text
