"""Reading the label that says whether a row's reply is desirable, as people save it: true, 1, yes or a thumb."""

import re
import shlex
from typing import Any

from launcher.data.columns import plain_name
from launcher.data.readers.record import Record
from launcher.data.readers.reshaping import plain_value
from launcher.errors import BadInput
from launcher.recipe.schema import Source


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Labels that judge the reply, whatever their column is called.
GOOD = _words(
    "good up thumbs_up thumbsup thumb_up 👍 like liked upvote upvoted accepted accept approved chosen correct right "
    "helpful desirable pass passed ok okay great excellent safe harmless"
)
BAD = _words(
    "bad down thumbs_down thumbsdown thumb_down 👎 dislike disliked downvote downvoted rejected reject incorrect wrong "
    "unhelpful not_helpful undesirable fail failed poor unsafe harmful"
)
# Labels that answer the question which their column's name asks, such as `is_good` or `flagged`.
YES = _words("true yes y 1 +1 positive")
NO = _words("false no n 0 -1 negative")
_SYMBOLS = dict.fromkeys("✅✓✔☑", "yes") | dict.fromkeys("❌✗✘", "no") | {"t": "yes", "f": "no"}
# An emoji's skin tone, and the mark that asks for its coloured form.
_EMOJI_MODIFIERS = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")
# The names of a column of labels. The second group is tried only if a row has no column of the first.
_COLUMN_NAMES = (
    _words("label desirable is_desirable kto_tag kto_label"),
    _words("feedback user_feedback thumb thumbs thumbs_up rating vote verdict liked good is_good helpful is_helpful"),
)
# The names of a column in which "yes" marks an undesirable reply.
_FAULTS = BAD | _words("flagged toxic spam")
# How `data.drop_rows` writes an empty cell and JSON's null.
_BLANKS = '["",none]'
_EXPECTED = "true or false, 1 or 0, yes or no, good or bad, or a thumb up or down"


def _spelling(value: Any) -> str:
    text = _EMOJI_MODIFIERS.sub("", plain_value(value)).replace("\N{MINUS SIGN}", "-").strip(":'")
    return _SYMBOLS.get(text, text) if re.fullmatch(r"[+-].*|.", text) else re.sub(r"[\s-]+", "_", text)


def is_label(value: Any) -> bool:
    return _spelling(value) in GOOD | BAD | YES | NO


def label_column(record: Record, source: Source) -> str | None:
    """Return the name of a row's column of labels, which may be empty in this row, or None if it has none."""
    named = source.columns.get("label")
    for names in [{plain_name(named)}] if named else _COLUMN_NAMES:
        found = [column for column in record.fields if plain_name(column) in names]
        filled = [column for column in found if not is_blank(record.fields[column])]
        if len(filled) > 1 and named not in filled:
            choices = " or ".join(shlex.quote(f"data.columns.label={column}") for column in filled)
            raise BadInput(f"{record.place} has several columns that could be the label. Choose with {choices}.")
        if found:
            return named if named in found else (filled or found)[0]
    return None


def is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()


def is_desirable(value: Any, column: str) -> bool:
    """Return whether a label marks its reply as desirable. Raises ValueError if the label does not say."""
    spelling = _spelling(value)
    if is_blank(value):
        raise ValueError(
            f"{column} is empty, so it is not known whether the reply is desirable. To leave such rows out, add "
            f"{_dropping(column, _BLANKS)}"
        )
    if spelling in GOOD | BAD:
        return spelling in GOOD
    if spelling in YES | NO:
        names_a_fault = plain_name(column).removeprefix("is_") in _FAULTS
        return (spelling in YES) != names_a_fault
    if re.fullmatch(r"[+-]?\d*[.,]?\d+(_?/_?\d+|_?stars?)?|[★☆⭐]+", spelling):
        raise ValueError(
            f"{column} is {value!s:.40}, which looks like a score, such as 1 to 5 stars, and it is not known which "
            f"scores are desirable. Add a column that holds {_EXPECTED}, and name it with data.columns.label=<column>"
        )
    dropping = _dropping(column, plain_value(value)) if re.fullmatch(r"[\w -]{1,40}", str(value)) else None
    raise ValueError(
        f"{column} is {value!r:.40}, and a label should be {_EXPECTED}. "
        + (f"To leave such rows out, add {dropping}. " if dropping else "")
        + "If another column holds the labels, add data.columns.label=<column>"
    )


def _dropping(column: str, written: str) -> str:
    return shlex.quote(f"data.drop_rows.{column}={written}")


class Votes:
    """Watches one data source's labels, and refuses them if they have both 0 and -1. The 0 may then mean "neutral"."""

    def __init__(self) -> None:
        self._first_places: dict[str, str] = {}

    def add(self, record: Record, column: str) -> None:
        self._first_places.setdefault(_spelling(record.fields[column]), record.place)
        if self._first_places.keys() >= {"0", "-1"}:
            raise BadInput(
                f"{self._first_places['0']} has {column}=0 and {self._first_places['-1']} has {column}=-1, so 0 may "
                f"mean either undesirable or neutral. To leave those rows out, add {_dropping(column, '0')}."
            )
