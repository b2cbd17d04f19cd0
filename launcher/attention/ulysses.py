"""Ulysses attention: ranks trade their share of the tokens for a share of the heads, attend, and trade back."""

import math
from typing import Any

import torch
from torch import Tensor

from launcher.attention.kernels.base import Kernel, Scoring
from launcher.attention.ring import RingAttention
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.shares import contiguous_shares


def key_heads_per_rank(heads: int, key_heads: int, ranks: int) -> int:
    """Count a rank's key heads, which are repeated just enough that its query heads form whole groups."""
    return heads // ranks // math.gcd(heads // key_heads, heads // ranks)


class UlyssesAttention:
    """Attention for one micro-batch whose documents lie in `contiguous_shares`."""

    def __init__(self, lengths: list[int], group: ContextGroup, kernel: Kernel) -> None:
        padding = -sum(lengths) % group.size
        self._whole = RingAttention(contiguous_shares([*lengths, padding], 1), ContextGroup(), kernel)
        self._group = group

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        ranks = self._group.size
        repeats = key_heads_per_rank(q.shape[1], k.shape[1], ranks) * ranks // k.shape[1]
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
        by_rank = [tensor.unflatten(1, (ranks, -1)).transpose(0, 1) for tensor in (q, k, v)]
        traded = _AllToAll.apply(torch.cat(by_rank, dim=2), self._group).flatten(0, 1)
        q, k, v = traded.split([tensor.shape[2] for tensor in by_rank], dim=1)
        out = self._whole(q, k, v, scoring, window, None if sinks is None else sinks.chunk(ranks)[self._group.rank])
        return _AllToAll.apply(out.unflatten(0, (ranks, -1)), self._group).transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: ContextGroup) -> Tensor:
        ctx.group = group
        return group.all_to_all(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_to_all(grad), None
