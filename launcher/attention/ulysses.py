"""Ulysses attention: ranks trade their share of the tokens for a share of the heads, attend, and trade back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from launcher.attention.kernels.base import Kernel, Scoring
from launcher.attention.ring import RingAttention
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.shares import contiguous_shares, forked


def key_heads_per_rank(heads: int, key_heads: int, ranks: int) -> int:
    """Count a rank's key heads, which are repeated just enough that its query heads form whole groups."""
    return heads // ranks // math.gcd(heads // key_heads, heads // ranks)


class UlyssesAttention:
    """Attention for one micro-batch whose documents lie in `contiguous_shares`."""

    def __init__(self, lengths: list[int], group: ContextGroup, kernel: Kernel, forks: Sequence[int] = ()) -> None:
        padding = -sum(lengths) % group.size
        whole = contiguous_shares([*lengths, padding], 1)
        self._whole = RingAttention(forked(whole, [*forks, 0]) if forks else whole, ContextGroup(), kernel)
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
        repeats = key_heads_per_rank(q.shape[1], k.shape[1], ranks) * ranks // k.shape[1]
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
        by_rank = [tensor.unflatten(1, (ranks, -1)).transpose(0, 1) for tensor in (q, k, v)]
        traded = self._group.trade(torch.cat(by_rank, dim=2)).flatten(0, 1)
        q, k, v = traded.split([tensor.shape[2] for tensor in by_rank], dim=1)
        own_sinks = None if sinks is None else sinks.chunk(ranks)[self._group.rank]
        out = self._whole(q, k, v, scoring, window, own_sinks, kernel)
        return self._group.trade(out.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)
