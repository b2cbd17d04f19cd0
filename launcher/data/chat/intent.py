"""Cleaning up a conversation before it is rendered.

Per-turn flags such as `"weight": 0` exclude a reply from the loss. Nulls that Apache Arrow added to tool definitions
and tool calls, to give all objects the same keys, are removed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.data.examples import Conversation
from launcher.data.messages import Message, without_nulls

# Per-turn keys that other trainers use to exclude a turn from the loss. Each key maps to the value that excludes the
# turn.
_MASKING = dict.fromkeys(("loss", "train", "training", "step_loss_mask", "weight", "label"), False) | {"masked": True}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# The JSON schema keys for which null is a legitimate value. Under any other key, a null is padding that Arrow added.
_MAY_BE_NULL = ("default", "const", "example")


def as_meant(conversation: Conversation, notes: set[str]) -> Conversation:
    """Apply per-turn flags, such as `"weight": 0`, that exclude a reply from the loss.

    An excluded reply stays in the conversation as context. This also removes any nulls that Apache Arrow added to the
    tool definitions and tool calls. If the user should be warned, the warning's name, such as "padded", is added to
    `notes`.
    """
    masked = set()
    messages = []
    for turn, message in enumerate(conversation.messages):
        flags = {key: _TRUTH.get(str(message[key]).lower()) for key in _MASKING if key in message}
        is_reply = message["role"] == "assistant"
        # A message may have flags that turn its loss on or off, such as `"weight": 0`. `understood` lists the flags
        # that we obey and then remove from the message. We cannot obey `"weight": 1` on a user's or tool's turn,
        # because only the assistant's turns are trained on. Such a flag stays in the message, and causes a warning.
        understood = [key for key, flag in flags.items() if flag == _MASKING[key] or (is_reply and flag is not None)]
        if any(flags[key] == _MASKING[key] for key in understood):
            masked.add(turn)
        messages.append({key: value for key, value in message.items() if key not in understood} if flags else message)
    replies = [turn for turn in conversation.replies if turn not in masked]
    return _unpadded(replace(conversation, messages=messages, replies=replies), notes)


def _unpadded(conversation: Conversation, notes: set[str]) -> Conversation:
    """Remove the nulls from a conversation's tool definitions and tool calls, if Arrow seems to have added them.

    Arrow pads each object with nulls for the keys that other objects have. A null where the tool's schema allows none
    is taken as proof of such padding, and then all nulls are removed.
    """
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
