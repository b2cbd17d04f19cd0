"""Finding the tool calls in a reply, and comparing them with the expected calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

from launcher.data.messages import Message
from launcher.results.judging.json_values import is_same_value


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any


def calls_of(message: Message) -> list[Call]:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [Call(function["name"], function["arguments"]) for function in functions] or calls_in(message["content"])


def calls_in(text: str) -> list[Call]:
    calls = []
    for start in re.finditer(r'\{\s*"name"', text):
        try:
            call = json.JSONDecoder().raw_decode(text, start.start())[0]
        except ValueError:
            continue
        calls.append(Call(call["name"], call.get("arguments", call.get("parameters", {}))))
    return calls


def are_same_calls(made: list[Call], expected: list[Call]) -> bool:
    return is_same_value([vars(call) for call in made], [vars(call) for call in expected])
