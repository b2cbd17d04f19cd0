"""Turning a value that stands for an image into an `ImageFile`.

The value is a path, a URL, a data URI, base64 text, bytes or a PIL image. It may also be a dict that holds one of
these, such as the `{"bytes": ..., "path": ...}` in which Parquet files and the `datasets` library store an image.
"""

import ast
import base64
import binascii
import io
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from launcher.data.images.files import (
    IMAGE_SUFFIXES,
    ImageFile,
    cached_image_path,
    embedded_image,
    local_image,
    stored_image,
)
from launcher.errors import first_line

# The keys under which a dict may hold an image. The first that has a value is used.
_CONTENT_KEYS = ("bytes", "base64", "data", "image", "source", "image_url", "path", "image_path", "url")
# Matches the first bytes of an image file.
_MAGIC = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|....(ftypavif|jP  )|P[456]\s",
    re.DOTALL,
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32}")
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
# What people and libraries write in a table's cell to say that it is empty.
_EMPTY_CELLS = ("", "none", "null", "nan", "na", "n/a", "<na>", "-")


class MissingImage(ValueError):
    """The error for a path at which there is no file."""


class BrokenImage(ValueError):
    """The error for a PIL image whose pixels cannot be read."""


def image_file(
    value: Any, folder: Path | None = Path(), may_fetch: bool = True, check: Callable[[Path], None] | None = None
) -> ImageFile:
    """Return the image that `value` stands for, after checking its header. Raises ValueError if it cannot be used.

    A relative path starts from `folder`, and is an error if `folder` is None. A URL is an error unless `may_fetch`.
    `check` is called with each local path before that path is used, and may refuse it with a ValueError.
    """
    if isinstance(value, dict):
        content = content_of(value)
        if content is not None:
            return image_file(content, folder, may_fetch, check)
    if isinstance(value, bytes | bytearray | memoryview):
        return embedded_image(bytes(value), "the embedded image")
    if is_pil_image(value):
        return embedded_image(_bytes_of(value), "the PIL image")
    if isinstance(value, os.PathLike):
        return _image_at_path(os.fspath(value), folder, check)
    if not isinstance(value, str):
        raise ValueError(f"an image should be a path, a URL, a data URI or bytes, not {value!r:.60}")
    text = value.strip()
    if text[:5].lower() == "data:" or _is_base64_image(text):
        return embedded_image(_decoded(text), "the embedded image")
    scheme = _SCHEME.match(text)
    if not scheme:
        return _image_at_path(value, folder, check)
    if scheme[1].lower() == "file":
        return _image_at_path(unquote(text[scheme.end() :]), folder, check)
    return _image_at_url(text, may_fetch)


def content_of(holder: dict[str, Any]) -> Any:
    """Return the path, URL or bytes in a dict such as `{"url": ...}`, or None if it holds none."""
    return next((holder[key] for key in _CONTENT_KEYS if not is_empty(holder.get(key))), None)


def listed_images(cell: Any) -> list[Any]:
    """Return a table cell's images as a list, which may be empty. A list written as text, as in CSV, is parsed."""
    if isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] in ("[]", "{}"):
        cell = _parsed_cell(cell.strip())
    return [value for value in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(value)]


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value[:100].strip().lower() in _EMPTY_CELLS
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return value is None or (isinstance(value, bytes | list) and not value)


def has_image_suffix(name: str) -> bool:
    """Return whether a path or a URL ends like an image's name, apart from any query."""
    ending = name[-2048:].strip().lower()
    return ending.endswith(IMAGE_SUFFIXES) or ending.partition("?")[0].endswith(IMAGE_SUFFIXES)


def is_surely_an_image(value: Any) -> bool:
    """Return whether a value shows by itself that it is an image, whatever the name of its column."""
    if isinstance(value, str):
        return has_image_suffix(value) or value.startswith("data:image/") or _is_base64_image(value)
    if isinstance(value, dict):
        content = content_of(value)
        is_in_the_cache = isinstance(content, str) and Path(content) == cached_image_path(content[-64:])
        return is_in_the_cache or is_surely_an_image(content)
    return is_pil_image(value) or (isinstance(value, bytes | bytearray) and bool(_MAGIC.match(value)))


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")  # There can be no PIL image if Pillow has not been imported.
    return module is not None and isinstance(value, module.Image)


