"""Finding the block of reasoning that some models write before their answer."""

import re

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


def opens_reasoning(prompt_ending: str) -> bool:
    """Return whether a prompt ends with the mark that opens reasoning, so that the reply begins inside that block."""
    *before, after = _OPENS_REASONING.split(prompt_ending)
    return bool(before) and not after.strip()


def without_reasoning(text: str, is_open: bool = False) -> str:
    """Return what follows a text's reasoning, which is nothing if the reasoning is never closed.

    The opening mark may be missing, because many templates write it into the prompt. `is_open` says that this one did.
    """
    *reasoning, after = _CLOSES_REASONING.split(text)
    is_unfinished = (is_open and not reasoning) or _OPENS_REASONING.match(after.lstrip())
    return "" if is_unfinished else after
