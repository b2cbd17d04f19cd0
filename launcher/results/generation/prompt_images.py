"""Putting images into prompts, and showing such prompts to people."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.data.examples import Conversation
from launcher.data.images.files import IMAGE_MARK, ImageFile
from launcher.data.images.placing import RowImages
from launcher.data.images.values import image_file
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection, Source


def checked_images(given: Any, data: DataSection) -> list[ImageFile]:
    """Check the images of `--image`. From Python, `given` is one image or a list: paths, bytes or PIL images."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray | dict)
    try:
        return [image_file(value, Path(), data.fetch_images) for value in (given if is_several else [given])]
    except ValueError as error:
        raise BadInput(f"{error}.") from None


def callers_images(listed: Sequence[ImageFile] = (), fetch_images: bool = False) -> RowImages:
    """Return the `RowImages` for a prompt that is passed directly, and not read from a file.

    A relative image path in the prompt is resolved against the working directory.
    """
    source = Source(path=str(Path.cwd()), format="auto", split="train", image_dir=".", fetch_images=fetch_images)
    return RowImages(list(listed), Record({}, ".", 0), source)


def with_images(prompt: str | Conversation, images: RowImages) -> str | Conversation:
    """Place images in a prompt as in a row of training data: at each `<image>`, or else before the user's first text.

    Raises ValueError if the prompt has placeholders, but not one for each image.
    """
    conversation = Conversation([{"role": "user", "content": prompt}], None, []) if isinstance(prompt, str) else prompt
    messages = [dict(message) for message in conversation.messages]
    placed = images.place_in_turns(messages)
    return replace(conversation, messages=messages, images=placed) if placed else prompt


def images_of(prompt: str | Conversation) -> tuple[ImageFile, ...]:
    return () if isinstance(prompt, str) else prompt.images


def with_images_written_as(conversation: Conversation, texts: Iterable[str]) -> Conversation:
    """Return a text-only conversation in which each image is replaced by the next of `texts`."""
    remaining = iter(texts)
    messages = [
        message | {"content": re.sub(IMAGE_MARK, lambda _: next(remaining), message["content"])}
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages, images=())


def with_images_named(prompt: str | Conversation) -> str | Conversation:
    """Return a prompt as people see it, with a text such as `<image cat.png>` in place of each image."""
    if isinstance(prompt, str) or not prompt.images:
        return prompt
    # An image that the data embeds is stored under its digest, whose first characters are enough to tell it apart.
    names = [image.digest[:8] if image.path.name == image.digest else image.path.name for image in prompt.images]
    return with_images_written_as(prompt, (f"<image {name}>" for name in names))
