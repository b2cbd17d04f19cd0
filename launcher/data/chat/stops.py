"""Finding the tokens with which a chat template ends a reply and a tool call.

Two small probe conversations are rendered, one plain and one with tool calls. Each message's text is a unique
placeholder. The special tokens between a reply and the next turn form two groups. The *closing* tokens, such as
<|im_end|>, also follow the last turn of a conversation. The *heading* tokens, such as <|im_start|>, open the next turn.
The stop token is chosen from these two groups, preferably a token that the model's generation config lists. The
training labels and the saved generation config both use the chosen stop token, so they agree.
"""

import itertools
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from launcher.data.chat.passages import mark
from launcher.data.chat.template import DIALECTS, ChatTemplate
from launcher.data.messages import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_QUESTION, _REPLY, _NEXT_QUESTION, _LAST_REPLY, _ARGUMENT, _RESULT = (mark(number) for number in range(6))
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


@dataclass(frozen=True)
class Stops:
    """How a chat template ends and separates turns."""

    # Matches the text of any token at which generation stops.
    pattern: re.Pattern[str]
    # The ids of the stop tokens that the chat template writes after a reply and after a tool call.
    of_template: tuple[int, ...]
    # If the template writes no stop token after an assistant's turn, shardfit appends one, so that the model learns to
    # stop. These are the ids of the token to append after a reply, and of the token to append after a tool call.
    after_reply: int | None
    after_call: int | None
    # Any fixed text that the template puts between the end of a reply and the stop token.
    closing: str
    # Maps a role to the header that the template writes when a turn of that role follows an assistant's turn.
    headings: dict[str, str]
    # The text that the template writes between the end of a user's message and the start of the reply.
    generation_prompt: str
    # Whether the template opens a conversation with the tokenizer's start token.
    has_start_token: bool
    # The special tokens between one turn and the next, as text.
    separators: tuple[str, ...]


def find_stops(template: ChatTemplate, declared: Collection[int], has_tools: bool) -> Stops:
    """Probe a template for its stop tokens. `declared` holds the stop tokens in the model's generation config."""
    tokenizer = template.tokenizer
    probe = _Probe(template, [_TOOL] if has_tools else None)
    known = {*declared, tokenizer.eos_token_id} & probe.controls.keys()
    text, prompt = probe.replies()
    between = _between(text, _REPLY, _NEXT_QUESTION)
    final = _between(text, _LAST_REPLY, None)
    closing, heading = probe.closing_and_heading(between, final)
    in_final = probe.controls_in(final)
    of_user = probe.controls_in(_between(text, _QUESTION, _REPLY))[:1]
    # Choose the stop token that ends a reply. Each argument is a list of candidate tokens, and the most reliable list
    # comes first. The first token of the first non-empty list is chosen.
    reply_stop = _first(
        [token for token in closing + heading if token in known],
        [token for token in closing if token in of_user],
        [token for token in in_final if token in known],
        closing[-1:],
        in_final[-1:],
        heading,
    )
    is_written_last = reply_stop in in_final or tokenizer.eos_token_id is None
    after_reply = reply_stop if is_written_last else tokenizer.eos_token_id
    stop_text = probe.controls.get(reply_stop)
    wrapper = next((part.partition(stop_text)[0] for part in (between, final) if stop_text and stop_text in part), "")

    to_result, after_last_call, between_calls = probe.calls()
    call_closing, call_heading = probe.closing_and_heading(to_result, after_last_call)
    # Generation must not stop until the turn's last tool call is written. So a token that the template also writes
    # between two calls of one turn cannot be the stop token.
    after_all_calls = [token for token in call_closing if token not in probe.controls_in(between_calls + wrapper)]
    call_stop = _first(
        [token for token in call_closing + call_heading if token in {*known, reply_stop}],
        [] if reply_stop in heading else after_all_calls[-1:],
        call_heading,
    )
    of_template = tuple(dict.fromkeys(token for token in (reply_stop, call_stop) if token is not None))
    texts = sorted((probe.controls[token] for token in {*known, *of_template}), key=len, reverse=True)
    return Stops(
        pattern=re.compile("|".join(map(re.escape, texts)) or "(?!)"),
        of_template=of_template,
        after_reply=after_reply,
        after_call=after_reply if call_stop is None else call_stop,
        closing=wrapper,
        headings={"user": _beyond(between, final), "tool": _beyond(to_result, after_last_call)},
        generation_prompt=prompt,
        has_start_token=bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token),
        separators=tuple(probe.controls[token] for token in closing + heading + in_final + of_user),
    )