def image_as_json(value: Any) -> dict[str, str] | None:
    """Convert a PIL image, an image file's bytes or its `Path` to `{"path": ...}`. Return None for any other value.

    An image that is in memory is stored in the cache.
    """
    if isinstance(value, os.PathLike):
        return {"path": os.fspath(value)} if has_image_suffix(os.fspath(value)) else None
    if not is_surely_an_image(value):
        return None
    return {"path": str(stored_image(_bytes_of(value) if is_pil_image(value) else bytes(value)).path)}


def _parsed_cell(text: str) -> Any:
    """Parse a list or a dict that is written as JSON or as Python prints it. Other text is returned unchanged."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # pandas writes a list as a printed NumPy array, with no commas: ['a.png' 'b.png'].
        return ast.literal_eval(re.sub(r"(?<=\w')\s+(?='[^,\]}])|(?<=\})\n (?=\{)", ",", text))
    return text


def _is_base64_image(text: str) -> bool:
    start = _BASE64.match(text)
    return bool(start and _MAGIC.match(base64.b64decode(start[0])) and "." not in text)


def _decoded(text: str) -> bytes:
    """Return the bytes of a data URI or of bare base64 text."""
    header, _, body = text.partition(",") if text[:5].lower() == "data:" else (";base64", "", text)
    content = unquote_to_bytes(body)
    if not header.lower().endswith(";base64"):
        return content
    try:
        # This also reads the standard alphabet. The added padding is ignored if it is not needed.
        return base64.urlsafe_b64decode(content + b"==")
    except binascii.Error:
        raise ValueError("the embedded image is broken: it is not valid base64") from None


def _image_at_path(written: str, folder: Path | None, check: Callable[[Path], None] | None) -> ImageFile:
    if folder is None and not written.startswith(("/", "~")):
        raise MissingImage(f"the image {written!r:.200} has a relative path, and the data is in no local folder")
    base = (folder or Path()).absolute()
    for spelling in _spellings(written):
        # Unlike `Path`, `os.path` does not raise for an unknown user or for a name that is too long.
        path = base / os.path.expanduser(spelling)  # noqa: PTH111
        if check:
            check(path)
        if os.path.exists(path):  # noqa: PTH110
            return local_image(path)
    raise MissingImage(f"the image {base / written.strip()!s:.500} is missing")


def _spellings(path: str) -> Iterator[str]:
    """Yield a path as it is written, and then the other ways in which the file system may spell it."""
    yield path
    # A path from Windows has backslashes, and a typed path may have spaces around it.
    tidy = path.strip().replace("\\", "/")
    # macOS stores é as two code points (NFD), and most other systems as one (NFC), so try both. Encode the name as
    # UTF-8, because file names on disk are UTF-8 even if Python runs in an ASCII locale.
    for spelling in (tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)):
        yield os.fsdecode(spelling.encode(errors="replace"))


def _image_at_url(url: str, may_fetch: bool) -> ImageFile:
    from launcher.data.images.fetching import fetched_image, image_at, is_web_address

    if not is_web_address(url):
        raise ValueError(f"{image_at(url)} cannot be fetched: only HTTP and HTTPS are supported. Download it")
    if not may_fetch:
        raise ValueError(f"{image_at(url)} is a URL. To download the images into the cache, add data.fetch_images=true")
    return fetched_image(url)


def _bytes_of(image: Any) -> bytes:
    """Return the bytes of an image file for a PIL image.

    An image whose pixels have not been loaded cannot have been edited, so its original file is used. Any other image is
    converted to RGB and saved as a PNG file.
    """
    from launcher.data.images.decoding import as_rgb

    try:
        if getattr(image, "tile", None) and image.tell() == 0 and not image.decoderconfig:
            if image.fp is None or image.fp.closed:
                return Path(image.filename).read_bytes()
            image.fp.seek(0)
            return bytes(image.fp.read())
        content = io.BytesIO()
        as_rgb(image).save(content, "PNG", compress_level=1)
        return content.getvalue()
    except Exception as error:  # Pillow's decoders raise many classes of error for a damaged file.
        raise BrokenImage(f"the PIL image is broken: {first_line(error).rstrip('.')}") from None
