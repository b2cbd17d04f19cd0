"""Writing a row of any data file as one line of JSON, which every JSON reader accepts."""

import base64
import datetime
import decimal
import io
import json
import math
import re
from contextlib import suppress
from typing import Any

from launcher.data.images.values import is_surely_an_image
from launcher.data.messages import WrittenNumber

# JSON allows these in a string, but `str.splitlines` and some editors end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def json_line(row: dict[str, Any]) -> bytes:
    """Return a row as UTF-8 JSON, with a line break at the end."""
    text = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", _as_json(row))
    # Half of a surrogate pair has no UTF-8 form. Python's escape for it is also JSON's.
    return text.encode(errors="backslashreplace") + b"\n"


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(child)}" for key, child in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    # These keep their digits, which a float would round or shorten, as from 2.50 to 2.5.
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, decimal.Decimal) and value.is_finite():
        return str(value)
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: Any) -> str | int | float | None:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return data_url(value, _media_type(value))
    return str(value)


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _media_type(content: bytes) -> str:
    if is_surely_an_image(content):
        from PIL import Image

        with suppress(Exception), Image.open(io.BytesIO(content)) as image:  # Pillow raises many classes of error.
            return Image.MIME[str(image.format)]
    return "application/octet-stream"
