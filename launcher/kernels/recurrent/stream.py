"""Rearranges a micro-batch's tokens for a scan or convolution, exchanging them among the context-parallel ranks."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.hardware.transfers import to_device
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import SequenceShard, TokenRange, shard_length


class TokenStream:
    """A micro-batch's packed documents, and which of their tokens each rank of `group` holds.

    A rank's [tokens, ...] tensors have one row for each token in that rank's sequence shard. Rows of padding follow, up
    to the longest shard's length.
    """

    def __init__(
        self, lengths: Sequence[int], shards: list[SequenceShard], group: ContextGroup, device: torch.device
    ) -> None:
        self.group = group
        self._shards = shards
        self._device = device
        self._rows = max(map(shard_length, shards))
        self._starts = [0, *itertools.accumulate(lengths)]
        padding = self._rows * len(shards) - self._starts[-1]
        # The lengths of the documents in the tensor that `gather` returns. The padding rows of all ranks are treated as
        # one extra document at the end.
        self.lengths = (*lengths, padding) if padding else tuple(lengths)
        self._histories: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._chunk_indices: dict[int, Tensor] = {}

    @cached_property
    def boundaries(self) -> tuple[Tensor, Tensor]:
        """The documents' cumulative lengths (cu_seqlens), as a CPU tensor and as a device tensor."""
        on_host = torch.tensor([0, *itertools.accumulate(self.lengths)])
        return on_host, to_device(on_host, self._device)

    def chunk_indices(self, size: int) -> Tensor:
        """Cut the documents into chunks of `size` tokens, and return a tensor of shape [chunks, 2].

        Each row holds the index of the chunk's document, and the chunk's index within that document.
        """
        if size not in self._chunk_indices:
            chunks = [
                (document, chunk) for document, length in enumerate(self.lengths) for chunk in range(-(-length // size))
            ]
            self._chunk_indices[size] = self._on_device(np.array(chunks))
        return self._chunk_indices[size]

    @cached_property
    def document_numbers(self) -> Tensor:
        """The index of each token's document, as a tensor of shape [tokens]. mamba-ssm calls this tensor `seq_idx`."""
        return self._on_device(np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths))

    def gather(self, tensor: Tensor) -> Tensor:
        """Exchange this rank's tokens of all heads for all tokens of this rank's heads, by an all-to-all.

        The result has the tokens in document order.

        [tokens, heads, ...] -> [ranks * tokens, heads / ranks, ...]
        """
        if self.group.size > 1:
            tensor = tensor.unflatten(1, (self.group.size, -1)).transpose(0, 1)
            tensor = self.group.all_to_all_with_grad(tensor).flatten(0, 1)
        return _Permuted.apply(tensor, *self._order) if self._order else tensor

    def scatter(self, tensor: Tensor) -> Tensor:
        """Undo `gather`: [ranks * tokens, heads / ranks, ...] -> [tokens, heads, ...]."""
        tensor = _Permuted.apply(tensor, *reversed(self._order)) if self._order else tensor
        if self.group.size == 1:
            return tensor
        return self.group.all_to_all_with_grad(tensor.unflatten(0, (self.group.size, -1))).transpose(0, 1).flatten(1, 2)

    def with_history(self, hidden: Tensor, reach: int) -> tuple[Tensor, Tensor | None]:
        """Prepare the input of a causal convolution, which reads the `reach` tokens before each token.

        `hidden`, [tokens, channels], holds this rank's token ranges end to end. Each range is a contiguous part of one
        document. In front of each range, this method inserts the `reach` tokens that precede the range in its document.
        If other ranks hold those tokens, they arrive by an all-to-all. Before a document's start, zeros are inserted,
        so nothing leaks between packed documents.

        Returns `hidden` with the extra rows inserted, and the index of each original row in that longer tensor. The
        index is None if nothing was inserted.
        """
        if self.group.size == 1 and len(self._shards[0]) == 1:
            return hidden, None
        if reach not in self._histories:
            self._histories[reach] = self._find_history(reach)
        tails, sources, token_rows = self._histories[reach]
        parts = [hidden, hidden.new_zeros(1, hidden.shape[1])]
        if self.group.size > 1:
            parts.append(self._from_all_ranks(hidden.index_select(0, tails)))
        return torch.cat(parts).index_select(0, sources), token_rows

    def _from_all_ranks(self, rows: Tensor) -> Tensor:
        """All-gather with autograd: [rows, channels] -> [ranks * rows, channels].

        It is implemented as an all-to-all in which this rank sends the same rows to every rank.
        """
        return self.group.all_to_all_with_grad(rows.expand(self.group.size, -1, -1)).flatten(0, 1)

    def _find_history(self, reach: int) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the three index tensors that `with_history` uses to build a causal convolution's input.

        The first index selects the rows that this rank sends to the other ranks. `with_history` then concatenates this
        rank's rows, one row of zeros, and the rows received from each rank. The second index selects the convolution's
        input from that concatenation. The third index gives the position of each of this rank's own rows in the
        convolution's input.
        """
        rank = self.group.rank
        zero_row = self._rows
        tails = [self._tail_rows(shard, reach) for shard in self._shards]
        rows_per_sender = max(1, *map(len, tails))
        # `with_history` builds one tensor by concatenating this rank's rows, a row of zeros, and the rows received from
        # all ranks. `row_of` maps each token of the micro-batch to its row in that tensor.
        row_of = np.full(self._starts[-1], zero_row)
        for sender, rows in enumerate(tails):
            row_of[self._positions[sender][rows]] = zero_row + 1 + sender * rows_per_sender + np.arange(len(rows))
        row_of[self._positions[rank]] = np.arange(len(self._positions[rank]))
        sources = []
        token_rows = np.zeros(self._rows, dtype=np.int64)
        for number, token_range in enumerate(self._shards[rank], 1):
            positions = np.arange(token_range.start - reach, token_range.stop)
            table_rows = row_of[self._starts[token_range.document] + positions.clip(0)]
            sources.append(np.where(positions < 0, zero_row, table_rows))
            local = np.arange(token_range.offset, token_range.offset + token_range.stop - token_range.start)
            token_rows[local] = local + number * reach
        sent = np.pad(tails[rank], (0, rows_per_sender - len(tails[rank])))
        # If this rank holds only padding, `sources` is empty, so select just the row of zeros.
        taken = np.concatenate(sources or [np.array([zero_row])])
        return self._on_device(sent), self._on_device(taken), self._on_device(token_rows)

    def _tail_rows(self, shard: SequenceShard, reach: int) -> np.ndarray:
        """Return the indices of the last `reach` rows of each token range in `shard`.

        A range is a contiguous part of a document, and the causal convolution over the document's next part reads these
        rows. A range at the end of its document has no next part, so it is skipped.
        """
        rows: list[int] = []
        for token_range in shard:
            if token_range.stop < self.lengths[token_range.document]:
                rows += token_range.local(max(token_range.start, token_range.stop - reach), token_range.stop)
        return np.array(rows, dtype=np.int64)

    @cached_property
    def _positions(self) -> list[np.ndarray]:
        """For each rank, the positions of that rank's tokens in the concatenation of the micro-batch's documents."""

        def positions(token_range: TokenRange) -> np.ndarray:
            return self._starts[token_range.document] + np.arange(token_range.start, token_range.stop)

        empty = np.arange(0)  # `np.concatenate` needs at least one array, and a shard may have no token ranges.
        return [np.concatenate([empty, *map(positions, shard)]) for shard in self._shards]

    @cached_property
    def _order(self) -> tuple[Tensor, ...]:
        """The permutation that sorts the ranks' concatenated shards into the original token order, and its inverse.

        The tuple is empty if the tokens are already in that order.
        """
        end = self._starts[-1]  # Padding gets this position, so that it sorts after every token.
        padded = [np.pad(shard, (0, self._rows - len(shard)), constant_values=end) for shard in self._positions]
        positions = np.concatenate(padded)
        if (positions[1:] >= positions[:-1]).all():
            return ()
        order = positions.argsort(kind="stable")
        return self._on_device(order), self._on_device(order.argsort())

    def _on_device(self, numbers: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(numbers), self._device)


class _Permuted(torch.autograd.Function):
    """Permutes a tensor's rows, with a cheap backward pass that applies the inverse permutation.

    The backward pass of a plain `index_select` would instead allocate zeros and add the gradient into them.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None
