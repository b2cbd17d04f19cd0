"""Decoding an image file to the RGB pixels that a person would see.

The functions here raise ValueError with a clause such as "the image /a/b.png is broken: ...". The caller puts the data
file and line in front of it.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image, UnidentifiedImageError

from launcher.errors import first_line

# The most pixels that an image may have. An image of this size takes 320 MB once it is decoded.
MAX_PIXELS = 80_000_000
# The formats that are read. Pillow knows more, but decodes some of them, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# Maps each value of EXIF's orientation tag to the operation that puts the image upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IN_16_BITS = 65535
# `warnings.catch_warnings` is not safe in several threads at once.
_CHANGING_WARNINGS = threading.Lock()


class _Refused(ValueError):
    """An image that is valid but is not read. The message continues a sentence that begins with the image's name."""


def decode_image(path: Path) -> Image.Image:
    """Return an image file's pixels as upright 8-bit RGB. An animation gives its first frame."""
    with _opened(path, f"the image {path}") as image:
        return as_rgb(image)


def check_header(file: Path | IO[bytes], name: str) -> None:
    """Raise ValueError if a file's header shows that it is no image, or is too large. No pixels are decoded.

    `name` is what an error calls the file, such as "the image /a/b.png".
    """
    # Pillow warns about a very large image, which is refused here in any case.
    with _CHANGING_WARNINGS, warnings.catch_warnings(action="ignore"), _opened(file, name):
        pass


def as_rgb(image: Image.Image) -> Image.Image:
    """Return a copy of an image in 8-bit RGB, turned as its EXIF data says, with any transparency put on white."""
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
    image.info = {}  # Without its EXIF data, the image cannot be turned a second time.
    return image


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of 16-bit, 32-bit or floating-point values to 8 bits.

    In a 16-bit image, white is 65,535. The other types have no fixed white, so white is taken to be the lowest of 1
    (for floats only), 255 and 65,535 that no pixel exceeds. If a pixel is negative or above 65,535, the darkest pixel
    becomes black and the brightest becomes white.
    """
    import numpy as np

    pixels = np.asarray(image, dtype=np.float32)  # [height, width]
    finite = pixels[np.isfinite(pixels)]
    black, white = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
    usual_whites: tuple[int, ...] = (1, 255, _WHITE_IN_16_BITS) if image.mode == "F" else (255, _WHITE_IN_16_BITS)
    # Pillow opens a 16-bit PGM file in its mode for 32-bit integers.
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        usual_whites = (_WHITE_IN_16_BITS,)
    if black >= 0 and white <= usual_whites[-1]:
        black, white = 0, next(usual for usual in usual_whites if white <= usual)
    scaled = np.nan_to_num((pixels - black) * (255 / ((white - black) or 1))).clip(0, 255)
    if "transparency" in image.info:  # A PNG file may name one grey value that is transparent.
        scaled[pixels == image.info["transparency"]] = 255
    return Image.fromarray(scaled.round().astype(np.uint8))


@contextmanager
def _opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    """Open an image and check its header. Any failure, also inside the block, becomes a ValueError about `name`."""
    too_large = f"the limit is {MAX_PIXELS:,} pixels. Scale it down"
    try:
        with Image.open(file, formats=_available_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _Refused(f"is too large: it has {image.width:,} x {image.height:,} pixels, and {too_large}")
            if image.format == "TIFF" and _has_several_pages(image):
                raise _Refused("has several pages. Save each page as an image, and list them all")
            yield image
    except _Refused as error:
        raise ValueError(f"{name} {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{name} is too large: {too_large}") from None
    except FileNotFoundError:
        raise ValueError(f"{name} is missing") from None
    except UnidentifiedImageError:
        formats = ", ".join(_available_formats())
        raise ValueError(f"{name} is broken, or is in none of the formats that are read: {formats}") from None
    except Exception as error:  # Pillow's decoders raise many classes of error for a damaged file.
        if isinstance(error, PermissionError | IsADirectoryError):
            raise ValueError(f"{name} cannot be read: {error.strerror}") from None
        raise ValueError(f"{name} is broken: {first_line(error).rstrip('.')}") from None


@cache
def _available_formats() -> tuple[str, ...]:
    known = set(Image.registered_extensions().values())
    return tuple(name for name in _FORMATS if name in known)


def _has_several_pages(tiff: Any) -> bool:
    """Return whether a TIFF file has a second page. A thumbnail of the first page does not count."""
    if not tiff.is_animated:
        return False
    tiff.seek(1)
    is_thumbnail = tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
    tiff.seek(0)
    return not is_thumbnail
