"""Rendering a conversation with a chat template, and detecting what the template leaves out."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from launcher.data.chat.passages import CALL, Passages, mark
from launcher.data.chat.template import DIALECTS, ChatTemplate, Dialect
from launcher.data.examples import Conversation
from launcher.data.messages import REASONING_KEYS, Message

# The user is warned when a message has a key that the chat template never reads. The keys below cause no such warning,
# because each is either checked separately or only identifies the turn.
_BOOKKEEPING = ("role", "content", CALL, "tool_call_id", "id", "name", "type", *REASONING_KEYS)


class Rendering:
    """A conversation as rendered by a chat template, with the position of each message in the text.

    The constructor raises ValueError if the template rejects the conversation or omits an essential part of it, such as
    a system, user or tool turn, all the tool calls, or the tool definitions.
    """

    def __init__(self, template: ChatTemplate, conversation: Conversation, dialect: Dialect) -> None:
        self._template = template
        self.conversation = conversation
        self._dialect = dialect
        self.text = self._render(conversation.messages)
        self._passages = Passages(conversation.messages, self.text, self._render)
        self.located = self._passages.located
        self.generation_prompt = cache(self._passages.generation_prompt)
        self._check_whole()

    @classmethod
    def of(cls, template: ChatTemplate, conversation: Conversation, notes: set[str]) -> "Rendering":
        """Render a conversation in the first message format (`Dialect`) that the chat template accepts.

        Formats differ, for example, in whether a message's content is a string or a list of parts. If the template
        accepts no format, merge the system turn into a user's turn and try again.
        """
        try:
            return cls._in_any_dialect(template, conversation)
        except ValueError:
            moved = with_system_as_user(template, conversation)
            if not moved:
                raise
        notes.add("moved")
        return cls._in_any_dialect(template, moved)

    @classmethod
    def _in_any_dialect(cls, template: ChatTemplate, conversation: Conversation) -> "Rendering":
        has_calls = any(CALL in message for message in conversation.messages)
        errors, with_reprs = [], []
        # The content of a message with images is always a list of parts, not a string. If the conversation has images,
        # first try the message formats in which every message's content is such a list.
        for dialect in sorted(DIALECTS, key=lambda one: bool(conversation.images) and not one.content_as_parts):
            if not has_calls and (dialect.arguments_as_text or dialect.null_beside_calls):
                continue
            try:
                rendering = cls(template, conversation, dialect)
            except ValueError as error:
                errors.append(error)
                continue
            if not rendering._prints_python():
                return rendering
            if not dialect.content_as_parts:
                with_reprs.append(rendering)
        # In every message format that the template accepts, the text contained a Python repr, such as the tool
        # call arguments {'city': 'Paris'}. So assume that the template is meant to write arguments as a repr.
        if with_reprs:
            return with_reprs[0]
        raise errors[0]

    def asking(self) -> str:
        """Return the rendered conversation with the generation prompt appended."""
        return self._render(self.conversation.messages, is_asking=True)

    def losses(self) -> Iterator[str]:
        """Yield a key, such as "tools left out", for each part of the conversation that the chat template omitted.

        `notes.py` turns each key into a warning for the user.
        """
        messages = self.conversation.messages
        replies = set(self.conversation.replies)
        shown = {place.passage: self.text[place.core_start : place.core_end] for place in self.located}
        shows_names = any(passage and passage.key == CALL for passage in shown)
        for passage in self._passages.sought:
            written = shown.get(passage)
            is_whole = written is not None and (written == passage.core or _letters(written) >= _letters(passage.core))
            if passage.turn not in replies or is_whole:
                continue
            if passage.key == "content":
                yield "shortened"
            elif passage.key != CALL:
                yield f"reasoning:{passage.key}"
            elif shows_names:
                yield "call left out"
        read = _words_in(self._template.source(self.conversation.tools))
        for message in messages:
            for key in message.keys() - {*_BOOKKEEPING} - read:
                if message[key] not in ("", [], {}):
                    yield f"unread:{key:.40}"
            for key in REASONING_KEYS:
                if message.get(key) and not isinstance(message[key], str) and key not in read:
                    yield f"reasoning:{key}"
        if self._lacks_tools:
            yield "tools left out"

    def _render(self, messages: list[Message], is_asking: bool = False) -> str:
        return self._template.render(self._translated(messages), self.conversation.tools, is_asking)

    def _translated(self, messages: list[Message]) -> list[Message]:
        return self._dialect.translate(messages, self.conversation.written_arguments)

    def _check_whole(self) -> None:
        """Raise ValueError if the chat template left out an essential part of the conversation.

        Every system, user and tool turn is essential, and so are the tool definitions. Tool calls count as left out
        only if the template writes none of them.
        """
        messages = self.conversation.messages
        tools = self.conversation.tools
        located = {place.passage for place in self.located}
        lost: list[str] = []
        for passage in self._passages.all:
            role = messages[passage.turn]["role"]
            if passage not in located and role != "assistant" and not lost and not self._depends_on(passage.turn):
                lost.append(f"the {role} turn")
        has_calls = any(CALL in message for message in messages)
        if has_calls and not any(passage and passage.key == CALL for passage in located):
            without_calls = [
                {key: value for key, value in message.items() if key != CALL} for message in self._translated(messages)
            ]
            if not self._differs(without_calls, tools):
                lost.append("the tool calls")
        self._lacks_tools = bool(tools) and not self._differs(self._translated(messages), None)
        # It is acceptable for a template to omit the tool definitions if it renders tool calls. DeepSeek's template
        # does this, and expects the system turn to describe the tools. A template that renders neither the definitions
        # nor the calls is rejected.
        if self._lacks_tools and CALL not in self._template.source(tools):
            lost.append("the tools")
        if lost:
            raise ValueError(f"the chat template leaves out {lost[0]}; set data.chat_template to one that has it")

    def _depends_on(self, turn: int) -> bool:
        """Return whether changing a turn's content changes the rendered text."""
        messages = list(self.conversation.messages)
        messages[turn] = messages[turn] | {"content": mark(0)}
        return self._differs(self._translated(messages), self.conversation.tools)

    def _differs(self, translated: list[Message], tools: list[Any] | None) -> bool:
        try:
            return self._template.render(translated, tools) != self.text
        except ValueError:
            return True

    def _prints_python(self) -> bool:
        """Return whether the rendered text contains a Python repr.

        A repr suggests that the template was given a list or a dict where it expected a string.
        """
        messages = self.conversation.messages
        if self._dialect.content_as_parts and "[{'type': 'text', 'text': " in self.text:
            return True
        calls = (call["function"]["arguments"] for message in messages for call in message.get(CALL, ()))
        first = next((arguments for arguments in calls if isinstance(arguments, dict) and arguments), None)
        return first is not None and repr(first) in self.text


