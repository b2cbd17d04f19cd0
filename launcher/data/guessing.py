"""Guessing from some rows which columns hold the questions and the replies. The guess is only ever suggested."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

Rows = Sequence[dict[str, Any]]
_ASKING = re.compile(r"question|prompt|query|instruction|input|request|customer|user|human|problem|message")
_ANSWERING = re.compile(r"answer|reply|response|completion|output|agent|assistant|solution|resolution|label|target")
# Numbers, dates, codes such as T-1042, and addresses.
_IDENTIFIER = re.compile(r"[\d\W_TZ]+(\s*[ap]m)?|\S*[\d@]\S*|\w+://\S+", re.IGNORECASE)
_NAME_OF_ONE = re.compile(r"(^|[\W_])(id|no|number|name|date|time|email)$|[a-z]Id$", re.IGNORECASE)


def likely_columns(rows: Rows, free: Sequence[str], parts: Sequence[str]) -> dict[str, str]:
    """Pick among the `free` columns one for each part: a question, a reply, or a whole text. Some may get none."""
    cells = {name: [str(row[name]).strip()[:2000] for row in rows if row.get(name) not in (None, "")] for name in free}
    left = {name: own for name, own in cells.items() if own and (not _identifies(own) or _is_named(name))}
    found: dict[str, str] = {}
    for part in parts:
        if left:
            found[part] = max(left, key=lambda name: _likelihood(part, name, left[name]))
            del left[found[part]]
    return found


def is_named_as_asking(name: str) -> bool:
    return bool(_ASKING.search(name.lower()))


def _identifies(cells: list[str]) -> bool:
    return fmean(bool(_IDENTIFIER.fullmatch(cell)) for cell in cells) > 0.8


def _is_named(name: str) -> bool:
    """Say whether a column's name speaks for it, as it has to for sums and their answers."""
    return bool(_ASKING.search(name.lower()) or _ANSWERING.search(name.lower())) and not _NAME_OF_ONE.search(name)


def _likelihood(part: str, name: str, cells: list[str]) -> float:
    words = fmean(max(len(cell.split()), len(cell) / 8) for cell in cells)
    if part in ("text", "messages"):
        return words
    prose = min(words, 4) / 2 + len(set(cells)) / len(cells)
    asks = bool(_ASKING.search(name.lower())) + fmean(cell.endswith(("?", "\uff1f")) for cell in cells)
    asks -= 1.5 * bool(_ANSWERING.search(name.lower()))
    return prose + (asks if part in ("prompt", "instruction") else -asks) - 2 * bool(_NAME_OF_ONE.search(name))
