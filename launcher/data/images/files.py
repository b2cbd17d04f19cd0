"""An image that an example refers to, and the character that stands for it in the example's text.

Every image is a local file. An image that the data embeds or links to is stored in the cache, under the hash of its
bytes. Pillow is imported only once there is an image, so that reading text does not wait for it.
"""

import hashlib
import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from launcher.data.images.digests import known_digest, remember_digest
from launcher.errors import BadInput
from launcher.utils.disk import drafted_file
from launcher.utils.places import cache_folder

# Stands for an image in the text of a parsed example. It is a Unicode noncharacter, which is not meant for text. If an
# example without images holds this character all the same, it is ordinary text there.
IMAGE_MARK = "\ufdd1"
# What users write in their text to say where an image stands.
PLACEHOLDER = "<image>"
# The suffixes by which a name is recognised as an image's. A file's format is always detected from its content.
IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".jp2", ".ppm",
    ".pgm",
)  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ImageFile:
    """One image. Two images are equal if their files have the same bytes."""

    digest: str  # The SHA-256 of the file, in hexadecimal.
    # The user's own file. For an image that the data embeds or links to, this is a copy in the cache.
    path: Path = field(compare=False)


def local_image(path: Path) -> ImageFile:
    """Check an image file's header and hash its bytes. Raises ValueError if the file cannot be used."""
    name = f"the image {path}"
    try:
        status = path.stat()
        if digest := known_digest(path, status):
            return ImageFile(digest, path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{name} is not a file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its repository")
            _check_header(file, name)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}") from None
    remember_digest(path, status, digest)
    return ImageFile(digest, path)


def embedded_image(content: bytes, name: str) -> ImageFile:
    """Check the header of an image that is given as bytes, and store it. `name` is what an error calls the image."""
    _check_header(io.BytesIO(content), name)
    return stored_image(content)


def _check_header(file: IO[bytes], name: str) -> None:
    from launcher.data.images.decoding import check_header

    check_header(file, name)


def stored_image(content: bytes) -> ImageFile:
    """Write an image file's bytes to the cache, unless they are already there."""
    digest = hashlib.sha256(content).hexdigest()
    path = cached_image_path(digest)
    if not path.is_file() or path.stat().st_size != len(content):
        with cache_draft(path) as draft:
            draft.write_bytes(content)
    return ImageFile(digest, path)


def cached_image_path(digest: str) -> Path:
    return cache_folder() / "images" / digest[:2] / digest


@contextmanager
def cache_draft(path: Path) -> Iterator[Path]:
    """Yield a temporary file that becomes the cache's file `path` once it is written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafted_file(path, is_durable=False) as draft:
            yield draft
    except OSError as error:
        raise BadInput(
            f"cannot write to {path.parent}: {error.strerror}. Set SHARDFIT_CACHE to another folder."
        ) from None
