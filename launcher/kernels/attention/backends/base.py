"""The interface of an attention kernel, which computes several independent attention blocks in one call.

A block is a run of queries and the run of keys that they attend to. The blocks are concatenated along the token
dimension:

    q, out, grad: [query_tokens, heads, head_dim]
    k, v:         [key_tokens, num_kv_heads, head_dim]
    lse:          [query_tokens, heads], the log-sum-exp of each query's scores, in fp32

`backward` takes the final output and log-sum-exp, merged over all of a query's blocks, and returns this call's
contribution to the gradients.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from launcher.hardware.transfers import to_device

Gradients = tuple[Tensor, Tensor, Tensor]
# What an attention kernel's forward pass returns: the output, the log-sum-exp, and the random state with which
# `backward` draws the same dropout mask.
Result = tuple[Tensor, Tensor, Any]


@dataclass(frozen=True)
class Scoring:
    """How attention scores are scaled and soft-capped, and the rate of dropout on the attention weights."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class Sequences:
    """The query and key lengths of sequences that are concatenated, as in a variable-length flash attention call.

    A sequence's queries attend only to that sequence's keys. If `causal` is set, each sequence has as many queries as
    keys. If `window` is set too, a query attends to at most `window` keys.
    """

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    causal: bool
    device: torch.device
    window: int | None = None

    def slices(self) -> Iterator[tuple[slice, slice]]:
        """For each sequence, yield its slice of the concatenated queries and its slice of the concatenated keys."""
        query_start = key_start = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            yield slice(query_start, query_start + queries), slice(key_start, key_start + keys)
            query_start += queries
            key_start += keys

    @cached_property
    def varlen(self) -> tuple[Tensor, Tensor, int, int]:
        """Flash attention's arguments cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k."""
        queries, keys = (
            to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), self.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        # Keep max_seqlen_q at 2 or more. A value of 1 would select flash attention's decoding path, which rearranges
        # grouped-query heads.
        return queries, keys, max(2, *self.query_lengths), max(self.key_lengths)

    def window_sides(self, no_limit: int | None) -> dict[str, int | None]:
        """Return flash attention's sliding-window keyword arguments.

        `no_limit` is the value, -1 or None, that this version of flash attention takes to mean that there is no window.
        """
        left, right = (self.window - 1, 0) if self.window else (no_limit, no_limit)
        return {"window_size_left": left, "window_size_right": right}


class Kernel(ABC):
    # Whether the kernel has built-in sliding-window attention. If not, `find_blocks` cuts the sliding-window mask into
    # pieces that need either no mask or an ordinary causal mask, which every kernel can compute.
    has_window = False

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result: ...

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients: ...


class SequenceKernel(Kernel):
    """An attention kernel without variable-length support. It is called once for each sequence in a `Sequences`."""

    @abstractmethod
    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result: ...

    @abstractmethod
    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        parts = [self.forward_one(q[i], k[j], v[j], sequences.causal, scoring) for i, j in sequences.slices()]
        return join_results(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        out, lse, states = result
        parts = [
            self.backward_one(grad[i], q[i], k[j], v[j], (out[i], lse[i], state), sequences.causal, scoring)
            for (i, j), state in zip(sequences.slices(), states, strict=True)
        ]
        return join_gradients(parts)


def join_results(parts: list[Result]) -> Result:
    """Concatenate several kernel calls' outputs and log-sum-exps by token, and collect their dropout RNG states."""
    outs, lses, states = zip(*parts, strict=True)
    return _join(outs), _join(lses), states


def join_gradients(parts: list[Gradients]) -> Gradients:
    dq, dk, dv = map(_join, zip(*parts, strict=True))
    return dq, dk, dv


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
