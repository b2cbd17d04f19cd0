"""Reading an answer as JSON, and comparing JSON values."""

import json
import re
from typing import Any, NoReturn

_FENCED = re.compile(r"```[ \t]*(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


def json_in(answer: str) -> Any:
    """Parse an answer that is JSON, or else its last fenced block that is. Raises ValueError if it has neither."""
    for text in (answer, *reversed(_FENCED.findall(answer))):
        try:
            return json.loads(text, parse_constant=_refuse)
        except (ValueError, RecursionError):
            continue
    raise ValueError("it is not JSON")


def _refuse(constant: str) -> NoReturn:
    """Python reads NaN and Infinity, which JSON does not have."""
    raise ValueError(constant)


def is_same_value(one: Any, other: Any) -> bool:
    """Compare JSON values. The order of an object's keys does not matter, and 1 is 1.0, but it is not `true` or "1"."""
    pending = [(one, other)]
    while pending:
        one, other = pending.pop()
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            pending += [(value, other[key]) for key, value in one.items()]
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            pending += zip(one, other, strict=True)
        elif isinstance(one, bool) != isinstance(other, bool) or one != other:
            return False
    return True
