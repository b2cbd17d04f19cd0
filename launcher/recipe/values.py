"""The kinds of value that recipe keys take, and the ways in which people write them."""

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


def split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) and value != "all-linear" else value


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
