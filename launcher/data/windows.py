"""Tokenizing a long text in windows, because a tokenizer needs over a hundred bytes of memory per character."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WINDOW_CHARACTERS = 2**18
# The overlap on each side of a window. No token depends on text that is further away than this.
_CONTEXT_CHARACTERS = 2**12
_IDS_AND_OFFSETS: dict[str, Any] = {
    "add_special_tokens": False,
    "return_offsets_mapping": True,
    "return_attention_mask": False,
    "return_token_type_ids": False,
    "verbose": False,
}


def tokenize_in_windows(tokenizer: "PreTrainedTokenizerBase", text: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a text's token ids [tokens], without start or end tokens, and their character offsets [tokens, 2].

    Each window is tokenized with some overlap on both sides, and only the tokens that start inside it are kept, so the
    result equals that of tokenizing the whole text. A slow tokenizer gives no offsets, and gets the text in one piece.
    """
    if not tokenizer.is_fast:
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32), None
    ids, offsets = [], []
    opening = 0  # Where the window starts, with its overlap.
    position = 0  # Where it starts without.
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
        # The next window opens where a token ends, so that a long run of digits or spaces is cut in the same places.
        earlier = places[: starts.searchsorted(position - _CONTEXT_CHARACTERS), 1]
        opening = min(int(earlier[-1]), position - 1) if len(earlier) else opening


def added_around(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    """Return the special tokens that a tokenizer adds before every text, and those that it adds after."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    of_text = [index for index, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
    return encoded["input_ids"][: of_text[0]], encoded["input_ids"][of_text[-1] + 1 :]
