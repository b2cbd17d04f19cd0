"""The one rule for targets: from the end of the generation prompt to a stop token, less any text of another role."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.data.chat.passages import CALL, Located
from launcher.data.chat.stops import Stops
from launcher.data.examples import Conversation

_WORDS = re.compile(r"(?P<tag><[^<>\s]{1,40}>|\[/?[A-Z_]+\])|\w+|\S")


@dataclass(frozen=True)
class Span:
    """Characters that the model writes in one go. `missing_stop` is the token to end with, if the text has none."""

    turn: int
    start: int
    end: int
    missing_stop: int | None = None


def target_spans(
    conversation: Conversation, text: str, located: list[Located], stops: Stops, prompt: Callable[[str], str | None]
) -> Iterator[Span]:
    """Yield the spans of the replies that are targets. `prompt` gives the generation prompt after a role's turn."""
    roles, targets = [message["role"] for message in conversation.messages], set(conversation.replies)
    places = _with_unseen_replies(roles, located)
    limits = [*(place.core_start for place in located), len(text)]
    position, start, last_role, last_turn = 0, None, "user", None
    for place, following in itertools.zip_longest(places, places[1:]):
        if roles[place.turn] != "assistant":
            position, last_role = max(position, place.end), roles[place.turn]
            continue
        limit = limits[bisect.bisect(limits, place.core_start)] if place.core_start < len(text) else len(text)
        if start is None:
            asked = prompt("tool" if roles[place.turn - 1] == "tool" else last_role)
            asked = prompt("user") if asked is None else asked
            found = _prompt_end(text, position, place.core_start if place.passage else limit, asked)
            # With no prompt between two parts of one turn, what stands there is not the model's.
            is_sure = asked is not None and position > 0 and place.turn != last_turn
            start = found if found is not None else position if is_sure else max(position, place.start)
        written = max(start, place.core_end)
        stop = stops.pattern.search(text, written, limit)
        is_followed = following and roles[following.turn] == "assistant" and following.turn - place.turn in (0, 1)
        if not stop and is_followed and (following.turn in targets) == (place.turn in targets):
            continue
        if stop:
            span = Span(place.turn, start, stop.end())
        elif is_followed:
            span = Span(place.turn, start, max(start, place.end))
        elif CALL in conversation.messages[place.turn]:
            end = _heading_start(
                text, written, limit, stops.headings.get(roles[following.turn], "") if following else ""
            )
            span = Span(place.turn, start, end, stops.after_call)
        else:
            end = max(start, place.end)
            end += len(stops.closing) if text.startswith(stops.closing, end) else 0
            span = Span(place.turn, start, end, stops.after_reply)
        if place.turn in targets:
            yield span
        position, start, last_turn = span.end, None, place.turn


def _with_unseen_replies(roles: list[str], located: list[Located]) -> list[Located]:
    """Add a place for each reply of which no words were found, such as a call that is written by its id."""
    ends = {place.turn: place.end for place in located}
    reached = itertools.accumulate((ends.get(turn, 0) for turn in range(len(roles))), max)
    unseen = [
        Located(turn, None, end, end, end, end)
        for turn, end in enumerate(reached)
        if roles[turn] == "assistant" and turn not in ends
    ]
    return sorted([*located, *unseen], key=lambda place: (place.core_start, place.turn))


def _prompt_end(text: str, start: int, limit: int, prompt: str | None) -> int | None:
    """Find where the generation prompt ends. An earlier turn may have another id within it, or only its first part."""
    if prompt is None:
        return None
    if text.startswith(prompt, start, limit) or not prompt.strip():
        return start + len(prompt) if text.startswith(prompt, start) else start
    words = list(_WORDS.finditer(text, start, limit))
    at, reached = 0, 0
    for word in _WORDS.finditer(prompt):
        # Only a tag is looked for beyond other tags: an id or a name may come again in the reply.
        reach = words[at:] if word["tag"] else itertools.takewhile(lambda other: not other["tag"], words[at:])
        if (skipped := next((count for count, other in enumerate(reach) if other[0] == word[0]), None)) is not None:
            at, reached = at + skipped + 1, word.end()
        elif at and word["tag"]:
            break
    if not at:
        return None
    end = words[at - 1].end()
    for character in itertools.takewhile(str.isspace, prompt[reached:]):
        if not text.startswith(character, end):
            break
        end += 1
    return end


def _heading_start(text: str, start: int, limit: int, heading: str) -> int:
    """Find where the text ends that stands before a heading, which may name a tool."""
    if expected := [word[0] for word in _WORDS.finditer(heading)]:
        starts = [word.start() for word in _WORDS.finditer(text, start, limit) if word[0] == expected[0]]
        limit = starts[-expected.count(expected[0]) :][0] if starts else limit
    return start + len(text[start:limit].rstrip())
