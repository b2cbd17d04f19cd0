"""Pydantic types for recipe values, and validators that accept the various ways in which users write them."""

import re
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


def _lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def expand_k(value: Any) -> Any:
    match = re.fullmatch(r"(\d+)\s*k", value.lower()) if isinstance(value, str) else None
    return int(match[1]) * 1024 if match else value


def is_regex(text: str) -> bool:
    return bool(re.search(r"[*+?()\[\]{}|\\^$]", text))


def lora_targets(value: Any) -> Any:
    """Parse `method.targets`: split comma-separated names into a list, but keep `all-linear` or a regex as a string."""
    if not isinstance(value, str) or value == "all-linear":
        return value
    if not is_regex(value):
        return as_list(value)
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a valid regular expression ({error})") from None
    return value


def as_texts(value: Any) -> Any:
    """Wrap a single value in a list, and convert the numbers and booleans in the list to strings, such as "true"."""
    values = value if isinstance(value, list) else [value]
    return [str(entry).lower() if isinstance(entry, bool | int | float) else entry for entry in values]


def format_name(value: Any) -> Any:
    name = re.sub(r"[-/ ]", "_", value.lower()) if isinstance(value, str) else value
    return "messages" if name in ("sharegpt", "openai", "chat") else name


def iso_date(value: str) -> str:
    try:
        return date.fromisoformat(value).isoformat()
    except ValueError:
        raise ValueError("should be a date such as 2025-01-31") from None


def as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Caseless = BeforeValidator(_lowercase)
Numeric = BeforeValidator(_not_boolean)
Auto = Annotated[Literal["auto"], Caseless]
Count = Annotated[int, Field(ge=1, le=2**31), Numeric]
Natural = Annotated[int, Field(ge=0, le=2**32), Numeric]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Numeric]
Fraction = Annotated[float, Field(ge=0, lt=1), Numeric]
Text = Annotated[str, Field(min_length=1)]
