"""Locating each message's text in a rendered conversation.

A *passage* is a piece of text that a message supplies: its content, its reasoning, or a tool call's name. A template
may trim, escape, reorder or drop passages, so searching for them is unreliable. Instead the conversation is rendered
once more with a *mark*, a unique string of digits, before and after each passage. If removing the marks gives the
original text, the marks' positions are the passages' positions. That takes one extra rendering, however many turns
there are. If the marks change the template's output in any other way, the passages are found by a text search instead.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from launcher.data.images.files import IMAGE_MARK
from launcher.data.messages import REASONING_KEYS, Message

CALL = "tool_calls"
# A mark is a string that is inserted around a message's text to find where the chat template puts that text. Marks
# consist of digits, because no Jinja filter or escaping changes digits.
_MARK_PREFIX = "7391046528"
_MARK = re.compile(rf"{_MARK_PREFIX}(\d{{7}})[01]")
# Matches a run of whitespace, tags such as <think> and switches such as /no_think. A chat template may look for these
# at the very start or end of a message's text. We locate that text in the template's output by putting digits around
# it, so the digits must leave such runs at the ends: "<think>{digits}Hello{digits} /no_think".
_TRIMMING = r"(?:\s|<[^<>\s]{1,40}>|/\w{1,20}\b)*"
# Matches the whitespace, tags, switches and images at the start of a message. The digits that we insert to locate the
# message's text go after all of these, because some chat templates test whether an image comes first.
_LEADING = re.compile(rf"{_TRIMMING}(?:{IMAGE_MARK}{_TRIMMING})*")
_TRAILING = re.compile(rf"{_TRIMMING}\Z")
_LONGEST_TRAILING = 80

# A function that renders messages to text. If its second argument is true, it appends the generation prompt.
Render = Callable[[list[Message], bool], str]


@dataclass(frozen=True)
class Passage:
    """A piece of text from one turn: the content, the reasoning, or the name of a tool call.

    The text is `before + core + after`, where `before` and `after` hold any leading and trailing whitespace and tags
    such as <think>. Only `core` is used to locate the text in the chat template's output.
    """

    turn: int
    # `key` is the message field that holds the text. If that field is `tool_calls`, `call` is the tool call's index.
    key: str
    call: int
    before: str
    core: str
    after: str


@dataclass(frozen=True)
class Located:
    """The character offsets at which a piece of a message (a `Passage`) appears in the rendered conversation.

    `passage` is None if this entry is a placeholder for an assistant turn whose text was not found at all.
    """

    turn: int
    passage: Passage | None
    core_start: int
    core_end: int
    start: int
    end: int


class Passages:
    """Finds where each piece of a conversation's messages (each `Passage`) appears in the rendered text.

    `all` lists every passage, `sought` lists those that were looked for, and `located` lists those that were found, in
    the order of the text.
    """

    def __init__(self, messages: list[Message], text: str, render: Render) -> None:
        self._messages = messages
        self._text = text
        self._render = render
        self.all = [passage for turn, message in enumerate(messages) for passage in _passages_of(turn, message)]
        # `_find_cores` may overwrite the next two attributes, so set them before calling it.
        self._marked = messages
        self.sought = self.all
        located = [self._locate(self.all[number], *span) for number, span in self._find_cores()]
        self.located = sorted(located, key=lambda place: place.core_start)

    def generation_prompt(self, role: str) -> str | None:
        """Return the text that the template puts between `role`'s last turn and the next reply, or None if unknown."""
        numbers = [
            number
            for number, passage in enumerate(self.all)
            if passage.key == "content" and self._messages[passage.turn]["role"] == role
        ]
        if not numbers:
            return None
        last = self.all[numbers[-1]]
        try:
            asked = self._render(self._marked[: last.turn + 1], True)
        except ValueError:
            return None
        _, end_mark, rest = asked.rpartition(mark(numbers[-1], is_end=True))
        if not end_mark:
            return None
        pieces = _MARK.split(rest.removeprefix(last.after.rstrip()))
        if len(pieces) == 1:
            return pieces[0]
        # The text after `role`'s last turn should be only the generation prompt, but here it includes a message's text.
        # That happens when an assistant's message has both tool calls and `content`, and the template writes the
        # content after the tool's result. Cut the content out, and return the text before and after it.
        first = self.all[int(pieces[1])]
        final = self.all[int(pieces[-2])]
        return pieces[0].removesuffix(first.before.lstrip()) + pieces[-1].removeprefix(final.after.rstrip())

    def _find_cores(self) -> list[tuple[int, tuple[int, int]]]:
        """Find each piece of message text (passage) in the rendered conversation.

        Returns (index into `self.all`, (start, end)) for each passage that was found. The offsets are in characters.
        """
        everything = dict(enumerate(self.all))
        # To locate the passages in `self._text`, put marks (unique digit strings) around each one and render again.
        # This fails if the template raises an error, or if its output changes by more than the marks. That can happen
        # when the template looks up a tool by name, or reads a switch such as /no_think from the system turn. So a
        # second attempt leaves tool names and the system turn unmarked.
        harmless = {
            number: passage
            for number, passage in everything.items()
            if passage.key != CALL and self._messages[passage.turn]["role"] != "system"
        }
        for chosen in (everything, harmless):
            marked = _with_marks(self._messages, chosen)
            with suppress(ValueError):
                pieces = _MARK.split(self._render(marked, False))
                self._marked = marked
                if "".join(pieces[::2]) == self._text:
                    self.sought = list(chosen.values())
                    return self._between_marks(pieces)
        return self._searched_for()

    def _between_marks(self, pieces: list[str]) -> list[tuple[int, tuple[int, int]]]:
        """Compute the character offsets of each piece of message text (passage) in the rendered conversation.

        The conversation was rendered with a numbered mark before and after each passage. `pieces` is that text split at
        the marks, so its items alternate between ordinary text and a passage's number.
        """
        cores: list[tuple[int, tuple[int, int]]] = []
        position = 0
        marks: Counter[int] = Counter()
        for text, digits in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(text)
            number = int(digits)
            marks[number] += 1
            # Some templates write a tool's name twice: in the tool call, and again above the tool's result. Keep only
            # the first occurrence. Each occurrence adds 2 to the count in `marks`: one for its start, one for its end.
            if self.all[number].key == CALL and marks[number] > 2:
                continue
            start = cores.pop()[1][0] if cores and cores[-1][0] == number else position
            cores.append((number, (start, position)))
        return cores

    def _searched_for(self) -> list[tuple[int, tuple[int, int]]]:
        """Find each piece of message text in the rendered conversation by a plain text search, in order.

        This is a fallback. Normally each piece is located by inserting unique digit strings around it and rendering
        again, but those strings make some chat templates behave differently.
        """
        cores = []
        position = 0
        for number, passage in enumerate(self.all):
            spellings = passage.core, json.dumps(passage.core, ensure_ascii=False)[1:-1]
            pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, spellings))})(?!\w)")
            if match := pattern.search(self._text, position):
                cores.append((number, match.span()))
                message = self._messages[passage.turn]
                # The next search normally starts where this match ends. But a template may write the system turn, or
                # the text of a tool-calling turn, after later messages. Starting from such a match would skip those
                # messages, so `position` stays where it is.
                if message["role"] != "system" and (passage.key == CALL or CALL not in message):
                    position = match.end()
        return cores

    def _locate(self, passage: Passage, start: int, end: int) -> Located:
        """Return the position of a piece of message text (`passage`) in the rendered conversation.

        `start` and `end` are the offsets of that text without its leading and trailing whitespace and tags, such as
        <think>. The result also covers that whitespace and those tags, if the chat template kept them.
        """
        befores = passage.before, passage.before.lstrip(), ""
        afters = passage.after, passage.after.rstrip(), ""
        before = next(text for text in befores if self._text.endswith(text, 0, start))
        after = next(text for text in afters if self._text.startswith(text, end))
        return Located(passage.turn, passage, start, end, start - len(before), end + len(after))


