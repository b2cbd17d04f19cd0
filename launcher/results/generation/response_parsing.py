"""Turning generated tokens into a `Reply`: its text, and its reasoning and tool calls if the tokenizer parses those."""

from typing import TYPE_CHECKING

from launcher.data.messages import Message
from launcher.results.generation.decoding import EncodedPrompt, Reply
from launcher.results.generation.reasoning import opens_reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# This many tokens at the end of a prompt are enough to hold a mark such as `<think>`, even if it is spelt out.
_ENDING_TOKENS = 24


def reply_from(tokenizer: "PreTrainedTokenizerBase", prompt: EncodedPrompt, tokens: list[int], is_cut: bool) -> Reply:
    """`tokens` ends with the stop token, unless the reply was cut."""
    said = tokens if is_cut else tokens[:-1]
    return Reply(
        text=tokenizer.decode(tokens, skip_special_tokens=True),
        tokens=tokens,
        is_cut=is_cut,
        raw=tokenizer.decode(said),
        message=_parsed(tokenizer, prompt, said),
        begins_in_reasoning=opens_reasoning(tokenizer.decode(prompt.ids[-_ENDING_TOKENS:])),
    )


def _parsed(tokenizer: "PreTrainedTokenizerBase", prompt: EncodedPrompt, tokens: list[int]) -> Message | None:
    """Return a reply as a message, or None if the tokenizer has no `response_template` that the reply follows."""
    if not tokens or getattr(tokenizer, "response_template", None) is None:
        return None
    try:
        message = tokenizer.parse_response(tokens, prefix=prompt.ids, tools=prompt.tools)
    except (ValueError, TypeError, LookupError):  # For example, a tool call is not valid JSON.
        return None
    if not isinstance(message, dict):
        return None
    calls = message.get("tool_calls") or []
    is_well_formed = isinstance(calls, list) and all(
        isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls
    )
    content = message.get("content") or ""
    if not is_well_formed or not isinstance(content, str):
        return None
    return {"role": "assistant"} | message | {"content": content}
