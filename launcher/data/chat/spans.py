"""Finding the character spans of a rendered conversation that are training targets.

A target is what the model would have to generate: it starts at the end of the generation prompt, ends with a stop
token, and leaves out any other role's text. `passages.py` gives only the position of a reply's own words. This module
extends them in both directions over the markup that the model must write too, such as <think> or a call's JSON.
"""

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
    """A range of characters that the model generates in one go. If it has no stop token, `missing_stop` must follow."""

    turn: int
    start: int
    end: int
    missing_stop: int | None = None


def target_spans(
    conversation: Conversation, text: str, located: list[Located], stops: Stops, prompt: Callable[[str], str | None]
) -> Iterator[Span]:
    """Yield the target spans, in text order. `prompt(role)` returns the generation prompt after that role's turn.

    This walks over the located passages. An assistant's passage opens a span at the end of the generation prompt
    before it. The span closes at the first stop token before the next passage. If there is none, it continues into the
    next passage if that is the assistant's too, and otherwise it closes with a `missing_stop`.
    """
    roles = [message["role"] for message in conversation.messages]
    targets = set(conversation.replies)
    places = _with_unseen_replies(roles, located)
    limits = [*(place.core_start for place in located), len(text)]
    position = 0  # The end of the last span, or of another role's last passage.
    start = None  # The start of the open span.
    last_role = "user"
    last_turn = None
    for place, following in itertools.zip_longest(places, places[1:]):
        if roles[place.turn] != "assistant":
            position = max(position, place.end)
            last_role = roles[place.turn]
            continue
        limit = limits[bisect.bisect(limits, place.core_start)] if place.core_start < len(text) else len(text)
        if start is None:
            asked = prompt("tool" if roles[place.turn - 1] == "tool" else last_role)
            if asked is None:
                asked = prompt("user")
            start = _prompt_end(text, position, place.core_start if place.passage else limit, asked)
            if start is None:
                # No generation prompt was written. Markup after another turn is then the model's to write, but markup
                # between two parts of the same turn is not.
                follows_another_turn = asked is not None and position > 0 and place.turn != last_turn
                start = position if follows_another_turn else max(position, place.start)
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
            heading = stops.headings.get(roles[following.turn], "") if following else ""
            end = _heading_start(text, written, limit, heading)
            span = Span(place.turn, start, end, stops.after_call)
        else:
            end = max(start, place.end)
            if text.startswith(stops.closing, end):
                end += len(stops.closing)
            span = Span(place.turn, start, end, stops.after_reply)
        if place.turn in targets:
            yield span
        position = span.end
        start = None
        last_turn = place.turn


def _with_unseen_replies(roles: list[str], located: list[Located]) -> list[Located]:
    """Add an empty position for each reply that has no located text, such as a call that is written only by its id."""
    ends = {place.turn: place.end for place in located}
    reached = itertools.accumulate((ends.get(turn, 0) for turn in range(len(roles))), max)
    unseen = [
        Located(turn, None, end, end, end, end)
        for turn, end in enumerate(reached)
        if roles[turn] == "assistant" and turn not in ends
    ]
    return sorted([*located, *unseen], key=lambda place: (place.core_start, place.turn))


def _prompt_end(text: str, start: int, limit: int, prompt: str | None) -> int | None:
    """Return the offset at which the generation prompt ends within `text[start:limit]`, or None if it is absent.

    Before an earlier reply, a template may write the prompt with another id in it, or write only its first part. So
    unless it matches exactly, the prompt's words and tags are matched in order, as far as they go.
    """
    if prompt is None:
        return None
    if text.startswith(prompt, start, limit) or not prompt.strip():
        return start + len(prompt) if text.startswith(prompt, start) else start
    words = list(_WORDS.finditer(text, start, limit))
    at = 0  # The index in `words` after the last match.
    reached = 0  # The offset in `prompt` after the last match.
    for word in _WORDS.finditer(prompt):
        # Look for an ordinary word only up to the next tag, because an id or a name may recur in the reply.
        reach = words[at:] if word["tag"] else itertools.takewhile(lambda other: not other["tag"], words[at:])
        skipped = next((count for count, other in enumerate(reach) if other[0] == word[0]), None)
        if skipped is not None:
            at += skipped + 1
            reached = word.end()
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
    """Return the offset where a reply ends and the next role header begins.

    Only the first word of `heading` is matched, because the rest may hold a tool's name.
    """
    expected = [word[0] for word in _WORDS.finditer(heading)]
    if expected:
        starts = [word.start() for word in _WORDS.finditer(text, start, limit) if word[0] == expected[0]]
        limit = starts[-expected.count(expected[0]) :][0] if starts else limit
    return start + len(text[start:limit].rstrip())
