"""The texts of the warnings about examples that were truncated, dropped or altered during tokenization.

Each key of `_FATES` is an outcome, such as `cut`. The encoder counts how many examples had each outcome.
"""

_FATES = {
    "cut": "cut short at data.max_length={max_length}",
    "dropped": "dropped for having no reply or other target within data.max_length={max_length}",
    "no target": "dropped for having no reply or other target",
    "identical": "dropped for having the same reply as chosen and as rejected",
    "identical when cut": "dropped for having replies that differ only past data.max_length={max_length}",
    "long prompt": "dropped for having a prompt longer than data.max_length={max_length}",
    "unasked": "dropped for having an empty question",
    "moved": "had the system turn put into a user's, since the chat template has no place for it",
    "shortened": "lost part of a reply to the chat template, as reasoning often does",
    "reasoning": "lost part of a reply to the chat template: the reasoning in `{detail}`, which it shows only for the "
    "last question, reads under another key or does not read",
    "call left out": "lost a tool call to the chat template, which writes only some of a turn's calls",
    "tools left out": "had tools that the chat template does not describe, so the system turn has to",
    "unread": "had `{detail}` in a turn, where neither shardfit nor the chat template reads it",
    "padded": "had nulls in tools or calls, as Arrow adds them, and those were dropped",
    "null argument": "had a call with a null argument, which is trained on; with `tools`, a null that Arrow added is "
    "told from one that is meant",
    "rendered": "had a prompt that is already rendered, and was not put through the chat template again",
    "rendered otherwise": "had a prompt that is already rendered by another template, and went through this one too",
    "markers": "had a chat template's markers within a turn, where they are trained on as text",
    "chat as text": "began as a rendered conversation and was read as text, so its prompts are targets too",
}


def fate_of(kind: str, max_length: int) -> str | None:
    """Return the warning text for `kind`, an outcome of tokenizing an example, or None if it has no warning.

    For example, `cut` means that the example was truncated, and `unread:score` that a message's `score` field was
    ignored. The text continues a sentence that starts with a count, such as "3 examples".
    """
    name, _, detail = kind.partition(":")
    return _FATES[name].format(max_length=max_length, detail=detail) if name in _FATES else None
