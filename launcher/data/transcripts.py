"""Conversations that are written as one text under `Human:` and `Assistant:` headings, as in HH-RLHF."""

import re
from typing import Any

_OPENING = re.compile(r"\s*(Human|User):")
_REPLY_HEADING = re.compile(r"\nAssistant:")


def is_transcript(value: Any) -> bool:
    """Return whether a value is a conversation written as one string, under `Human:` and `Assistant:` headings.

    A string with no `Assistant:` heading counts only if it starts with two newlines and `Human:`, as in HH-RLHF.
    """
    if not isinstance(value, str) or not _OPENING.match(value):
        return False
    return value.startswith("\n\nHuman:") or bool(_REPLY_HEADING.search(value))


def awaits_a_reply(value: Any) -> bool:
    """Return whether a value is a `Human: ... Assistant: ...` transcript whose last `Assistant:` turn is empty."""
    return is_transcript(value) and value.rstrip().endswith("\nAssistant:")


def transcript_turns(text: str, is_prompt: bool = False) -> list[dict[str, str]]:
    """Split a `Human: ... Assistant: ...` transcript into turns. With `is_prompt`, drop a final empty reply."""
    text = text.lstrip()
    asker = text.partition(":")[0]
    gap = "\n" if "\n\nAssistant:" not in text and "\nAssistant:" in text else "\n\n"
    _, *parts = re.split(f"{gap}({asker}|Assistant): ?", gap + text)
    turns = [{"role": role, "content": words} for role, words in zip(parts[::2], parts[1::2], strict=True)]
    return turns[:-1] if is_prompt and awaits_a_reply(text) else turns


def joined_transcript(prompt: str, reply: str) -> str:
    """Join a prompt and a reply into one `Human: ... Assistant: ...` transcript.

    The prompt may end before the last `Assistant:` heading, just after that heading, or partway through the reply.
    """
    gap = "\n" if "\n\nAssistant:" not in prompt and "\nAssistant:" in prompt else "\n\n"
    if reply.lstrip().startswith("Assistant:"):
        return prompt.rstrip().removesuffix("Assistant:").rstrip() + gap + reply.lstrip()
    if transcript_turns(prompt)[-1]["role"] != "Assistant":
        return f"{prompt.rstrip()}{gap}Assistant: {reply.lstrip()}"
    return f"{prompt.rstrip()} {reply.lstrip()}" if awaits_a_reply(prompt) else prompt + reply
