"""A sheet of an Excel or OpenDocument workbook, as rows of text."""

import math
from datetime import datetime, time
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from launcher.data.readers.folders import split_named
from launcher.data.readers.record import Note, Score
from launcher.data.readers.tables import Row, header_among
from launcher.errors import BadInput, did_you_mean, first_line

_DEFAULT_SPLIT = "train"


def sheet_rows(file: Path, split: str, score: Score, note: Note) -> list[Row]:
    """Return a sheet's header row and the non-blank rows below it. `split` is the name of the sheet to read."""
    try:
        with file.open("rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
        name, rows = _chosen_sheet(workbook, file, split, score, note)
    except CalamineError as error:
        advice = "Save it again as .xlsx, without a password, or as CSV."
        raise BadInput(f"cannot read the workbook {file}: {first_line(error)}. {advice}") from None
    above = header_among([cells for _, cells in rows], score)
    if above:
        note(f"{file}, sheet {name}: the header is in row {rows[above][0]}, and what is above it is not read.")
    return rows[above:]


def _chosen_sheet(
    workbook: CalamineWorkbook, file: Path, split: str, score: Score, note: Note
) -> tuple[str, list[Row]]:
    """Choose which sheet of a workbook to read, and return its name and rows.

    The sheet named after the data split, `split`, is chosen. If there is no such sheet and `split` is the default,
    `train`, choose among the visible, non-empty sheets. Prefer a sheet whose header has the columns that training
    needs. Raise BadInput if several sheets are equally suitable.
    """
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    for sheet in sheets:
        if sheet.name.strip().casefold() == split.strip().casefold():
            return sheet.name, _rows_of(workbook, sheet.name)
    if split != _DEFAULT_SPLIT:
        names = [sheet.name for sheet in sheets]
        raise BadInput(f"{file} has no sheet {split!r}, which data.split names. {did_you_mean(split, names)}")
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    filled = {name: rows for name in visible if (rows := _rows_of(workbook, name))}
    candidates = [name for name, rows in filled.items() if _has_examples(rows, score)] or list(filled)
    candidates = [name for name in candidates if split_named(name) == _DEFAULT_SPLIT] or candidates
    if len(candidates) > 1:
        listed = ", ".join(f"{name!r:.40}" for name in candidates[:20])
        raise BadInput(f"{file} has several sheets: {listed}. Choose one with data.split=<its name>.")
    if len(filled) > 1:
        note(f"{file}: only the sheet {candidates[0]!r} is read. data.split chooses another.")
    return (candidates[0], filled[candidates[0]]) if candidates else ("", [])


def _has_examples(rows: list[Row], score: Score) -> bool:
    header = rows[header_among([cells for _, cells in rows], score)][1]
    return score([name.strip() for name in header]) == math.inf


def _rows_of(workbook: CalamineWorkbook, name: str) -> list[Row]:
    sheet = workbook.get_sheet_by_name(name)
    first_row = sheet.start[0] + 1 if sheet.start else 1
    rows = ((number, list(map(_as_text, cells))) for number, cells in enumerate(sheet.to_python(), first_row))
    return [(number, cells) for number, cells in rows if any(cell.strip() for cell in cells)]


def _as_text(cell: Any) -> str:
    """Return a cell as the text that Excel's General format shows, or a date in ISO format."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n")
