"""Where each turn's own words lie in a rendered conversation.

The conversation is rendered once more with marks around those words, so the work does not grow with the turns.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from launcher.data.messages import REASONING_KEYS, Message

CALL = "tool_calls"
# Digits, which no filter or escaping changes.
_MARK_PREFIX = "7391046528"
_MARK = re.compile(rf"{_MARK_PREFIX}(\d{{7}})[01]")
# Templates look for tags and switches at the ends of a text, such as <think> and /no_think. Marks go inside them.
_TRIMMING = r"(?:\s|<[^<>\s]{1,40}>|/\w{1,20}\b)*"
_LEADING, _TRAILING = re.compile(_TRIMMING), re.compile(rf"{_TRIMMING}\Z")
_LONGEST_TRAILING = 80

Render = Callable[[list[Message], bool], str]


@dataclass(frozen=True)
class Passage:
    """A turn's content or reasoning, or the name in one of its calls, as `before + core + after`."""

    turn: int
    key: str
    call: int
    before: str
    core: str
    after: str


@dataclass(frozen=True)
class Located:
    """A passage's place in the text: that of its core, and of all of it. Without `passage`, only the turn's order."""

    turn: int
    passage: Passage | None
    core_start: int
    core_end: int
    start: int
    end: int


class Passages:
    """The passages of one conversation. `located` has those of `sought` that were found, in the text's order."""

    def __init__(self, messages: list[Message], text: str, render: Render) -> None:
        self._messages, self._text, self._render = messages, text, render
        self.all = [passage for turn, message in enumerate(messages) for passage in _passages_of(turn, message)]
        self._marked, self.sought = messages, self.all
        cores = self._find_cores()
        self.located = sorted(
            (self._locate(self.all[number], *span) for number, span in cores), key=lambda one: one.core_start
        )

    def generation_prompt(self, role: str) -> str | None:
        """Give the text between the last turn of a role and the reply that a server would then ask for."""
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
        _, found, rest = asked.rpartition(mark(numbers[-1], is_end=True))
        pieces = _MARK.split(rest.removeprefix(last.after.rstrip()))
        if len(pieces) == 1 or not found:
            return pieces[0] if found else None
        # A template may write the caller's text after a tool's result.
        first, final = self.all[int(pieces[1])], self.all[int(pieces[-2])]
        return pieces[0].removesuffix(first.before.lstrip()) + pieces[-1].removeprefix(final.after.rstrip())

    def _find_cores(self) -> list[tuple[int, tuple[int, int]]]:
        everything = dict(enumerate(self.all))
        # A template may look a call's name up, or read switches from the system turn.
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
        cores: list[tuple[int, tuple[int, int]]] = []
        position, marks = 0, Counter[int]()
        for text, digits in zip(pieces[::2], pieces[1::2], strict=False):
            position, number = position + len(text), int(digits)
            marks[number] += 1
            if self.all[number].key == CALL and marks[number] > 2:  # A name comes again, above the call's result.
                continue
            start = cores.pop()[1][0] if cores and cores[-1][0] == number else position
            cores.append((number, (start, position)))
        return cores

    def _searched_for(self) -> list[tuple[int, tuple[int, int]]]:
        """Find the passages in order, by their words, for a template that the marks would disturb."""
        cores, position = [], 0
        for number, passage in enumerate(self.all):
            spellings = passage.core, json.dumps(passage.core, ensure_ascii=False)[1:-1]
            pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, spellings))})(?!\w)")
            if found := pattern.search(self._text, position):
                cores.append((number, found.span()))
                message = self._messages[passage.turn]
                # The system turn may be written late, and a caller's text after its result.
                if message["role"] != "system" and (passage.key == CALL or CALL not in message):
                    position = found.end()
        return cores

    def _locate(self, passage: Passage, start: int, end: int) -> Located:
        before = next(
            one for one in (passage.before, passage.before.lstrip(), "") if self._text.endswith(one, 0, start)
        )
        after = next(one for one in (passage.after, passage.after.rstrip(), "") if self._text.startswith(one, end))
        return Located(passage.turn, passage, start, end, start - len(before), end + len(after))


def mark(number: int, is_end: bool = False) -> str:
    return f"{_MARK_PREFIX}{number:07}{is_end:d}"


def _passages_of(turn: int, message: Message) -> Iterator[Passage]:
    for key in (*REASONING_KEYS, "content") if message["role"] == "assistant" else ("content",):
        if isinstance(text := message.get(key), str) and text.strip():
            start = _LEADING.match(text).end()  # type: ignore[union-attr]
            end = _TRAILING.search(text, max(start, len(text) - _LONGEST_TRAILING)).start()  # type: ignore[union-attr]
            if start == end:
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
