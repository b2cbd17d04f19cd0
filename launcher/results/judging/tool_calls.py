"""Comparing the tool calls in a reply with the expected calls."""

from contextlib import suppress
from typing import Any

from launcher.data.messages import Message
from launcher.results.generation.decoding import Reply
from launcher.results.generation.reasoning import without_reasoning
from launcher.results.judging.call_formats import Call, Unquoted, calls_in, literal
from launcher.results.judging.json_values import is_same_value


def expected_calls(message: Message) -> list[Call]:
    """List the calls of a reply in the data, which may write them out in its text. Raises ValueError if malformed."""
    return _listed_calls(message) or calls_in(without_reasoning(message["content"]))


def makes_calls(reply: Reply, expected: list[Call]) -> bool:
    """Return whether a reply makes exactly the expected calls, in any order.

    If no call is expected, the reply must say something, and must not try to make one.
    """
    parsed = _listed_calls(reply.message or {})
    if parsed and _are_same_calls(parsed, expected):
        return True
    # A parser has to guess whether the 7 between two tags is a string if no tool gives its type. So read the text too.
    text = without_reasoning(reply.raw or reply.text, reply.begins_in_reasoning)
    try:
        written = calls_in(text)
    except ValueError:
        return False
    if not expected:
        return bool(text.strip()) and not parsed and not written
    return _are_same_calls(written, expected)


def _listed_calls(message: Message) -> list[Call]:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return [Call(function.get("name"), function.get("arguments") or {}) for function in functions]


def _are_same_calls(made: list[Call], expected: list[Call]) -> bool:
    unmatched = list(made)
    for call in expected:
        index = next((index for index, other in enumerate(unmatched) if _is_same_call(other, call)), None)
        if index is None:
            return False
        del unmatched[index]
    return not unmatched


def _is_same_call(one: Call, other: Call) -> bool:
    if one.name != other.name:
        return False
    if not isinstance(one.arguments, dict) or not isinstance(other.arguments, dict):
        return is_same_value(one.arguments, other.arguments)
    # An argument that is null counts as absent, because a table cannot tell the two apart.
    keys = one.arguments.keys() | other.arguments.keys()
    return all(_is_same_argument(one.arguments.get(key), other.arguments.get(key)) for key in keys)


def _is_same_argument(one: Any, other: Any) -> bool:
    return any(is_same_value(first, second) for first in _readings(one) for second in _readings(other))


def _readings(argument: Any) -> list[Any]:
    """List the values that an argument may stand for."""
    if isinstance(argument, Unquoted):
        with suppress(ValueError):
            return [argument, literal(argument)]
    return [argument]
