"""Finding the character spans of a rendered conversation that are training targets.

A target is what the model would have to generate: it starts at the end of the generation prompt, ends with a stop
token, and leaves out any other role's text. `passages.py` gives only the position of a reply's own words. This module
extends that position in both directions, over the markup that the model must write too, such as <think> or a tool
call's JSON.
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
    """A range of characters in the rendered conversation that the model generates without interruption.

    If the template wrote no stop token at the end of the range, `missing_stop` is the id of the stop token that the
    model should learn to write there.
    """

    turn: int
    start: int
    end: int
    missing_stop: int | None = None


def target_spans(
    conversation: Conversation, text: str, located: list[Located], stops: Stops, prompt: Callable[[str], str | None]
) -> Iterator[Span]:
    """Yield, in order, the character ranges of a rendered conversation that are training targets.

    `text` is the conversation as the chat template rendered it. A passage is a message's content, a message's
    reasoning, or a tool call's name. `located` gives each passage's position in `text`. `prompt(role)` returns the
    generation prompt, such as "<|im_start|>assistant", that follows a turn of that role.

    A range starts just after a generation prompt, and covers the assistant's passage that follows. Where it ends
    depends on what comes after the passage:

    - a stop token: the range includes the token, and ends there;
    - another of the assistant's passages, with no stop token first: the range goes on over it;
    - anything else: the range ends without a stop token, and has `missing_stop` set.
    """
    roles = [message["role"] for message in conversation.messages]
    targets = set(conversation.replies)
    places = _with_unseen_replies(roles, located)
    limits = [*(place.core_start for place in located), len(text)]
    # How far `text` has been processed: the offset just after the latest assistant reply or other role's message.
    position = 0
    start = None  # The character offset at which the current target span starts, or None between spans.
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
                # No generation prompt precedes this assistant text (content, reasoning or tool name). If the text
                # begins a turn, the training target starts where the previous turn ended, and so includes whatever the
                # template wrote in between. If the text continues a turn, the target starts at the text itself.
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
    """Add a zero-length position for each assistant turn whose text was not found in the chat template's output.

    `located` lists the positions of the texts that were found. The result has both those and the added positions. A
    turn's text is not found if, for example, the template writes only the id of its tool call.
    """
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

    A chat template may shorten the generation prompt in earlier turns, for example by leaving out a final <think>. It
    may also vary part of the prompt, such as a message id. So if there is no exact match, the prompt is split into
    pieces: tags such as <think>, runs of letters and digits, and single symbols. The pieces are searched for in order,
    and the end of the last one found is returned.
    """
    if prompt is None:
        return None
    if text.startswith(prompt, start, limit) or not prompt.strip():
        return start + len(prompt) if text.startswith(prompt, start) else start
    words = list(_WORDS.finditer(text, start, limit))
    # `words` is the text split into tags such as <think>, runs of letters and digits, and single symbols. The loop
    # splits the generation prompt in the same way, and searches for each of its pieces in `words[at:]`.
    at = 0
    reached = 0  # The character offset in `prompt` up to which the prompt has been matched.
    for word in _WORDS.finditer(prompt):
        # `word` is the next piece of the generation prompt. If it is a tag, such as <think>, search all the remaining
        # text for it. If it is anything else, such as "assistant", search only up to the next tag, because a later
        # match could be part of the reply.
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
    """Return the offset in `text` at which a reply ends, by searching for the start of the next turn.

    `heading` is the text that the chat template writes to open that turn, such as "<|im_start|>tool". Only its first
    tag, word or symbol is searched for, because the rest may contain a tool's name, which varies.
    """
    expected = [word[0] for word in _WORDS.finditer(heading)]
    if expected:
        starts = [word.start() for word in _WORDS.finditer(text, start, limit) if word[0] == expected[0]]
        limit = starts[-expected.count(expected[0]) :][0] if starts else limit
    return start + len(text[start:limit].rstrip())