def control_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    """Return the special tokens' texts by id. Added tokens such as `<|user|>` count even if not flagged as special."""
    added = tokenizer.added_tokens_decoder.items()
    texts = {index: token.content for index, token in added if token.special or re.search("[|\uff5c]", token.content)}
    texts |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
    is_unknown_only = tokenizer.unk_token_id != tokenizer.eos_token_id
    return {index: text for index, text in texts.items() if not (is_unknown_only and index == tokenizer.unk_token_id)}


class _Probe:
    """Renders small conversations with placeholder messages, to see what a chat template writes around each message."""

    def __init__(self, template: ChatTemplate, tools: list[Any] | None) -> None:
        self._template = template
        self._tools = tools
        self.controls: dict[Any, str] = control_tokens(template.tokenizer)

    def replies(self) -> tuple[str, str]:
        """Render a probe conversation of two questions and two replies. Return its text and the generation prompt."""
        texts = _QUESTION, _REPLY, _NEXT_QUESTION, _LAST_REPLY
        turns = [_turn(role, text) for role, text in zip(("user", "assistant") * 2, texts, strict=True)]
        text = self._render(turns, texts) or self._render([turns[0], turns[-1]], [_LAST_REPLY])
        return text, _between(self._render(turns[:1], [_QUESTION], is_asking=True), _QUESTION, None)

    def calls(self) -> tuple[str, str, str]:
        """Render probe conversations with tool calls, to see what the template writes after a call's arguments.

        Returns that text for three conversations:

        - the call is followed by the tool's result: the text up to that result;
        - the call is the last turn: all of the remaining text;
        - the call is followed by a second call: the text up to the second call's arguments.
        """
        for count in (2, 1):
            ids = [f"call0000{number}" for number in range(count)]
            function = {"name": "probe", "arguments": {"key": _ARGUMENT}}
            calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
            asked = [_turn("user", _QUESTION), _turn("assistant", "", tool_calls=calls)]
            results = [_turn("tool", _RESULT, name="probe", tool_call_id=call_id) for call_id in ids]
            if text := self._render([*asked, *results, _turn("assistant", _REPLY)], [_ARGUMENT, _RESULT]):
                *earlier, to_result = text.partition(_RESULT)[0].split(_ARGUMENT)
                final = self._render(asked, [_ARGUMENT]).rpartition(_ARGUMENT)[2]
                return to_result if earlier else "", final, "".join(earlier[1:])
        return "", "", ""

    def controls_in(self, text: str) -> list[int]:
        ids = self._template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for token in ids if token in self.controls]

    def closing_and_heading(self, between: str, final: str) -> tuple[list[int], list[int]]:
        """Split the special tokens between two turns into those that close one turn and those that open the next.

        `between` is the text between the turns, and `final` is the text after a conversation's last turn. The closing
        tokens are the leading special tokens that both texts have in common. In ChatML, the result is the ids of
        [<|im_end|>] and of [<|im_start|>].
        """
        tokens = self.controls_in(between)
        count = _common_prefix_length(tokens, self.controls_in(final))
        return tokens[:count], tokens[count:]

    def _render(self, turns: list[Message], wanted: Collection[str], is_asking: bool = False) -> str:
        """Render `turns` with the chat template, and return text that contains every string in `wanted`.

        Templates expect different message formats, such as content as a string or as a list of parts. So each format in
        `DIALECTS` is tried until one gives such text. Returns an empty string if none does.
        """
        for opening, dialect in itertools.product(([], [_turn("system", "Be brief.")]), DIALECTS):
            with suppress(ValueError):
                text = self._template.render(dialect.translate([*opening, *turns]), self._tools, is_asking)
                if all(piece in text for piece in wanted):
                    return text
        return ""


def _turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _between(text: str, first: str, second: str | None) -> str:
    rest = text.partition(first)[2]
    return rest.partition(second)[0] if second else rest


def _common_prefix_length(first: Collection[Any], second: Collection[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _beyond(between: str, final: str) -> str:
    """Return the header that opens a turn, such as "<|im_start|>user".

    The text `between` two turns is an end-of-turn marker and then the header. The `final` text, after the last turn,
    starts with the same marker. So the header is what is left of `between` after their common prefix.
    """
    words = [re.findall(r"<[^<>\s]+>|\w+|\W", text) for text in (between, final)]
    return "".join(words[0][_common_prefix_length(*words) :])


def _first(*candidates: list[int]) -> int | None:
    return next(itertools.chain(*candidates), None)
