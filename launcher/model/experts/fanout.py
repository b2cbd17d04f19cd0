"""Copying each token to several rows, and summing rows back into their tokens. Each is the other's backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def sort_small(numbers: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Sort int64 numbers below `limit`, stably. A GPU's radix sort takes two launches for each byte of their type."""
    dtype = torch.int16 if limit < 2**15 else torch.int32
    order = numbers.to(dtype).argsort(stable=True)
    return numbers[order], order


@dataclass(frozen=True)
class Fanout:
    """Which rows belong to which token. A token may have any number of rows.

    tokens: [rows], each row's token. rows_by_token: [rows], the rows sorted by their token.
    offsets: [tokens], where each token's rows begin in `rows_by_token`.
    """

    tokens: Tensor
    rows_by_token: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, tokens: Tensor, token_count: int) -> "Fanout":
        in_order, rows_by_token = sort_small(tokens, token_count)
        offsets = torch.searchsorted(in_order, torch.arange(token_count, device=tokens.device))
        return cls(tokens, rows_by_token, offsets)

    def copy(self, by_token: Tensor) -> Tensor:
        """Turn [tokens, width] into [rows, width]."""
        return _LinearMap.apply(by_token, self._copy, self._sum)

    def sum(self, by_row: Tensor) -> Tensor:
        """Turn [rows, width] into [tokens, width]."""
        return _LinearMap.apply(by_row, self._sum, self._copy)

    def _copy(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.tokens)

    def _sum(self, by_row: Tensor) -> Tensor:
        if not len(by_row):
            return by_row.new_zeros(len(self.offsets), by_row.shape[1])
        # One pass, in fp32 and in a fixed order. `index_add_` would add in 16 bits, in whatever order a GPU gets to.
        return functional.embedding_bag(self.rows_by_token, by_row.detach(), self.offsets, mode="sum")


class _LinearMap(torch.autograd.Function):
    """A linear map whose transpose is known. It saves no activation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None
