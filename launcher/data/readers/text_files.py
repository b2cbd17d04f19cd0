"""Reading plain text files. Each file is one text, and is read in parts so that it need not fit in memory."""

from collections.abc import Iterator
from pathlib import Path

from launcher.data.readers.opening import check_decoded, open_text
from launcher.data.readers.record import Record
from launcher.errors import BadInput

PART_CHARACTERS = 2**19


def is_text(file: Path) -> bool:
    """Return whether a file is non-empty text. Only its start is read, since it may be a large binary file."""
    try:
        with open_text(file) as stream:
            head = check_decoded(stream.read(PART_CHARACTERS), file, 1)
    except BadInput:
        return False
    return "\0" not in head[:4096] and (bool(head.strip()) or len(head) == PART_CHARACTERS)


def text_records(file: Path) -> Iterator[Record]:
    with open_text(file) as stream:
        text = stream.read(PART_CHARACTERS)
        line = 1
        begins = True
        while text:
            following = stream.read(PART_CHARACTERS)
            cut = _cut(text) if following else len(text)
            part = check_decoded(text[:cut], file, line)
            yield Record({"text": part}, str(file), line, begins=begins, ends=not following)
            text = text[cut:] + following
            line += part.count("\n")
            begins = False


def _cut(text: str) -> int:
    """Return an offset at which a long text can be split without cutting a token in two.

    The offset is after the last newline in the text's second half, or else before the last space in that half, or else
    at the end of the text.
    """
    half = len(text) // 2
    return text.rfind("\n", half) + 1 or max(text.rfind(" ", half), 0) or len(text)
