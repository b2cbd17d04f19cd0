"""Guessing which columns hold the questions and the replies. A guess is only suggested in an error, never acted on."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

Rows = Sequence[dict[str, Any]]
_ASKING = re.compile(r"question|prompt|query|instruction|input|request|customer|user|human|problem|message")
_ANSWERING = re.compile(r"answer|reply|response|completion|output|agent|assistant|solution|resolution|label|target")
# Matches cell values that are not prose: numbers, dates, codes such as T-1042, e-mail addresses and URLs. A column of
# such values is unlikely to hold questions or replies.
_IDENTIFIER = re.compile(r"[\d\W_TZ]+(\s*[ap]m)?|\S*[\d@]\S*|\w+://\S+", re.IGNORECASE)
_METADATA_NAME = re.compile(r"(^|[\W_])(id|no|number|name|date|time|email)$|[a-z]Id$", re.IGNORECASE)


def likely_columns(rows: Rows, free: Sequence[str], parts: Sequence[str]) -> dict[str, str]:
    """Guess which of the unused columns, `free`, holds each field in `parts`, such as `prompt` and `completion`.

    Returns a dict from field to column. A field with no plausible column is left out.
    """
    candidates = {}
    for name in free:
        cells = [str(row[name]).strip()[:2000] for row in rows if row.get(name) not in (None, "")]
        if cells and (not _are_identifiers(cells) or _has_telling_name(name)):
            candidates[name] = cells
    guesses: dict[str, str] = {}
    for part in parts:
        if candidates:
            guesses[part] = max(candidates, key=lambda name: _likelihood(part, name, candidates[name]))
            del candidates[guesses[part]]
    return guesses


def is_named_as_asking(name: str) -> bool:
    return bool(_ASKING.search(name.lower()))


def may_hold_a_question(name: str, value: Any) -> bool:
    """Return whether a cell could be a question: its column is named like one, or its text has several words."""
    if isinstance(value, list | dict):
        return is_named_as_asking(name)
    if not isinstance(value, str) or not value.strip() or _METADATA_NAME.search(name):
        return False
    return is_named_as_asking(name) or len(value.split()) > 1 or not value.isascii() or value.endswith("?")


def _are_identifiers(cells: list[str]) -> bool:
    return fmean(bool(_IDENTIFIER.fullmatch(cell)) for cell in cells) > 0.8


def _has_telling_name(name: str) -> bool:
    """Return whether a column's name suggests that it holds questions or answers, as `query` or `solution` does.

    `likely_columns` normally ignores a column whose values look like ids or numbers. It keeps the column if this
    function returns True, because the numbers may be the answers to arithmetic problems, for example.
    """
    return bool(_ASKING.search(name.lower()) or _ANSWERING.search(name.lower())) and not _METADATA_NAME.search(name)


def _likelihood(part: str, name: str, cells: list[str]) -> float:
    """Score how likely a column is to hold one field of a training example. `part` is the field, such as `prompt`.

    The score is based on the column's `name` and on `cells`, a sample of the column's values.
    """
    words = fmean(max(len(cell.split()), len(cell) / 8) for cell in cells)
    if part in ("text", "messages"):
        return words
    prose = min(words, 4) / 2 + len(set(cells)) / len(cells)
    asks = bool(_ASKING.search(name.lower())) + fmean(cell.endswith(("?", "\uff1f")) for cell in cells)
    asks -= 1.5 * bool(_ANSWERING.search(name.lower()))
    return prose + (asks if part in ("prompt", "instruction") else -asks) - 2 * bool(_METADATA_NAME.search(name))
