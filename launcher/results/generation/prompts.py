"""What a prompt is, and checking the prompts that a caller passes."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from launcher.data.data_frames import is_pandas
from launcher.data.examples import Conversation
from launcher.data.images.files import IMAGE_MARK, PLACEHOLDER, ImageFile
from launcher.data.images.placing import RowImages
from launcher.data.messages import Message, are_turns, as_text, parse_messages
from launcher.errors import BadInput
from launcher.results.generation.prompt_images import (
    callers_images,
    with_images,
    with_images_named,
    with_images_written_as,
)

# A prompt is either the text of one user message, or a conversation (with any tools and images) to be continued.
Prompt = str | Conversation


def checked_prompts(given: Iterable[Any], images: Sequence[ImageFile] = (), fetch_images: bool = False) -> list[Prompt]:
    """Validate the prompts passed to the Python API. A bare string or a list of messages counts as a single prompt.

    Every prompt gets all of `images`. A message may also hold its own images. Those may be given as URLs only if
    `fetch_images` is true.
    """
    if is_pandas(given, "DataFrame"):  # Iterating over one gives its columns' names, which would be taken for prompts.
        raise BadInput('prompts should be one column of a DataFrame, as in frame["question"], and not all of it.')
    prompts = [given] if isinstance(given, str) else list(given)
    if prompts and isinstance(prompts[0], dict):
        prompts = [prompts]
    shared = callers_images(images, fetch_images)
    checked = []
    for index, prompt in enumerate(prompts):
        try:
            if isinstance(prompt, Conversation) and prompt.images and images:
                raise ValueError("it already has images of its own, so leave --image out")
            if isinstance(prompt, str | Conversation):
                checked.append(with_images(prompt, shared))
            else:
                checked.append(as_prompt(prompt, f"prompts[{index}]", shared))
        except ValueError as error:
            raise BadInput(f"prompt {index + 1}: {error}.") from None
    return checked


def as_prompt(value: Any, field: str, images: RowImages) -> Prompt:
    """Turn a text or a list of turns into a prompt. A ValueError refers to the value as `field`."""
    if not are_turns(value):
        return with_images(as_text(value, field), images)
    messages = parse_messages(value, field)
    written = [call.pop("written") for message in messages for call in message.get("tool_calls", ())]
    placed = images.place_in_turns(messages)
    return before_the_reply(Conversation(messages, None, [], written, images=placed))


def before_the_reply(conversation: Conversation) -> Prompt:
    """Turn a conversation into a prompt, by dropping its last message if that is from the assistant.

    If only a single user message remains and there are no tools or images, return that message's text as a string.
    """
    messages = conversation.messages[:-1] if conversation.messages[-1]["role"] == "assistant" else conversation.messages
    images = conversation.images[: sum(message["content"].count(IMAGE_MARK) for message in messages)]
    prompt = replace(conversation, messages=messages, replies=[], images=images)
    if not messages or (is_one_question(prompt) and not images):
        return messages[0]["content"] if messages and messages[0]["content"].strip() else ""
    return prompt


def is_one_question(conversation: Conversation) -> bool:
    return not conversation.tools and [message["role"] for message in conversation.messages] == ["user"]


def as_plain(prompt: Prompt) -> str | list[Message]:
    """Return a prompt's text or its messages, with `<image>` in place of each image."""
    if isinstance(prompt, str):
        return prompt
    if prompt.images:
        prompt = with_images_written_as(prompt, itertools.repeat(PLACEHOLDER))
    return prompt.messages[0]["content"] if is_one_question(prompt) else prompt.messages


def as_shown(prompt: Prompt) -> str | list[Message]:
    """Return a prompt for people to read: like `as_plain`, but with each image's name in its place."""
    return as_plain(with_images_named(prompt))
