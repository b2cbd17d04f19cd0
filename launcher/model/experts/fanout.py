"""Making several copies of each token, such as one per chosen expert, and summing the copies back into one vector.

Each of the two operations is the backward pass of the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def sort_small(numbers: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Stably sort small integers, such as expert ids, and return the sorted values and their original indices.

    `numbers` is int64, and all its values must be below `limit`. The sort uses a narrower dtype, because a GPU's radix
    sort launches two kernels for each byte of the dtype.
    """
    dtype = torch.int16 if limit < 2**15 else torch.int32
    order = numbers.to(dtype).argsort(stable=True)
    return numbers[order], order


@dataclass(frozen=True)
class Fanout:
    """Records which token each row of an expanded tensor is a copy of. A token may have any number of copies."""

    tokens: Tensor  # Shape [rows]: the index of the token that each row is a copy of.
    rows_by_token: Tensor  # [rows]: the row indices, sorted by token.
    offsets: Tensor  # [tokens]: where each token's rows begin in `rows_by_token`.

    @classmethod
    def of(cls, tokens: Tensor, token_count: int) -> "Fanout":
        in_order, rows_by_token = sort_small(tokens, token_count)
        offsets = torch.searchsorted(in_order, torch.arange(token_count, device=tokens.device))
        return cls(tokens, rows_by_token, offsets)

    def copy(self, by_token: Tensor) -> Tensor:
        """Make the copies of each token, such as one per chosen expert: [tokens, width] to [rows, width]."""
        return _LinearMap.apply(by_token, self._copy, self._sum)

    def sum(self, by_row: Tensor) -> Tensor:
        """Sum the rows of the same token, such as its experts' outputs: [rows, width] to [tokens, width]."""
        return _LinearMap.apply(by_row, self._sum, self._copy)

    def _copy(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.tokens)

    def _sum(self, by_row: Tensor) -> Tensor:
        if not len(by_row):
            return by_row.new_zeros(len(self.offsets), by_row.shape[1])
        # Use `embedding_bag` because it sums in fp32, in one kernel and in a fixed order. `index_add_` would sum in 16
        # bits, and on a GPU its order would be nondeterministic.
        return functional.embedding_bag(self.rows_by_token, by_row.detach(), self.offsets, mode="sum")


class _LinearMap(torch.autograd.Function):
    """Computes `function(values)` in the forward pass and `transpose(grad)` in the backward pass.

    `function` must be a linear map, and `transpose` must be its transpose. No activation then has to be saved.
    """

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, function: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.transpose = transpose
        return function(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None
