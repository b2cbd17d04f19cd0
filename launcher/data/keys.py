"""Hashes of examples, used to keep held-out data out of training. They do not depend on the tokenizer."""

import hashlib
import re
from array import array
from collections.abc import Iterator

from launcher.data.examples import NO_TARGET, Conversation, Example, Pair, Text, Tokens
from launcher.data.images.files import IMAGE_MARK, ImageFile

# Whether an example is held out for evaluation depends on the hash of its prompt. The prompt is normally the turns
# before the first reply. But all conversations that open with "Hello!" would then have the same hash. So the prompt
# extends past each reply, leaving the reply out, until the user's turns add up to at least this many characters.
_LONGEST_GREETING = 24


def example_keys(example: Example) -> tuple[int, int]:
    """Return two hashes: one of an example's prompt, and one that identifies the whole example.

    For a preference pair, both hashes are the hash of the prompt. Two pairs with the same prompt often share a reply,
    so training on one of them would leak into an evaluation on the other.
    """
    if isinstance(example, Pair):
        prompt = example_keys(example.chosen)[0]
        return prompt, prompt
    if isinstance(example, Text):
        text = _with_digests(example.text, iter(example.images)) if example.images else example.text
        whole = _hash(text.strip().encode())
        return whole, whole
    return _conversation_keys(example) if isinstance(example, Conversation) else _token_keys(example)


def _conversation_keys(conversation: Conversation) -> tuple[int, int]:
    turns, prompt = [], []
    asked = 0  # The number of characters in the user's turns that have been added to `prompt`.
    is_prompt_over = False
    images = iter(conversation.images)
    for index, message in enumerate(conversation.messages):
        content = _with_digests(message["content"], images) if conversation.images else message["content"]
        turn = f"{message['role']}\0{content.strip()}"
        if "tool_calls" in message:
            turn += str([call["function"] for call in message["tool_calls"]])
        turns.append(turn)
        if index in conversation.replies:
            is_prompt_over = asked >= _LONGEST_GREETING
        elif not is_prompt_over:
            prompt.append(turn)
            asked += len(content) if message["role"] == "user" else 0
    return _hash(_encoded(prompt).lower()), _hash(_encoded(turns))


def _with_digests(text: str, images: Iterator[ImageFile]) -> str:
    """Replace each `IMAGE_MARK` with its image's digest, so that one text with different images hashes differently."""
    return re.sub(IMAGE_MARK, lambda _: next(images).digest, text)


def _token_keys(tokens: Tokens) -> tuple[int, int]:
    ids = array("i", tokens.input_ids)
    first_target = next((index for index, label in enumerate(tokens.labels or ()) if label != NO_TARGET), 0)
    whole = _hash(ids.tobytes())
    prompt = _hash(ids[:first_target].tobytes()) if first_target > 1 else whole
    return prompt, whole


def _encoded(turns: list[str]) -> bytes:
    return "\0".join(turns).encode(errors="surrogatepass")


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
