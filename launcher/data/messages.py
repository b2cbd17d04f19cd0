"""Parsing chat turns in OpenAI's and ShareGPT's formats into messages for a chat template.

The functions here raise ValueError for bad input.
"""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from launcher.data.content_blocks import as_openai_turns
from launcher.data.images.files import IMAGE_MARK
from launcher.data.images.parts import image_of_part, is_image_part, with_own_images
from launcher.data.images.values import image_as_json, listed_images

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
MEDIA_NAME = re.compile(r"(image|video|audio)(s|_urls?|_paths?)?", re.IGNORECASE)
_LONGEST_LITERAL = 2**23
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "tool_plan")

Message = dict[str, Any]


class WrittenNumber(float):
    """A float from JSON that keeps its original text, so that an answer of 2.50 is not trained on as 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def media_fields(fields: dict[str, Any]) -> list[str]:
    """List the non-empty fields whose names say that they hold an image, a video or audio."""
    return [name for name, value in fields.items() if MEDIA_NAME.fullmatch(str(name)) and value]


def as_text(value: Any, field: str) -> str:
    """Convert a string or a number to text. Any other value raises a ValueError that refers to the value as `field`."""
    if isinstance(value, WrittenNumber):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{field} should be text in quotes, not {value!r:.40}")
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{field} holds half of a surrogate pair at character {error.start}") from None
    return value


def structured(value: Any, field: str) -> Any:
    """Parse a list or a dict that is stored as a string, for example in a CSV cell.

    The string may be JSON or a Python literal. A value that is not a string is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= _LONGEST_LITERAL:
        # When pandas converts Parquet to CSV, it writes a list of dicts as a printed NumPy array, which has no commas
        # between the dicts. So also try to parse the text with those commas added.
        for text in (value, re.sub(r"\}\n \{", "},{", value)):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(ast.literal_eval(text.strip())))
    raise ValueError(f"{field} should be JSON, not {value!r:.40}")


def as_json_value(value: Any) -> Any:
    """Convert a value that `json.dumps` cannot serialise.

    An array becomes a list, and an image becomes `{"path": its file}`. Anything else, such as a sound, becomes
    `{"python": its class name}`. The class name is wrapped in a dict so that it is never mistaken for text to train on.
    """
    return value.tolist() if hasattr(value, "tolist") else image_as_json(value) or {"python": type(value).__name__}


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def without_nulls(value: Any) -> Any:
    """Remove dict entries whose value is None or NaN, recursively.

    Arrow gives all the dicts in a column the same keys, and fills in a null wherever a dict lacked a key.
    """
    if isinstance(value, dict):
        return {key: without_nulls(child) for key, child in value.items() if child is not None and not is_nan(child)}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(without_nulls, value))
    return value


def are_turns(value: Any) -> bool:
    """Return whether a value holds chat turns, either as a list or as a string that parses as a list of turns."""
    if not isinstance(value, str) or not _TURNS_AS_TEXT.match(value):
        return isinstance(value, list)
    try:
        return bool(parse_messages(value, ""))
    except ValueError:
        return False


def reply_turns(value: Any, field: str) -> Any:
    """Return the chosen or rejected reply of a preference pair as a list of chat turns.

    The turns keep their original keys, such as ShareGPT's `from` and `value`. Plain text is returned unchanged.
    """
    if isinstance(value, dict):
        return [value]
    if are_turns(value):
        return structured(value, field)
    if isinstance(value, str) and value.lstrip().startswith("{") and are_turns(f"[{value}]"):
        return structured(f"[{value}]", field)
    return value


def opens_with_a_question(turns: list[Any]) -> bool:
    """Return whether the first turn has a known role other than the assistant's."""
    first = turns[0] if turns and isinstance(turns[0], dict) else {}
    return _ROLES.get(str(first.get("role") or first.get("from")).strip().lower(), "assistant") != "assistant"


