"""Splitting a preference pair, in any of its common layouts, into a prompt and two replies.

The turns are returned in the data file's own format. They are parsed here only in order to compare them. A malformed
pair raises ValueError.
"""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from launcher.data.images.files import IMAGE_MARK
from launcher.data.images.parts import OpenPlace
from launcher.data.messages import are_turns, as_text, opens_with_a_question, parse_messages, reply_turns, structured
from launcher.data.transcripts import is_transcript, joined_transcript, transcript_turns

SIDES = ("chosen", "rejected")
_REQUEST_AS_TEXT = re.compile(r"""\s*\{\s*["']messages["']\s*:\s*\[""")

Turns = list[Any]


@dataclass(frozen=True)
class SplitPair:
    """A preference pair, split into the two replies and the fields that they share (prompt, system and tools).

    `columns` maps each field to its column's name, for error messages.
    """

    shared: dict[str, Any]
    replies: list[Any]
    columns: dict[str, str]


def split_pair(values: dict[str, Any], columns: dict[str, str]) -> SplitPair:
    """Split the `values` of a preference row into the prompt and the chosen and rejected replies.

    Text in the `Human: ... Assistant: ...` style is first converted to turns. There are then two cases.

    If the chosen or rejected column holds a whole conversation, the prompt is the opening turns that the two columns
    share. If the row also has a prompt column with other turns, those turns are added at the start of the prompt.

    If both columns hold only a reply, the prompt comes from the prompt column. If the prompt column ends with a copy of
    either reply, that copy is removed.
    """
    shared, columns = _prompt_parts(values, columns)
    prompt = shared.get("prompt")
    replies = [values[side] for side in SIDES]
    if is_transcript(prompt) and all(isinstance(reply, str) for reply in replies):
        replies = [reply if is_transcript(reply) else joined_transcript(str(prompt), reply) for reply in replies]
        replies = [transcript_turns(reply) for reply in replies]
        prompt = None
    elif is_transcript(prompt):
        prompt = transcript_turns(str(prompt), is_prompt=True)
    replies = [reply_turns(reply, columns[side]) for side, reply in zip(SIDES, replies, strict=True)]
    if prompt is None:
        replies = [transcript_turns(reply) if _begins_a_transcript(reply) else reply for reply in replies]
    elif _repeat_the_prompt(replies, prompt):
        replies = [transcript_turns(reply) if is_transcript(reply) else reply for reply in replies]
    if any(map(_is_whole_conversation, replies)) or prompt is None:
        opening, replies = _shared_opening(replies, columns)
        for part, given in (("context", shared.pop("context", None)), ("prompt", prompt)):
            opening = _with_unrepeated(given, opening, columns.get(part, part))
        return SplitPair(shared | {"prompt": opening}, replies, columns | {"prompt": columns["chosen"]})
    if are_turns(prompt):
        prompt = _without_a_reply(structured(prompt, columns["prompt"]), replies, columns)
    return SplitPair(shared | {"prompt": prompt}, replies, columns)


