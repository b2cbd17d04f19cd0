"""Ulysses attention: ranks trade their share of the tokens for a share of the heads, attend, and trade back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from launcher.kernels.attention.backends.base import Kernel, Scoring
from launcher.kernels.attention.ring import RingAttention
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import contiguous_shards, with_shared_prefixes


def kv_heads_per_rank(heads: int, num_kv_heads: int, ranks: int) -> int:
    """Count a rank's key heads, which are repeated just enough that its query heads form whole groups."""
    return heads // ranks // math.gcd(heads // num_kv_heads, heads // ranks)


class UlyssesAttention:
    """Attention for one micro-batch whose documents lie in `contiguous_shards`."""

    def __init__(
        self, lengths: list[int], group: ContextGroup, kernel: Kernel, shared_prefix_lengths: Sequence[int] = ()
    ) -> None:
        padding = -sum(lengths) % group.size
        whole = contiguous_shards([*lengths, padding], 1)
        self._whole = RingAttention(
            with_shared_prefixes(whole, [*shared_prefix_lengths, 0]) if shared_prefix_lengths else whole,
            ContextGroup(),
            kernel,
        )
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
        by_rank = [tensor.unflatten(1, (ranks, -1)).transpose(0, 1) for tensor in (q, k, v)]
        traded = self._group.all_to_all_with_grad(torch.cat(by_rank, dim=2)).flatten(0, 1)
        q, k, v = traded.split([tensor.shape[2] for tensor in by_rank], dim=1)
        own_sinks = None if sinks is None else sinks.chunk(ranks)[self._group.rank]
        out = self._whole(q, k, v, scoring, window, own_sinks, kernel)
        return self._group.all_to_all_with_grad(out.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)
