"""The interface of a block kernel.

Queries are (tokens, heads, width); keys and values are (tokens, key heads, width); the log-sum-exp is
(tokens, heads) in fp32. `backward` takes the output and log-sum-exp over all of a query's blocks, and gives this
call's part of the gradients.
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
# The output, the log-sum-exp, and whatever lets `backward` draw the same dropout mask.
Result = tuple[Tensor, Tensor, Any]


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class Sequences:
    """Independent blocks laid end to end. Causal ones are square, and a query there sees at most `window` keys."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    causal: bool
    device: torch.device
    window: int | None = None

    def slices(self) -> Iterator[tuple[slice, slice]]:
        query = key = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            yield slice(query, query + queries), slice(key, key + keys)
            query, key = query + queries, key + keys

    @cached_property
    def varlen(self) -> tuple[Tensor, Tensor, int, int]:
        """The offsets of queries and of keys, and the longest of each, as flash kernels take them."""
        queries, keys = (
            to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), self.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        # A bound of 1 would select their path for decoding, which rearranges grouped heads.
        return queries, keys, max(2, *self.query_lengths), max(self.key_lengths)

    def window_sides(self, no_limit: int | None) -> dict[str, int | None]:
        """Give the window as flash kernels take it: how many keys a query sees to its left, and to its right."""
        left, right = (self.window - 1, 0) if self.window else (no_limit, no_limit)
        return {"window_size_left": left, "window_size_right": right}


class Kernel(ABC):
    # Whether it takes `Sequences.window`. For the others, a window is cut into blocks.
    has_window = False

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result: ...

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients: ...


class SequenceKernel(Kernel):
    """A kernel that does one block at a time."""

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
    """Lay the results of neighbouring blocks end to end. Each keeps its own random state."""
    outs, lses, states = zip(*parts, strict=True)
    return _join(outs), _join(lses), states


def join_gradients(parts: list[Gradients]) -> Gradients:
    dq, dk, dv = map(_join, zip(*parts, strict=True))
    return dq, dk, dv


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
