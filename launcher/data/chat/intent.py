"""Applying the per-turn flags that mask a reply, and removing the nulls that Arrow adds to tools and tool calls."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.data.examples import Conversation
from launcher.data.messages import Message, without_nulls

# The keys that other trainers use to keep a turn out of the loss, each with the value that does so.
_MASKING = dict.fromkeys(("loss", "train", "training", "step_loss_mask", "weight", "label"), False) | {"masked": True}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# The keys of a JSON schema whose value may really be null.
_MAY_BE_NULL = ("default", "const", "example")


def as_meant(conversation: Conversation, notes: set[str]) -> Conversation:
    """Return the conversation with masked replies as context only, and without Arrow's nulls. May add to `notes`."""
    masked = set()
    messages = []
    for turn, message in enumerate(conversation.messages):
        flags = {key: _TRUTH.get(str(message[key]).lower()) for key in _MASKING if key in message}
        is_reply = message["role"] == "assistant"
        # A flag that asks to train on a user's or tool's turn is kept, so that it is reported as an unread key.
        understood = [key for key, flag in flags.items() if flag == _MASKING[key] or (is_reply and flag is not None)]
        if any(flags[key] == _MASKING[key] for key in understood):
            masked.add(turn)
        messages.append({key: value for key, value in message.items() if key not in understood} if flags else message)
    replies = [turn for turn in conversation.replies if turn not in masked]
    return _unpadded(replace(conversation, messages=messages, replies=replies), notes)


def _unpadded(conversation: Conversation, notes: set[str]) -> Conversation:
    """Remove all nulls from tools and calls, if any null is one that only Arrow's padding would have put there."""
    calls = [call["function"] for message in conversation.messages for call in message.get("tool_calls", ())]
    written = conversation.written_arguments or [None] * len(calls)
    objects = [call for call, text in zip(calls, written, strict=True) if text is None]
    with_nulls = [call for call in objects if any(_null_keys(call["arguments"]))]
    tools = [tool["function"] for tool in conversation.tools or [] if isinstance(tool["function"], dict)]
    schemas = {str(tool.get("name")): _properties(tool) for tool in tools}
    is_padded = any(key not in _MAY_BE_NULL for key in _null_keys(conversation.tools)) or any(
        value is None and not _admits_null(schemas[call["name"]].get(key))
        for call in with_nulls
        if call["name"] in schemas and isinstance(call["arguments"], dict)
        for key, value in call["arguments"].items()
    )
    if not is_padded:
        if any(call["name"] not in schemas for call in with_nulls):
            notes.add("null argument")
        return conversation
    notes.add("padded")
    padded = set(map(id, objects))

    def cleaned(message: Message) -> Message:
        calls = [without_nulls(call) if id(call["function"]) in padded else call for call in message["tool_calls"]]
        return message | {"tool_calls": calls}

    messages = [cleaned(message) if "tool_calls" in message else message for message in conversation.messages]
    return replace(conversation, messages=messages, tools=without_nulls(conversation.tools))


def _null_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key, child in value.items() if child is None)
        for child in value.values():
            yield from _null_keys(child)
    elif isinstance(value, list):
        for child in value:
            yield from _null_keys(child)


def _properties(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = tool.get("parameters")
    properties = parameters.get("properties", parameters) if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def _admits_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    has_no_type = not schema.keys() & {"type", "anyOf", "oneOf"}
    return has_no_type or bool(schema.get("nullable")) or schema.get("default", 0) is None or "'null'" in str(schema)