def mark(number: int, is_end: bool = False) -> str:
    return f"{_MARK_PREFIX}{number:07}{is_end:d}"


def _passages_of(turn: int, message: Message) -> Iterator[Passage]:
    keys = (*REASONING_KEYS, "content") if message["role"] == "assistant" else ("content",)
    for key in keys:
        text = message.get(key)
        if isinstance(text, str) and text.strip():
            start = _LEADING.match(text).end()  # type: ignore[union-attr]
            end = _TRAILING.search(text, max(start, len(text) - _LONGEST_TRAILING)).start()  # type: ignore[union-attr]
            # If the text has only images and tags such as <think>, trimming them leaves nothing to locate. In that
            # case, locate the point after the last image or, if there is no image, trim only whitespace.
            if start == end and IMAGE_MARK in text:
                start = end = text.rindex(IMAGE_MARK) + 1
            elif start == end:
                start, end = len(text) - len(text.lstrip()), len(text.rstrip())
            yield Passage(turn, key, 0, text[:start], text[start:end], text[end:])
    for index, call in enumerate(message.get(CALL, ())):
        yield Passage(turn, CALL, index, "", call["function"]["name"], "")


def _with_marks(messages: list[Message], passages: dict[int, Passage]) -> list[Message]:
    marked = [dict(message) for message in messages]
    for number, passage in passages.items():
        text = f"{passage.before}{mark(number)}{passage.core}{mark(number, is_end=True)}{passage.after}"
        message = marked[passage.turn]
        if passage.key == CALL:
            calls = message[CALL] = list(message[CALL])
            calls[passage.call] = calls[passage.call] | {"function": calls[passage.call]["function"] | {"name": text}}
        else:
            message[passage.key] = text
    return marked