def with_system_as_user(template: ChatTemplate, conversation: Conversation) -> Conversation | None:
    """Merge the system turn into a user's turn. Return None if there is no system turn or no user's turn.

    The system text normally goes into the user's first turn. But some chat templates render the system text only if the
    conversation ends with a user's turn, as it does at inference. With such a template, the system text goes into the
    user's last turn.
    """
    system, *messages = conversation.messages
    asking = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
    if system["role"] != "system" or not asking:
        return None
    turn = asking[0]
    with suppress(ValueError):
        last_prompt = template.render([system, *messages[: asking[-1] + 1]], conversation.tools, is_asking=True)
        if system["content"].strip() in last_prompt:
            turn = asking[-1]
    messages[turn] = messages[turn] | {"content": f"{system['content']}\n\n{messages[turn]['content']}"}
    return replace(conversation, messages=messages, replies=[reply - 1 for reply in conversation.replies])


def _letters(text: str) -> int:
    """Count a text's characters. Skip whitespace and tags such as <think>, because a chat template may change both."""
    return len(re.sub(r"\s+|<[^<>\s]{1,40}>", "", text))


@lru_cache(maxsize=4)
def _words_in(source: str) -> frozenset[str]:
    """Return the message keys that a Jinja template might read: every attribute name and quoted word in its source."""
    return frozenset(re.findall(r"""(?:\.|['"](?=\w+['"]))(\w+)""", source))