def _prompt_parts(values: dict[str, Any], columns: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a preference row's fields other than the two replies, and an updated copy of `columns`.

    If the row has a `context` field but no `prompt` field, `context` is renamed to `prompt` in both results.
    """
    shared = {part: value for part, value in values.items() if part not in SIDES}
    if "context" in shared and "prompt" not in shared:
        shared["prompt"] = shared.pop("context")
        columns = columns | {"prompt": columns["context"]}
    request = shared.get("prompt")
    if isinstance(request, str) and _REQUEST_AS_TEXT.match(request):
        request = structured(request, columns["prompt"])
    # OpenAI's preference format nests the messages and the tools inside the prompt column.
    if isinstance(request, dict) and "messages" in request:
        shared["prompt"] = request["messages"]
        if request.get("tools"):
            shared["tools"] = request["tools"]
        columns = columns | {"tools": f"{columns['prompt']}.tools"}
    return shared, columns


def _begins_a_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:")


def _repeat_the_prompt(replies: list[Any], prompt: Any) -> bool:
    """Return whether replies in the `Human: ... Assistant: ...` style are whole conversations that repeat the prompt.

    The result is true if both replies open with the same turn, or if a `Human:` turn contains the prompt. Otherwise, a
    reply in that style is taken to be a single answer that happens to contain a dialogue. For example, the prompt may
    be "Write a dialogue between a user and an assistant".
    """
    transcripts = [transcript_turns(reply) for reply in replies if is_transcript(reply)]
    if not transcripts:
        return False
    if len(transcripts) == 2 and transcripts[0][0] == transcripts[1][0]:
        return True
    asked = [message["content"] for message in parse_messages(_as_turns(prompt, "user", "prompt"), "prompt")]
    questions = [turn["content"] for turns in transcripts for turn in turns if turn["role"] != "Assistant"]
    return any(text.strip() in question for text in asked for question in questions)


def _is_whole_conversation(side: Any) -> bool:
    return isinstance(side, list) and opens_with_a_question(side)


def _as_turns(value: Any, role: str, field: str) -> Turns:
    return structured(value, field) if are_turns(value) else [{"role": role, "content": as_text(value, field)}]


def _gist(turn: Any, field: str) -> tuple[str, str, str]:
    """Reduce a turn to its role, its text, and its tool calls and images, to compare turns in different formats."""
    messages = parse_messages([turn], field)
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    images = [
        image for message in messages for image in message.get("images") or () if not isinstance(image, OpenPlace)
    ]
    text = "".join(message["content"].replace(IMAGE_MARK, "").strip() for message in messages)
    return messages[0]["role"], text, str(calls + images)


def _shared_opening(sides: list[Any], columns: dict[str, str]) -> tuple[Turns, list[Any]]:
    """Split the chosen and rejected conversations, `sides`, into their shared opening turns and the rest of each.

    If one side is a whole conversation and the other is only a reply, all but the last turn of the whole conversation
    are returned as the shared turns.
    """
    whole = [side for side in sides if _is_whole_conversation(side)]
    if len(whole) == 1:
        if len(whole[0]) < 2 or opens_with_a_question(whole[0][-1:]):
            raise ValueError(f"{columns[SIDES[sides.index(whole[0])]]} should end with the assistant's reply")
        return whole[0][:-1], [side[-1:] if side is whole[0] else side for side in sides]
    if not all(isinstance(side, list) for side in sides):
        raise ValueError("it has no prompt. Name its column with data.columns.prompt, or give whole conversations")
    chosen, rejected = sides

    def is_same(turns: tuple[Any, Any]) -> bool:
        return turns[0] == turns[1] or _gist(turns[0], columns["chosen"]) == _gist(turns[1], columns["rejected"])

    count = len(list(itertools.takewhile(is_same, zip(chosen[:-1], rejected[:-1], strict=False))))
    if not count:
        raise ValueError(f"{columns['chosen']} and {columns['rejected']} should begin with the same prompt")
    return chosen[:count], [chosen[count:], rejected[count:]]


def _with_unrepeated(prompt: Any, opening: Turns, field: str) -> Turns:
    """Return a preference pair's whole prompt, without repeating turns that the row gives twice.

    A row can give its prompt in two places: in the prompt column, `prompt`, and in the turns with which both the chosen
    and the rejected conversation begin, `opening`. The result is `opening`, preceded by any turns of the prompt column
    that are not already in it.
    """
    if prompt is None or prompt in ("", []):
        return opening
    said = [_gist(turn, field) for turn in opening]
    if not are_turns(prompt):
        # The prompt column is plain text. `opening` holds the turns that start both the chosen and the rejected
        # conversation. Ignore the text as a duplicate if a turn in `opening` contains it, or if the text contains every
        # user turn in `opening`.
        text = as_text(prompt, field).strip()
        questions = [words for role, words, _ in said if role == "user"]
        if any(text in words for _, words, _ in said) or (questions and all(words in text for words in questions)):
            return opening
    turns = _as_turns(prompt, "user", field)
    gists = [_gist(turn, field) for turn in turns]
    # `opening` holds the turns that start both the chosen and the rejected conversation. Ignore the prompt column if
    # all its turns are in `opening`, or if the column begins with `opening`. For example, the `messages` column of many
    # data sets holds `opening` followed by a reply.
    if gists[: len(said)] == said or set(gists) <= set(said):
        return opening
    has_system_turn = said[0][0] == "system"
    if has_system_turn and gists[0] == said[0]:
        turns, gists = turns[1:], gists[1:]
    system = opening[:has_system_turn]
    opening, said = opening[has_system_turn:], said[has_system_turn:]
    start = next(index for index in range(len(gists) + 1) if _overlap(gists[index:], said))
    return [*system, *turns[:start], *opening]


def _overlap(first: list[Any], second: list[Any]) -> bool:
    """Return whether either list is a prefix of the other."""
    return all(one == other for one, other in zip(first, second, strict=False))


def _without_a_reply(prompt: Any, replies: list[Any], columns: dict[str, str]) -> Any:
    """Return the turns of `prompt`. If they end with a copy of the chosen or rejected reply, leave that copy out."""
    field = columns["prompt"]
    if not isinstance(prompt, list) or not prompt or opens_with_a_question(prompt[-1:]):
        return prompt
    for side, reply in zip(SIDES, replies, strict=True):
        turns = _as_turns(reply, "assistant", columns[side])
        ending = [_gist(turn, field) for turn in prompt[-len(turns) :]]
        if len(turns) < len(prompt) and ending == [_gist(turn, columns[side]) for turn in turns]:
            return prompt[: -len(turns)]
    # The prompt ends with an empty assistant's turn, which is only a placeholder for the reply. Remove it.
    if not _gist(prompt[-1], field)[1] and len(prompt) > 1:
        return prompt[:-1]
    raise ValueError(
        f"{field} ends with a reply that is neither {columns['chosen']} nor {columns['rejected']}, so it is not clear "
        "what those answer. End it with the user's turn"
    )
