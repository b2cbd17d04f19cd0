"""Converting a conversation to OpenAI's chat format, and a server's answer to a `Reply`."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from launcher.data.examples import Conversation
from launcher.data.images.files import IMAGE_MARK, ImageFile
from launcher.data.messages import Message
from launcher.errors import BadInput
from launcher.results.generation.decoding import Reply
from launcher.results.generation.json_lines import data_url


def request_messages(conversation: Conversation) -> list[Message]:
    """Return a conversation's messages with each image as a data URL, and with an id for each tool call."""
    images = iter(conversation.images)
    messages = []
    call_count = 0
    unanswered: list[str] = []
    for message in map(dict, conversation.messages):
        if conversation.images and IMAGE_MARK in message["content"]:
            message["content"] = list(_parts(message["content"], images))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_request_call(call, number) for number, call in enumerate(calls, call_count)]
            call_count += len(calls)
            unanswered = [call["id"] for call in message["tool_calls"]]
        if message["role"] == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [identity for identity in unanswered if identity != answered]
        messages.append(message)
    return messages


def _request_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    function = {"name": call["function"]["name"], "arguments": arguments}
    # Mistral's templates require an id of nine letters and digits.
    return {"id": call.get("id") or f"call{number:05}", "type": "function", "function": function}


def _parts(content: str, images: Iterator[ImageFile]) -> Iterator[dict[str, Any]]:
    for index, text in enumerate(content.split(IMAGE_MARK)):
        if index:
            yield {"type": "image_url", "image_url": {"url": _image_url(next(images))}}
        if text:
            yield {"type": "text", "text": text}


def _image_url(image: ImageFile) -> str:
    """Return the pixels that training would see, upright and without transparency, in a format that servers read."""
    from PIL import ExifTags, Image

    from launcher.data.images.decoding import decode_image

    try:
        pixels = decode_image(image.path)
    except ValueError as error:
        raise BadInput(f"{error}.") from None
    with Image.open(image.path) as file:
        is_upright = file.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if file.format == "JPEG" and file.mode == "RGB" and is_upright:  # As a PNG, a photo is ten times as large.
            return data_url(image.path.read_bytes(), "image/jpeg")
    content = io.BytesIO()
    pixels.save(content, "PNG")
    return data_url(content.getvalue(), "image/png")


def reply_in(answer: Any) -> Reply:
    """Return the reply in a server's answer. Raises ValueError if the answer has none.

    A server takes reasoning and tool calls out of the text, and `Reply.message` has them in that form. `Reply.text`
    has them again, in `<think>` and `<tool_call>` tags, so that the text is the whole reply. Servers give no token ids.
    """
    try:
        choice = answer["choices"][0]
        is_cut = choice.get("finish_reason") in ("length", "content_filter", "abort", "error")
        if "message" not in choice:
            return Reply("" + choice["text"], tokens=[], is_cut=is_cut, raw=choice["text"])
        message = _reply_message(choice["message"])
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
        if reasoning := message.get("reasoning_content"):
            ending = "" if is_cut and not text else f"\n</think>\n\n{text}"
            text = f"<think>\n{reasoning.strip()}{ending}"
    except (LookupError, TypeError, AttributeError):
        raise ValueError("it holds no reply") from None
    return Reply(text, tokens=[], is_cut=is_cut, raw=text, message=message)


def _reply_message(given: dict[str, Any]) -> Message:
    message: Message = {"role": "assistant", "content": given.get("content") or given.get("refusal") or ""}
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = reasoning
    for call in given.get("tool_calls") or ():
        arguments: Any = call["function"].get("arguments") or {}
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        function = {"name": call["function"]["name"], "arguments": arguments}
        message.setdefault("tool_calls", []).append({"type": "function", "function": function})
    return message
