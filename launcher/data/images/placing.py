"""Putting a row's images at their places in its text.

A *place* is an `<image>` placeholder or an image part of a turn. A part may hold its own image. The other places are
*open*, and take the images of the row's image column in order. The functions here raise ValueError for bad input.
"""

from dataclasses import dataclass
from typing import Any

from launcher.data.images.columns import read_images
from launcher.data.images.files import IMAGE_MARK, PLACEHOLDER, ImageFile
from launcher.data.images.parts import STRAY_MARK, OpenPlace, with_placeholders_marked
from launcher.data.images.values import listed_images
from launcher.data.messages import Message
from launcher.data.readers.record import Record
from launcher.recipe.schema import Source
from launcher.utils.units import counted


@dataclass(frozen=True)
class RowImages:
    """The images of one data row. `listed` holds those from its image columns, and `record` is the row itself."""

    listed: list[ImageFile]
    record: Record
    source: Source

    @classmethod
    def of(cls, record: Record, source: Source, columns: list[str]) -> "RowImages":
        listed = []
        for column in columns:
            listed += read_images(listed_images(record.fields[column]), record, source, column)
        return cls(listed, record, source)

    def place_in_text(self, text: str) -> str:
        """Return `text` with each `<image>` replaced by `IMAGE_MARK`, the character that stands for an image."""
        check_no_mark(text)
        self._check_count(text.count(PLACEHOLDER))
        return text.replace(PLACEHOLDER, IMAGE_MARK)

    def place_in_turns(self, messages: list[Message]) -> tuple[ImageFile, ...]:
        """Put `IMAGE_MARK` into `messages` wherever an image stands, and return one image for each mark.

        `messages` come from `parse_messages`, and are changed in place. If they have no place for the row's images, the
        images go at the start of the first user turn, which is added if there is none. If the row has no images at all,
        a placeholder stays as text.
        """
        if not self.listed and not any(message.get("images") for message in messages):
            return ()
        places = []
        indices_by_turn = []
        for message in messages:
            images = message.pop("images", None) or []
            message["content"], own_places = with_placeholders_marked(message["content"], images)
            places += own_places
            indices_by_turn.append([place.index for place in own_places if isinstance(place, OpenPlace)])
            check_no_mark([value for key, value in message.items() if key != "content"])
        if not places:
            question = _first_user_turn(messages)
            question["content"] = IMAGE_MARK * len(self.listed) + question["content"]
            return tuple(self.listed)
        open_places = [place for place in places if isinstance(place, OpenPlace)]
        own = [place for place in places if not isinstance(place, OpenPlace)]
        own_images = read_images(own, self.record, self.source, None)
        # Some data sets store each image twice: inside a message, and again in an image column. Use it only once.
        if not open_places and self.listed == own_images:
            return tuple(own_images)
        self._check_count(len(open_places))
        from_column = (self.listed[index] for index in _image_order(indices_by_turn))
        from_parts = iter(own_images)
        return tuple(next(from_column if isinstance(place, OpenPlace) else from_parts) for place in places)

    def _check_count(self, open_places: int) -> None:
        if open_places != len(self.listed):
            raise ValueError(count_mismatch(open_places, len(self.listed)))


def _image_order(indices_by_turn: list[list[int | None]]) -> list[int]:
    """Return the position in the row's list of images that each open place takes.

    A place may name its image, as in {"type": "image", "index": 0}. A place that does not has the index None, and takes
    the image at its own position. The indices may count through the row from 0 or from 1, or from 0 in each turn.
    """
    indices = [index for turn in indices_by_turn for index in turn]
    for groups, first in (([indices], 0), (indices_by_turn, 0), ([indices], 1)):
        order: list[int] = []
        for group in groups:
            positions = [at if index is None else index - first for at, index in enumerate(group)]
            if sorted(positions) != [*range(len(group))]:
                break
            order += [len(order) + position for position in positions]
        else:
            return order
    raise ValueError(
        f"its image parts have the indices {indices!s:.100}, which do not name each image once. Number the images "
        "from 0, through the row or in each turn"
    )


def count_mismatch(open_places: int, images: int) -> str:
    return (
        f"it has {counted(open_places, 'placeholder')} and {counted(images, 'image')} to put there. Give one image for "
        f"each {PLACEHOLDER} and for each image part without content"
    )


def check_no_mark(value: Any) -> None:
    """Raise ValueError if any text in `value` holds the character that stands for an image."""
    if isinstance(value, str) and IMAGE_MARK in value:
        raise ValueError(STRAY_MARK)
    if isinstance(value, dict | list):
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            check_no_mark(child)


def _first_user_turn(messages: list[Message]) -> Message:
    """Return the first user turn. If there is none, add an empty one after any system turns."""
    roles = [message["role"] for message in messages]
    if "user" in roles:
        return messages[roles.index("user")]
    index = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    messages.insert(index, {"role": "user", "content": ""})
    return messages[index]
