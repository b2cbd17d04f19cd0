"""Ulysses attention: an all-to-all turns sequence shards into head shards, so that attention itself is local.

Each rank starts with its shard of the tokens and all heads. One all-to-all, for q, k and v together, leaves it with all
tokens and 1 / ranks of the heads. It runs ordinary attention on those heads, and a second all-to-all restores the
sequence shards. With `tokens` the number that a rank holds:

    [tokens, heads, head_dim] -> [ranks * tokens, heads / ranks, head_dim] -> [tokens, heads, head_dim]
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from launcher.kernels.attention.backends.base import Kernel, Scoring
from launcher.kernels.attention.blocks import TwoWayRuns
from launcher.kernels.attention.ring import RingAttention
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import contiguous_shards, with_shared_prefixes


def kv_heads_per_rank(heads: int, num_kv_heads: int, ranks: int) -> int:
    """Return the number of KV heads that each rank holds under Ulysses attention.

    KV heads are repeated if necessary, so that every KV head on a rank serves the same number of query heads.
    """
    return heads // ranks // math.gcd(heads // num_kv_heads, heads // ranks)


class UlyssesAttention:
    """Ulysses attention for one micro-batch.

    Each rank must hold one contiguous slice of the micro-batch's tokens, in rank order, as `contiguous_shards` gives.
    """

    def __init__(
        self,
        lengths: list[int],
        group: ContextGroup,
        kernel: Kernel,
        shared_prefix_lengths: Sequence[int] = (),
        two_way: TwoWayRuns | None = None,
    ) -> None:
        padding = -sum(lengths) % group.size
        # The padding tokens are treated as one extra document at the end.
        unsharded = contiguous_shards([*lengths, padding], ranks=1)
        if shared_prefix_lengths:
            unsharded = with_shared_prefixes(unsharded, [*shared_prefix_lengths, 0])
        self._local_attention = RingAttention(unsharded, ContextGroup(), kernel, two_way)
        self._group = group

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        window: int | None = None,
        sinks: Tensor | None = None,
        kernel: Kernel | None = None,
    ) -> Tensor:
        ranks = self._group.size
        repeats = kv_heads_per_rank(q.shape[1], k.shape[1], ranks) * ranks // k.shape[1]
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
        # Reshape q, k and v to [ranks, tokens, heads / ranks, head_dim]. The all-to-all sends row r to rank r.
        by_rank = [tensor.unflatten(1, (ranks, -1)).transpose(0, 1) for tensor in (q, k, v)]
        qkv = self._group.all_to_all_with_grad(torch.cat(by_rank, dim=2)).flatten(0, 1)
        q, k, v = qkv.split([tensor.shape[2] for tensor in by_rank], dim=1)
        local_sinks = None if sinks is None else sinks.chunk(ranks)[self._group.rank]
        out = self._local_attention(q, k, v, scoring, window, local_sinks, kernel)
        return self._group.all_to_all_with_grad(out.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)
