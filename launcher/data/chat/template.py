"""A model's chat template, as a function from turns to text."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

import jinja2

from launcher.data.chat.runaway import limited_to
from launcher.data.images.files import IMAGE_MARK
from launcher.data.messages import Message
from launcher.errors import first_line
from launcher.recipe.schema import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}{{ 'Tools:\\n' + (tools | tojson) + '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '\\nCall: ' + (call.function | tojson) }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# A Jinja macro that overrides `strftime_now` to give a fixed date. Some templates write today's date, which would make
# the same data give different tokens tomorrow. The override is a macro and not a Python function, because transformers
# passes only plain data to a template.
_FROZEN_CLOCK = (
    "{% macro strftime_now(form) %}{% set ns = namespace(text=form) %}{% for code, value in frozen_date.items() %}"
    "{% set ns.text = ns.text.replace(code, value) %}{% endfor %}{{ ns.text }}{% endmacro %}{{ '' }}"
)
_DATE_CODES = "aAbBcdDeFHIjmMpSTuwxXyYzZ"
_SECONDS = 5
# Rendering a conversation times out after `_SECONDS + _SECONDS_PER_PAIR_OF_TURNS * turns**2` seconds.
# The limit is quadratic because some published templates loop over all later turns at each turn.
_SECONDS_PER_PAIR_OF_TURNS = 2e-5
_MOST_ADDED_CHARACTERS = 2**24
_FAILURES = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError, MemoryError)


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: DataSection) -> None:
        self.tokenizer = tokenizer
        day = datetime.fromisoformat(data.date)
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in _DATE_CODES]
        self._template_args = data.template_args
        self._date = {code: day.strftime(code) for code in codes}
        given = data.chat_template
        self._name = f"data.chat_template={given:.200}" if given else "the model's chat template"

    def source(self, tools: list[Any] | None) -> str:
        """Return the template's Jinja text. Some models have a separate template for conversations with tools."""
        return self.tokenizer.get_chat_template(None, tools) if self.tokenizer.chat_template else DEFAULT_TEMPLATE

    def render(self, messages: list[Message], tools: list[Any] | None, is_asking: bool = False) -> str:
        """Render messages, with the generation prompt if `is_asking`. Raises ValueError if the template fails."""
        template = self.source(tools)
        options: dict[str, Any] = {"chat_template": template, "tools": tools}
        if "strftime_now" in template:
            options |= {"chat_template": _FROZEN_CLOCK + template, "frozen_date": self._date}
        seconds = _SECONDS + _SECONDS_PER_PAIR_OF_TURNS * len(messages) ** 2
        endless = f"{self._name} takes over {seconds:.0f} s or 2 GiB for {len(messages)} turns. Check its loops."
        try:
            with limited_to(seconds, endless):
                text = self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=is_asking, **options, **self._template_args
                )
        except _FAILURES as error:
            raise ValueError(f"the chat template rejects this conversation: {first_line(error)}") from None
        if len(text) > _MOST_ADDED_CHARACTERS and len(text) > _MOST_ADDED_CHARACTERS + 8 * len(str([messages, tools])):
            raise ValueError(f"{self._name} makes {len(text):,} characters of this conversation. Check its loops")
        return text


@dataclass(frozen=True)
class Dialect:
    """One format in which a chat template may expect messages.

    For example, some templates expect a message's content as a list of parts, and others as a string.
    """

    content_as_parts: bool = False
    null_beside_calls: bool = False
    arguments_as_text: bool = False

    def translate(self, messages: list[Message], written_arguments: Iterable[str | None] = ()) -> list[Message]:
        """Convert messages to the format that this object describes.

        `written_arguments` holds the arguments of each tool call as the exact text that was in the data file. A
        message with images always gets a list of parts as its content.
        """
        if self == DIALECTS[0] and not any(IMAGE_MARK in message["content"] for message in messages):
            return messages
        spellings = iter(written_arguments)
        translated = [dict(message) for message in messages]
        for message in translated:
            if self.arguments_as_text and "tool_calls" in message:
                message["tool_calls"] = [_with_text(call, next(spellings, None)) for call in message["tool_calls"]]
            if self.null_beside_calls and "tool_calls" in message and not message["content"]:
                message["content"] = None
            elif IMAGE_MARK in message["content"]:
                message["content"] = _parts_with_images(message["content"])
            elif self.content_as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        return translated


# Every message format that a chat template may expect, starting with the one that transformers documents.
DIALECTS = [Dialect(*choices) for choices in itertools.product((False, True), repeat=3)]


def _parts_with_images(content: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
    return [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]


def _with_text(call: dict[str, Any], written: str | None) -> dict[str, Any]:
    text = written or json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
