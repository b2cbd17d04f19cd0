"""Reading CSV and TSV as spreadsheets save them. Every cell stays text, so 007, NA and null are kept as written."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.data.readers.opening import check_decoded, open_text, suffix_of
from launcher.data.readers.record import MAX_RECORD_CHARACTERS, Note, Record, Score
from launcher.errors import BadInput

_DELIMITERS = ",;\t|"
# A delimiter that never occurs, for reading a table of one column whose cells may hold commas.
_NO_DELIMITER = "\x1f"
_LINES_FOR_THE_HEADER = 30
# Matches one cell of the separator line under a Markdown table's header, as in |---|:---:|. That line is skipped.
_MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")

# A table row: the number of the line on which the row starts, and the row's cells.
Row = tuple[int, list[str]]


def table_rows(file: Path, score: Score, note: Note) -> Iterator[Row]:
    """Yield the non-blank rows of a CSV or TSV file, starting with the header.

    `score` rates a list of column names, and is used to distinguish the header from any title lines above it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(file) as stream:
        lines = (check_decoded(line, file, number).lstrip("\ufeff") for number, line in enumerate(stream, 1))
        head = list(itertools.islice(lines, _LINES_FOR_THE_HEADER))
        above, delimiter = _find_header(head, f"\t{_DELIMITERS}" if suffix_of(file) == ".tsv" else _DELIMITERS, score)
        if any(line.strip(f'{delimiter}" \n') and not re.match(r'"?sep=', line) for line in head[:above]):
            note(f"{file}: the header is on line {above + 1}, and what is above it is not read.")
        # If the header has a space after each delimiter, assume that the rows do too, and strip that space from the
        # cells.
        is_spaced = any(line.count(f"{delimiter} ") == line.count(delimiter) > 0 for line in head[above : above + 1])
        is_bare = delimiter == "\t" and _has_no_quoting(file, above)
        if is_bare:
            note(f"{file} has quotation marks that enclose no cell, so each line is read as one row, with its marks.")
        yield from _rows(
            itertools.chain(head[above:], lines),
            delimiter,
            is_spaced=is_spaced,
            is_bare=is_bare,
            file=file,
            above=above,
        )


def table_records(file: Path, rows: Iterable[Row], note: Note, has_lines: bool) -> Iterator[Record]:
    """Yield a record for each row after the header, which is the first row.

    `has_lines` is false for a spreadsheet, whose positions are reported as row numbers and not line numbers.
    """
    rows = iter(rows)
    unit = "line" if has_lines else "row"
    header_line, names = next(rows, (0, []))
    header = _header(names, file)
    for line, cells in rows:
        if [cell.strip() for cell in cells[: len(header)]] == header:
            note(f"{file}, {unit} {line} repeats the header, and is not read.")
            continue
        if line == header_line + 1 and all(map(_MARKDOWN_RULE.fullmatch, cells)):
            continue
        named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        has_more_cells = any(cell.strip() for cell in cells[len(header) :])
        if has_more_cells and not has_lines:
            note(f"{file}, row {line} has a cell under no heading, which is not read.")
        elif has_more_cells or len(named) < sum(map(bool, header)):
            raise BadInput(
                f"{file}, line {line} has {len(cells)} cells, and the header has {len(header)}. Put a cell in "
                "double quotes if it holds the delimiter or a line break."
            )
        yield Record(named, str(file), line, has_lines)


def header_among(rows: list[list[str]], score: Score) -> int:
    """Return the index of a spreadsheet's header row.

    The header is the row with the most column names that shardfit recognises, such as `prompt`. If no row has any, the
    header is the first row that fills at least as many cells as a typical row. This skips a title above the table.
    """
    head = [[cell.strip() for cell in cells] for cells in rows[:_LINES_FOR_THE_HEADER]]
    scores = list(map(score, head))
    if any(scores):
        return _header_above(head, scores.index(max(scores)), score)
    widths = [sum(map(bool, cells)) for cells in head]
    usual = Counter(widths).most_common(1)[0][0] if widths else 0
    return next((index for index, width in enumerate(widths) if width >= usual), 0)


def _header_above(rows: list[list[str]], best: int, score: Score) -> int:
    """Return the index of a table's header row.

    The header is normally row `best`, the row with the most column names that shardfit recognises. But if only one of
    its several cells is such a name, like `text`, the row may be data that happens to contain that word. The header is
    then the first earlier row that has as many cells and none of them empty, if there is such a row.
    """
    cells = rows[best]
    is_lone = len(cells) > 1 and sum(score([cell]) > 0 for cell in cells) == 1
    full = (index for index in range(best) if len(rows[index]) == len(cells) and all(rows[index]))
    return next(full, best) if is_lone else best


