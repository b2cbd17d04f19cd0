"""What a metric reads of a model's reply, and how the answer is told from the reasoning before it."""

import re
from collections.abc import Sequence
from typing import Protocol

from launcher.data.messages import Message

# The marks with which published chat templates open and close a block of reasoning.
_OPENS_REASONING = re.compile(
    r"<(?:\w+:)?(?:think|thinking|reasoning)>|\[THINK\]|<\|START_THINKING\|>|<\|channel\|>analysis|<\|channel>thought"
    r"|<\|content_thinking\|>|to=self<\|message\|>"
)
_CLOSES_REASONING = re.compile(
    r"</(?:\w+:)?(?:think|thinking|reasoning)>|\[/THINK\]|<\|END_THINKING\|>|<channel\|>"
    # Other templates give the reasoning a message of its own. The header of a later message that calls a tool is kept.
    r"|<\|channel\|>final\s*(?:<\|constrain\|>\s*\w*\s*)?<\|message\|>|\bto=user<\|message\|>"
    r"|\A\s*(?:<\|channel\|>analysis|to=self<\|message\|>|<\|content_thinking\|>)(?s:.*?)<\|(?:end|eom|end_message)\|>"
)
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]")


class Judged(Protocol):
    """A model's reply. `results.generation.decoding.Reply` is one."""

    @property
    def text(self) -> str:
        """The reply, decoded without special tokens."""

    @property
    def tokens(self) -> Sequence[int]: ...


def raw_text(reply: Judged) -> str:
    """Return a reply's text with its special tokens, if those were kept."""
    return getattr(reply, "raw", None) or reply.text


def parsed_message(reply: Judged) -> Message | None:
    """Return a reply as a message, if a server or the tokenizer's response template has parsed it."""
    return getattr(reply, "message", None)


def answer_of(reply: Judged) -> str:
    """Return what a reply says after its reasoning. That is nothing if the reply ends while it is still reasoning."""
    if message := parsed_message(reply):
        return answer_in(message.get("content") or "")
    raw = raw_text(reply)
    after = without_reasoning(raw)
    if after == raw:
        return answer_in(reply.text)
    # The marks around reasoning may be special tokens, which `text` lacks. So `raw` was cut, and its other special
    # tokens are removed here.
    return answer_in(_LIKE_A_SPECIAL_TOKEN.sub(lambda token: token[0] if token[0] in reply.text else "", after))


def answer_in(text: str) -> str:
    """Return what a text says after its reasoning, or what it has between `<answer>` and `</answer>`."""
    text = without_reasoning(text)
    before, is_closed, _ = text.rpartition("</answer>")
    _, is_opened, tagged = before.rpartition("<answer>")
    return (tagged if is_opened and is_closed else text).strip()


def without_reasoning(text: str) -> str:
    """Remove a text's reasoning. The opening mark may be missing, because many templates write it into the prompt."""
    after = _CLOSES_REASONING.split(text)[-1]
    return "" if _OPENS_REASONING.match(after.lstrip()) else after
