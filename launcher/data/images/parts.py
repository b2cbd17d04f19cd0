"""Reading the images in a chat message.

An image is either a part of the message's `content`, in OpenAI's, Anthropic's, TRL's or LLaMA-Factory's format, or
an entry in a separate list in the message, as in `{"content": ..., "images": [...]}`.
"""

import re
from dataclasses import dataclass
from typing import Any

from launcher.data.images.files import IMAGE_MARK, PLACEHOLDER
from launcher.data.images.values import content_of, is_empty

STRAY_MARK = "its text holds the noncharacter U+FDD1, which a row with images must not. Remove that character"
_PART_TYPES = ("image", "image_url", "input_image")
# The keys of an image part that neither hold the image nor refer to it.
_OTHER_KEYS = ("type", "text", "index", "detail", "cache_control")


@dataclass(frozen=True)
class OpenPlace:
    """A place in a message that an image from the row's image column will fill.

    It is written as `<image>` in the text, or as a content part that holds no image, such as `{"type": "image"}`.
    """

    # Which of the column's images it takes, if the part says so, as in {"type": "image", "index": 0}.
    index: int | None = None


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def image_of_part(part: dict[str, Any], field: str) -> Any:
    """Return the path, URL or bytes that an image part holds, or an `OpenPlace` if it holds none."""
    content = content_of(part)
    if content is None and not is_empty(part.get("value")):  # LLaMA-Factory v1 holds every part's content in `value`.
        content = part["value"]
    if content is not None and content != PLACEHOLDER:
        return content
    unknown = [key for key, value in part.items() if key not in _OTHER_KEYS and not is_empty(value)]
    if unknown and content is None:
        raise ValueError(f"{field} has an image part with {unknown[0]!r:.40}. Give the image under image, path or url")
    index = part.get("index")
    return OpenPlace(index if type(index) is int else None)


def with_placeholders_marked(content: str, images: list[Any]) -> tuple[str, list[Any]]:
    """Replace each `<image>` in a turn's content with `IMAGE_MARK`.

    `images` has an entry for each mark that is already in `content`. Returns the new content, and that list with an
    `OpenPlace` added for each new mark, in the order of the text.
    """
    if content.count(IMAGE_MARK) != len(images):
        raise ValueError(STRAY_MARK)
    given = iter(images)
    found = re.findall(f"{IMAGE_MARK}|{PLACEHOLDER}", content)
    places = [next(given) if place == IMAGE_MARK else OpenPlace() for place in found]
    return content.replace(PLACEHOLDER, IMAGE_MARK), places


def with_own_images(content: str, images: list[Any], own: list[Any], field: str) -> tuple[str, list[Any]]:
    """Insert the images `own`, which a message lists separately, as in `{"content": ..., "images": [...]}`.

    They fill the message's `<image>` placeholders and empty image parts, in order. If it has neither, they go before
    its text. If its parts hold images and leave no place open, `own` must repeat those images, which are used once.
    `content`, `images` and the result are as in `with_placeholders_marked`.
    """
    content, places = with_placeholders_marked(content, images)
    open_places = sum(isinstance(place, OpenPlace) for place in places)
    if not places:
        return IMAGE_MARK * len(own) + content, own
    if not open_places:
        if list(map(_unwrapped, own)) != list(map(_unwrapped, places)):
            raise ValueError(f"{field} has images in its parts, and lists others beside them. Give each image once")
        return content, places
    if open_places != len(own):
        raise ValueError(f"{field} has {open_places} placeholders for images and lists {len(own)}; they should match")
    remaining = iter(own)
    return content, [next(remaining) if isinstance(place, OpenPlace) else place for place in places]


def _unwrapped(image: Any) -> Any:
    """Return an image's path, URL or bytes without any dicts around it, such as `{"url": ...}`."""
    return _unwrapped(content_of(image)) if isinstance(image, dict) else image