def _find_header(head: list[str], delimiters: str, score: Score) -> tuple[int, str]:
    """Return the index of the header among a file's first lines, and the delimiter.

    The header need not be the first line, since a title may come before it. Each line is split by each delimiter, and
    is also tried unsplit. We choose the line and delimiter that give the most column names that shardfit recognises,
    such as `prompt`. In a tie, the earliest line wins. If no line has such a name, `_guess_header` decides by the
    number of cells in each line.
    """
    if not head:
        return 0, ","
    split = {delimiter: [_cells(line, delimiter) for line in head] for delimiter in (_NO_DELIMITER, *delimiters)}
    scored = [
        (score(lines[index]), index, delimiter)
        for index in range(len(head))
        for delimiter, lines in split.items()
        if len(lines[index]) > 1 or delimiter == _NO_DELIMITER
    ]
    best_score, index, delimiter = max(scored, key=lambda entry: entry[0])
    if best_score:
        return _header_above(split[delimiter], index, score), delimiter
    return _guess_header(split, delimiters)


def _guess_header(split: dict[str, list[list[str]]], delimiters: str) -> tuple[int, str]:
    """Guess the header's index and the delimiter for a table in which shardfit recognises no column name.

    The guess lets an error message list the table's columns. `split` maps each candidate delimiter to the file's first
    lines, split into cells by that delimiter.

    The table's width is taken to be the commonest number of cells in a line. The header is the first line of that width
    whose cells are all filled, except perhaps the first cell.
    """
    widths = Counter(
        (delimiter, len(cells)) for delimiter in delimiters for cells in split[delimiter] if len(cells) > 1
    )
    (delimiter, width), count = (widths.most_common(1) or [((_NO_DELIMITER, 1), 0)])[0]
    # If no cell count is shared by most of the lines, treat the file as a table of one column.
    if 2 * count <= sum(any(cells) for cells in split[delimiter]):
        delimiter, width = _NO_DELIMITER, 1
    # A header's first cell may be empty, because pandas writes no name for its index column.
    is_full = [len(cells) == width and bool(cells[-1]) and all(cells[1:]) for cells in split[delimiter]]
    index = is_full.index(True) if any(is_full) else 0
    return index, delimiter


def _has_no_quoting(file: Path, above: int) -> bool:
    """Return whether the quotation marks in a TSV file are ordinary text, and not CSV-style quoting.

    They are ordinary text if every line has the same number of tabs, and parsing some line with CSV quoting fails or
    gives the wrong number of cells. The first `above` lines come before the header, and are skipped.
    """
    tabs = None
    is_misquoted = False
    with open_text(file) as stream:
        for line in filter(str.strip, itertools.islice(stream, above, None)):
            tabs = tabs or line.count("\t")
            # A quoted cell that spans several lines shows that the file uses CSV quoting. We assume such a cell if this
            # line has a different number of tabs from the header. We also assume one if this line starts with a tab,
            # and an earlier line could not be parsed with CSV quoting.
            if line.count("\t") != tabs or (is_misquoted and line.startswith("\t")):
                return False
            if '"' in line and not is_misquoted:
                try:
                    is_misquoted = len(next(csv.reader([line], delimiter="\t", strict=True))) != tabs + 1
                except csv.Error:
                    is_misquoted = True
    return is_misquoted


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    return []


def _header(cells: list[str], file: Path) -> list[str]:
    names = [cell.strip() for cell in cells]
    # Remove empty names from the end of the header. A row with a value in one of those positions is then reported as
    # having too many cells, which usually means that a cell containing the delimiter was not quoted.
    while names and not names[-1]:
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise BadInput(f"{file} has two columns named {name!r:.60}. Rename one.")
    return names


def _rows(
    lines: Iterable[str], delimiter: str, is_spaced: bool, is_bare: bool, file: Path, above: int
) -> Iterator[Row]:
    """Parse `lines` and yield the non-blank rows with their line numbers.

    `above` is the number of lines in the file that come before `lines`.
    """
    quoting: Any = csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced, quoting=quoting)
    line = above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{file}, line {line} has a quote that is not closed, or text after one ({error}). Inside a quoted cell, "
            'write a quote as "".'
        ) from None
