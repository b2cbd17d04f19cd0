"""Locating each message's text in a rendered conversation.

A *passage* is a piece of text that a message supplies: its content, its reasoning, or a tool call's name. A template
may trim, escape, reorder or drop passages, so searching for them is unreliable. Instead the conversation is rendered
once more with a numbered mark before and after each passage. If removing the marks gives the original text, their
positions are the passages' positions. That takes one extra rendering, however many turns there are. Only for a template
whose output the marks change are the passages searched for by their words.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from launcher.data.messages import REASONING_KEYS, Message

CALL = "tool_calls"
# Marks are made of digits, which no Jinja filter or escaping changes.
_MARK_PREFIX = "7391046528"
_MARK = re.compile(rf"{_MARK_PREFIX}(\d{{7}})[01]")
# Templates look for tags and switches at the ends of a text, such as <think> and /no_think. Marks go inside them.
_TRIMMING = r"(?:\s|<[^<>\s]{1,40}>|/\w{1,20}\b)*"
_LEADING, _TRAILING = re.compile(_TRIMMING), re.compile(rf"{_TRIMMING}\Z")
_LONGEST_TRAILING = 80

# Renders messages, with the generation prompt if the flag is set.
Render = Callable[[list[Message], bool], str]


@dataclass(frozen=True)
class Passage:
    """A turn's content, reasoning or call name, as `before + core + after`. The marks go around `core`."""

    turn: int
    # The message's key that holds the text, and the call's index if that key is `tool_calls`.
    key: str
    call: int
    before: str
    core: str
    after: str


@dataclass(frozen=True)
class Located:
    """A passage's offsets in the rendered text. For a reply with no text to be found, `passage` is None."""

    turn: int
    passage: Passage | None
    core_start: int
    core_end: int
    start: int
    end: int


class Passages:
    """The passages of one conversation.

    `all` lists every passage, `sought` those that were looked for, and `located` those that were found, in text order.
    """

    def __init__(self, messages: list[Message], text: str, render: Render) -> None:
        self._messages = messages
        self._text = text
        self._render = render
        self.all = [passage for turn, message in enumerate(messages) for passage in _passages_of(turn, message)]
        # `_find_cores` may replace both of these.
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
        # Some templates write the calling turn's text after the tool's result. Leave that text out.
        first = self.all[int(pieces[1])]
        final = self.all[int(pieces[-2])]
        return pieces[0].removesuffix(first.before.lstrip()) + pieces[-1].removeprefix(final.after.rstrip())

    def _find_cores(self) -> list[tuple[int, tuple[int, int]]]:
        """Return the index in `all` and the (start, end) offsets of each passage that is in the text."""
        everything = dict(enumerate(self.all))
        # A template may look up a call's name, or read switches from the system turn. If so, leave those unmarked.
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
        """Return the passages' offsets. `pieces` alternates between text and a mark's passage number."""
        cores: list[tuple[int, tuple[int, int]]] = []
        position = 0
        marks: Counter[int] = Counter()
        for text, digits in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(text)
            number = int(digits)
            marks[number] += 1
            if self.all[number].key == CALL and marks[number] > 2:  # The function's name is repeated above its result.
                continue
            start = cores.pop()[1][0] if cores and cores[-1][0] == number else position
            cores.append((number, (start, position)))
        return cores

    def _searched_for(self) -> list[tuple[int, tuple[int, int]]]:
        """Find the passages by searching for their words in order. This is for a template that marks disturb."""
        cores = []
        position = 0
        for number, passage in enumerate(self.all):
            spellings = passage.core, json.dumps(passage.core, ensure_ascii=False)[1:-1]
            pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, spellings))})(?!\w)")
            if match := pattern.search(self._text, position):
                cores.append((number, match.span()))
                message = self._messages[passage.turn]
                # The system turn and a calling turn's text may be written late, so they do not advance the search.
                if message["role"] != "system" and (passage.key == CALL or CALL not in message):
                    position = match.end()
        return cores

    def _locate(self, passage: Passage, start: int, end: int) -> Located:
        """Extend a core's offsets over the text before and after it, as far as the template kept that text."""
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
            if start == end:  # The text is nothing but tags, so they are its core.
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
