"""Tokenizing a text of any length in little memory. A tokenizer takes over a hundred bytes for each character."""

import itertools
from typing import Any

import numpy as np

WINDOW_CHARACTERS = 2**18
# Text on either side of a window, further than which nothing decides a token.
_CONTEXT_CHARACTERS = 2**12
_IDS_AND_OFFSETS = {
    "add_special_tokens": False,
    "return_offsets_mapping": True,
    "return_attention_mask": False,
    "return_token_type_ids": False,
    "verbose": False,
}


def tokenize_in_windows(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Give the ids that the whole text has, without added tokens, and their characters if the tokenizer knows them."""
    if not tokenizer.is_fast:
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32), None
    ids, offsets, opening, position = [], [], 0, 0
    while True:
        closing = position + WINDOW_CHARACTERS + _CONTEXT_CHARACTERS
        found = tokenizer(text[opening:closing], **_IDS_AND_OFFSETS)
        places = np.fromiter(itertools.chain.from_iterable(found["offset_mapping"]), np.int32).reshape(-1, 2) + opening
        starts, is_last = places[:, 0], closing >= len(text)
        first = starts.searchsorted(position)
        stop = len(starts) if is_last else starts.searchsorted(position + WINDOW_CHARACTERS)
        ids.append(np.array(found["input_ids"][first:stop], np.int32))
        offsets.append(places[first:stop])
        if is_last:
            return np.concatenate(ids), np.concatenate(offsets)
        position += WINDOW_CHARACTERS
        # The next window opens where a token ends, so that a long run of digits or spaces is cut in the same places.
        earlier = places[: starts.searchsorted(position - _CONTEXT_CHARACTERS), 1]
        opening = min(int(earlier[-1]), position - 1) if len(earlier) else opening


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Give the special tokens that a tokenizer puts before any text, and after it."""
    found = tokenizer("a", return_special_tokens_mask=True)
    own = [index for index, is_added in enumerate(found["special_tokens_mask"]) if not is_added]
    return found["input_ids"][: own[0]], found["input_ids"][own[-1] + 1 :]
