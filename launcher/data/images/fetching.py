"""Downloading an image from a URL. Each URL is downloaded once, and read from the cache from then on."""

import hashlib
import http.client
import re
import string
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from launcher.data.images.files import ImageFile, cache_draft, cached_image_path, embedded_image
from launcher.errors import first_line
from launcher.utils.places import cache_folder

MAX_DOWNLOAD_BYTES = 64 * 2**20
# A download fails if the server is silent for `_SILENT_SECONDS`, or has not finished after `_TOTAL_SECONDS`.
_SILENT_SECONDS = 20
_TOTAL_SECONDS = 120
_BLOCK_BYTES = 2**18
# A URL's hash picks one of these locks, so that two threads never download the same URL.
_LOCKS = [threading.Lock() for _ in range(256)]


def is_web_address(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def image_at(url: str) -> str:
    """Return "the image at URL" for an error message, without the URL's credentials and query, which may be secret."""
    return f"the image at {re.sub('(?<=://)[^/]*@', '', url).partition('?')[0]:.300}"


def fetched_image(url: str) -> ImageFile:
    """Return the image at an HTTP or HTTPS address. Raises ValueError if it cannot be fetched or is no image."""
    # This file holds the digest of the image that the URL gave.
    note = cache_folder() / "images" / "urls" / hashlib.sha256(url.encode()).hexdigest()
    with _LOCKS[hash(url) % len(_LOCKS)]:
        with suppress(OSError, ValueError):
            digest = note.read_text()
            if cached_image_path(digest).is_file():
                return ImageFile(digest, cached_image_path(digest))
        image = embedded_image(_download(url), image_at(url))
        with cache_draft(note) as draft:
            draft.write_text(image.digest)
    return image


class _OnlyWebRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, file: Any, code: int, message: str, headers: Any, url: str) -> Any:
        if not is_web_address(url):
            file.close()
            raise ValueError("it redirects to an address that is not HTTP or HTTPS")
        return super().redirect_request(request, file, code, message, headers, url)


def _download(url: str) -> bytes:
    deadline = time.monotonic() + _TOTAL_SECONDS
    content = bytearray()
    try:
        if re.match("[^/]*//[^/]*@", url):
            raise ValueError("a user name or password in a URL is not supported")
        request = urllib.request.Request(quote(url, safe=string.punctuation), headers={"User-Agent": "shardfit"})
        with urllib.request.build_opener(_OnlyWebRedirects).open(request, timeout=_SILENT_SECONDS) as response:
            while block := response.read1(_BLOCK_BYTES):
                content += block
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES // 2**20} MiB")
                if time.monotonic() > deadline:
                    raise ValueError(f"it takes longer than the limit of {_TOTAL_SECONDS} seconds")
            if response.length:  # The number of bytes that the server announced and did not send.
                raise ValueError("the connection closed before the end of the image")
        return bytes(content)
    except urllib.error.HTTPError as error:
        error.close()
        reason = f"the server answered {error.code} {error.reason}"
    except urllib.error.URLError as error:
        reason = str(error.reason)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = first_line(error)
    raise ValueError(f"{image_at(url)} cannot be fetched: {reason}")
