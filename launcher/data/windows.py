"""Tokenizing a long text in windows, because a tokenizer needs over a hundred bytes of memory per character."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WINDOW_CHARACTERS = 2**18
# The number of characters of overlap on each side of a window of text. Text further away than this is assumed not to
# affect how the window is tokenized.
_CONTEXT_CHARACTERS = 2**12
_IDS_AND_OFFSETS: dict[str, Any] = {
    "add_special_tokens": False,
    "return_offsets_mapping": True,
    "return_attention_mask": False,
    "return_token_type_ids": False,
    "verbose": False,
}


def tokenize_in_windows(tokenizer: "PreTrainedTokenizerBase", text: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Tokenize a text in windows, to bound memory. Return the token ids and each token's character offsets.

    The ids have shape [tokens] and include no added start or end token. The offsets have shape [tokens, 2].

    Each window is tokenized with some overlap on both sides, and only the tokens that start inside the window are kept,
    so the result equals that of tokenizing the whole text. A slow (pure Python) tokenizer gets the whole text at once,
    and the offsets are then None.
    """
    if not tokenizer.is_fast:
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32), None
    ids, offsets = [], []
    opening = 0  # The offset in `text` where tokenizing starts. Tokens from here to `position` are only context.
    position = 0  # The offset in `text` of the current window. Tokens that start before this offset are discarded.
    while True:
        closing = position + WINDOW_CHARACTERS + _CONTEXT_CHARACTERS
        encoded = tokenizer(text[opening:closing], **_IDS_AND_OFFSETS)
        flat = np.fromiter(itertools.chain.from_iterable(encoded["offset_mapping"]), np.int32)
        places = flat.reshape(-1, 2) + opening
        starts = places[:, 0]
        is_last = closing >= len(text)
        first = starts.searchsorted(position)
        stop = len(starts) if is_last else starts.searchsorted(position + WINDOW_CHARACTERS)
        ids.append(np.array(encoded["input_ids"][first:stop], np.int32))
        offsets.append(places[first:stop])
        if is_last:
            return np.concatenate(ids), np.concatenate(offsets)
        position += WINDOW_CHARACTERS
        # The next window of text is tokenized with some of the preceding text as context. Start that context at a token
        # boundary. Otherwise the two windows could split a long run of digits or spaces into different tokens.
        earlier = places[: starts.searchsorted(position - _CONTEXT_CHARACTERS), 1]
        opening = min(int(earlier[-1]), position - 1) if len(earlier) else opening


def added_around(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    """Return the special tokens that a tokenizer adds before every text, and those that it adds after."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    of_text = [index for index, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
    return encoded["input_ids"][: of_text[0]], encoded["input_ids"][of_text[-1] + 1 :]
