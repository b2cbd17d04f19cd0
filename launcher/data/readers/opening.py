"""Opening a file that may be compressed, as bytes or as text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TextIO

from xopen import xopen

from launcher.errors import BadInput, first_line
from launcher.utils.decoding import text_encoding

_COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz")
# The number of bytes that are read from the start of a file to detect its encoding.
_SAMPLE_BYTES = 2**24


def suffix_of(file: Path) -> str:
    """Return a file's suffix in lower case, ignoring a compression suffix such as .gz."""
    name = Path(file.name.lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED_SUFFIXES else name.suffix


@contextmanager
def open_bytes(file: Path) -> Iterator[BinaryIO]:
    with file.open("rb") as raw:
        try:
            with xopen(raw, "rb", threads=0) as stream:
                yield stream
        except Exception as error:
            # Recognise a decompression error by the name of its class or module, because each compression library
            # raises its own class of exception.
            origin = f"{type(error).__module__} {type(error).__name__}".lower()
            is_of_bz2 = type(error) is OSError and error.errno is None
            if is_of_bz2 or any(word in origin for word in ("eoferror", "zlib", "isal", "gzip", "lzma", "zstd")):
                raise BadInput(
                    f"{file} is not a whole compressed file ({first_line(error)}). Fetch it again."
                ) from None
            raise


def first_bytes(file: Path, count: int) -> bytes:
    with open_bytes(file) as stream:
        return stream.read(count)


def encoding_of(file: Path) -> str:
    status = file.stat()
    return _encoding_of(file, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=16)
def _encoding_of(file: Path, size: int, changed: int) -> str:
    """Detect a file's text encoding.

    `size` and `changed` are unused here. They are arguments so that `lru_cache` misses once the file has changed.
    """
    return text_encoding(first_bytes(file, _SAMPLE_BYTES))


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a file as text, with universal newlines.

    Bytes that do not decode become surrogate characters, which `check_decoded` later reports with their line number.
    """
    encoding = encoding_of(file)
    with open_bytes(file) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except UnicodeError:
            raise BadInput(f"{file} is not valid {encoding} text. Save it as UTF-8.") from None


def check_decoded(text: str, file: Path, first_line: int) -> str:
    """Return `text`, or raise BadInput with the line number if it holds bytes that did not decode."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise BadInput(f"{file}, line {line} is not UTF-8. Save the file as UTF-8 (in Excel, `CSV UTF-8`).") from None
    return text
