"""Telling a reply's answer from the reasoning before it."""

import re

from launcher.results.generation.decoding import Reply
from launcher.results.generation.reasoning import without_reasoning

_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]")


def answer_of(reply: Reply) -> str:
    """Return what a reply says after its reasoning. That is nothing if the reply ends while it is still reasoning."""
    if reply.message:
        return answer_in(reply.message["content"])
    raw = reply.raw or reply.text
    after = without_reasoning(raw, reply.begins_in_reasoning)
    if after == raw:
        # A stop token that is not a special token is at the end of `text`, and is no part of the answer.
        return answer_in(raw if reply.text.startswith(raw) else reply.text)
    # The marks around reasoning may be special tokens, which `text` lacks. So `raw` was cut, and its other special
    # tokens are removed here.
    return answer_in(_LIKE_A_SPECIAL_TOKEN.sub(lambda token: token[0] if token[0] in reply.text else "", after))


def answer_in(text: str) -> str:
    """Return what a text says after its reasoning, or what it has between `<answer>` and `</answer>`."""
    text = without_reasoning(text)
    before, is_closed, _ = text.rpartition("</answer>")
    _, is_opened, tagged = before.rpartition("<answer>")
    return (tagged if is_opened and is_closed else text).strip()
