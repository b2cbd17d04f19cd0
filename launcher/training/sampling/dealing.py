"""Dividing prompts among the ranks that reply to them."""

import math
from collections.abc import Sequence

from launcher.results.generation.decoding import EncodedPrompt


def deal_prompts(prompts: Sequence[EncodedPrompt], ranks: int) -> list[list[int]]:
    """Return the indices of the prompts that each rank replies to. Every rank computes the same result.

    Copies of a prompt go to one rank, which then computes that prompt once for all its replies, unless they are more
    than one rank's share. Prompts are dealt longest first, each to the rank that has the fewest replies so far, and of
    those the fewest tokens.
    """
    copies: dict[bytes, list[int]] = {}
    for index, prompt in enumerate(prompts):
        copies.setdefault(prompt.digest, []).append(index)

    share = math.ceil(len(prompts) / ranks)
    parts = [indices[at : at + share] for indices in copies.values() for at in range(0, len(indices), share)]

    def size_of(indices: list[int]) -> tuple[int, int]:
        return len(indices), len(prompts[indices[0]].ids)

    hands: list[list[int]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for indices in sorted(parts, key=size_of, reverse=True):
        rank = min(range(ranks), key=lambda rank: (len(hands[rank]), tokens[rank]))
        hands[rank] += indices
        tokens[rank] += len(prompts[indices[0]].ids)
    return hands