def parse_messages(value: Any, field: str) -> list[Message]:
    """Parse a list of chat turns into messages for a chat template.

    Each tool call gets an extra key, `written`. It holds the call's arguments as the original string, or None if the
    arguments were not a string.

    A turn with images has `IMAGE_MARK` in its content for each, and an extra key, `images`. That key lists the images
    as the data gives them, and `RowImages.place_in_turns` removes it.
    """
    turns = structured(value, field)
    if not isinstance(turns, list) or not turns:
        raise ValueError(f'{field} should be a list such as [{{"role": "user", "content": "..."}}]')
    messages: list[Message] = []
    for index, written in enumerate(turns):
        for turn in as_openai_turns(written, messages):
            message = _message(turn, f"{field}[{index}]")
            # ms-swift writes each tool call as a separate turn, so merge the call into the preceding assistant's turn.
            if turn.get("role") == "tool_call" and messages and messages[-1]["role"] == "assistant":
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            else:
                messages.append(message)
    return messages


def text_of_parts(value: Any, field: str) -> str:
    """Return the text of a value that is either a string or a list of text parts, as in Anthropic's system prompts."""
    return "".join(_part(part, field) for part in value) if isinstance(value, list) else as_text(value, field)


def _message(turn: Any, field: str) -> dict[str, Any]:
    message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role_key, content_key = ("from", "value") if "from" in message and "role" not in message else ("role", "content")
    written = str(message.pop(role_key, "")).strip().lower()
    content = message.pop(content_key, None)
    if written not in _ROLES:
        raise ValueError(f"{field} needs a role, such as system, user, assistant or tool; it is {turn!r:.60}")
    own_images = _pop_own_images(message, field)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if written in ("function_call", "tool_call"):
        calls, content = content, ""
    if calls:
        calls = structured(calls, f"{field}.tool_calls")
        message["tool_calls"] = [_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]
    content_field = f"{field}.{content_key}"
    images = []
    if isinstance(content, list):
        # LLaMA-Factory v1 holds each part's content in `value`, and the turn's weight in `loss_weight`.
        if "loss_weight" in message and any(isinstance(part, dict) and "value" in part for part in content):
            message["weight"] = message.pop("loss_weight")
        images = [image_of_part(part, content_field) for part in content if is_image_part(part)]
        content = "".join(IMAGE_MARK if is_image_part(part) else _part(part, content_field) for part in content)
    text = as_text("" if (calls or own_images) and content is None else content, content_field)
    if own_images:
        text, images = with_own_images(text, images, own_images, field)
    if images:
        message["images"] = images
    return {"role": _ROLES[written], "content": text, **message}


def _pop_own_images(message: Message, field: str) -> list[Any]:
    """Remove and return the images that a turn lists beside its content. Raises ValueError for video or audio."""
    images = []
    for name in media_fields(message):
        if not name.lower().startswith("image"):
            raise ValueError(f"{field} holds {name}, and only text and images can be trained on")
        images += listed_images(message.pop(name))
    return images


def _part(part: Any, field: str) -> str:
    if not isinstance(part, dict) or part.get("type") not in ("text", "input_text", "output_text"):
        kind = part.get("type") if isinstance(part, dict) else None
        held = f"a part of type {kind!r:.40}" if kind else f"{part!r:.40}"
        if is_image_part(part):
            raise ValueError(f"{field} holds {held}. Move the image into a turn")
        raise ValueError(f"{field} holds {held}, and only text and images can be trained on")
    key = "value" if part.get("text") is None and "value" in part else "text"
    return as_text(part.get(key), f"{field}.{key}")


def _call(call: Any, field: str) -> dict[str, Any]:
    """Convert a tool call to OpenAI's layout, with its arguments parsed into an object.

    OpenAI stores the arguments as a JSON string. Left unparsed, that string would be JSON-encoded again by the
    template.
    """
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{field} has a tool call with no function's name: {call!r:.60}")
    arguments = written = function.get("arguments") or {}
    try:
        arguments = structured(written, field)
    except ValueError:
        # The arguments are not JSON. They may be source code, which some templates accept, so keep them as a string.
        as_text(written, f"the arguments in {field}")
    identity = {"id": call["id"]} if call.get("id") else {}
    parsed = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return identity | parsed | {"written": written if isinstance(written, str) else None}
