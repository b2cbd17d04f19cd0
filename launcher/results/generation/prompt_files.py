"""Reading a file of prompts: one from each line of plain text, or one from each row of a table or of JSON data."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher.data.columns import header_score, names_a_prompt
from launcher.data.guessing import is_named_as_asking
from launcher.data.readers import file_records, rows_of
from launcher.data.readers.formats import format_of
from launcher.data.readers.opening import check_decoded, open_text
from launcher.data.readers.record import Record, Score
from launcher.data.readers.reshaping import Reshaper
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection, Source
from launcher.results.generation.prompts import Prompt
from launcher.results.generation.row_prompts import prompt_and_reply
from launcher.utils.units import counted

log = logging.getLogger(__name__)

MAX_PROMPTS = 100_000
# If the first cell of a one-column table has more words than this, it is treated as a prompt and not as a header.
_LONGEST_HEADING_WORDS = 3


@dataclass(frozen=True)
class PromptRow:
    prompt: Prompt
    # The row as it was saved. A line of a text file has one column, `prompt`.
    columns: dict[str, Any]
    file: Path
    # Where the row is, for error messages.
    place: str = ""
    # The columns of the rows without a prompt that come just before this row, and of those that end the file after it.
    # No model answers such rows, but a file of replies keeps them, so that its lines match the input's rows.
    unasked_before: tuple[dict[str, Any], ...] = ()
    unasked_after: tuple[dict[str, Any], ...] = ()


def read_prompt_rows(file: Path, data: DataSection, sheet: str = "train") -> list[PromptRow]:
    """Read the rows that have a prompt. If the file is a spreadsheet workbook, `sheet` selects the sheet."""
    rows: list[PromptRow] = []
    unasked: list[dict[str, Any]] = []
    unasked_places = []
    try:
        for prompt, record in _prompts_in(file, data, sheet):
            if prompt:
                rows.append(PromptRow(prompt, record.saved_fields, file.absolute(), record.place, tuple(unasked)))
                unasked = []
            else:
                unasked.append(record.saved_fields)
                unasked_places.append(record.place)
            if len(rows) > MAX_PROMPTS:
                break
    except (OSError, EOFError) as error:
        raise BadInput(f"cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
    if not 0 < len(rows) <= MAX_PROMPTS:
        raise BadInput(f"{file} should hold from 1 to {MAX_PROMPTS:,} prompts.")
    if unasked_places:
        count = counted(len(unasked_places), "row")
        log.warning("%s left out for having no prompt; the first is %s.", count, unasked_places[0])
    rows[-1] = replace(rows[-1], unasked_after=tuple(unasked))
    return rows


def _prompts_in(file: Path, data: DataSection, sheet: str) -> Iterator[tuple[Prompt, Record]]:
    """Yield each row's prompt, which is "" if it has none, and the row as it was saved."""
    columns = data.sources(data.path)[0].columns if data.path else data.columns
    source = Source(path=str(file.absolute()), format="auto", columns=columns, split="train")
    of_images = {"image_dir": data.image_dir, "fetch_images": data.fetch_images, "ignore_columns": data.ignore_columns}
    source = source.model_copy(update=of_images)

    def score(names: list[str]) -> float:
        """Score how likely the row `names` is to be the table's header.

        The row gets the top score if one of its cells is the name of a prompt column, such as "prompt". The row need
        not name a reply column, because a file of prompts has no replies.
        """
        return math.inf if names_a_prompt(names, columns) else header_score(source, names)

    file_format = format_of(file, score)
    warn = partial(log.warning, "%s")
    if file_format.kind == "text" or (file_format.kind == "table" and file_format.is_unclear):
        yield from _from_lines(file)
        return
    if file_format.kind in ("table", "workbook"):
        rows = rows_of(file, file_format, sheet, score, lambda _: None)
        first_rows = [cells for _, cells in itertools.islice(rows, 20)]
        if _has_no_header(first_rows, file, score):
            for number, cells in rows_of(file, file_format, sheet, score, warn):
                yield _as_row(cells[0].strip(), file, number)
            return
    reshaper = Reshaper(source)
    for saved in file_records(file, file_format, sheet, score, warn):
        if record := reshaper.apply(saved):
            yield prompt_and_reply(record, source)[0], saved


def _from_lines(file: Path) -> Iterator[tuple[Prompt, Record]]:
    with open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if "\0" in line:
                raise BadInput(f"{file} is not text. Save it as UTF-8, with a prompt on each line.")
            if text := check_decoded(line, file, number).lstrip("\ufeff").strip():
                yield _as_row(text, file, number)


def _as_row(text: str, file: Path, line: int) -> tuple[Prompt, Record]:
    return text, Record({"prompt": text}, str(file), line)


def _has_no_header(rows: list[list[str]], file: Path, score: Score) -> bool:
    """Return whether a table is a single column of prompts with no header row, so that its first cell is a prompt."""
    if not rows or any(cell.strip() for cells in rows for cell in cells[1:]) or score(rows[0][:1]):
        return False
    first, *others = (cells[0].strip() for cells in rows)
    if not others or _is_sentence(first):
        return True
    if is_named_as_asking(first) or all(map(_is_sentence, others)):
        log.info("%s: %r is taken for the column's name.", file, first)
        return False
    raise BadInput(
        f"{file} begins with {first!r:.60}, which could be a prompt or the column's name. Put `prompt` in the first "
        "row, or save the prompts as .txt."
    )


def _is_sentence(text: str) -> bool:
    return len(text.split()) > _LONGEST_HEADING_WORDS or text.endswith(tuple("?!.\uff1f\uff01\u3002"))
