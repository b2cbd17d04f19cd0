"""A micro-batch's tokens in the order that a scan or a convolution needs, whichever ranks hold them."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.hardware.transfers import to_device
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import SequenceShard, shard_length


class TokenStream:
    """Documents of these `lengths`, of which each rank of `group` holds its share and then padding."""

    def __init__(
        self, lengths: Sequence[int], shares: list[SequenceShard], group: ContextGroup, device: torch.device
    ) -> None:
        self.group = group
        self._shares, self._device = shares, device
        self._rows = max(map(shard_length, shares))
        self._starts = [0, *itertools.accumulate(lengths)]
        padding = self._rows * len(shares) - self._starts[-1]
        # Of what `gather` gives, where the padding is one more document.
        self.lengths = (*lengths, padding) if padding else tuple(lengths)
        self._histories: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._chunk_indices: dict[int, Tensor] = {}

    @cached_property
    def boundaries(self) -> tuple[Tensor, Tensor]:
        """Where each document begins, and then the end of the last: on the host, and on the device."""
        on_host = torch.tensor([0, *itertools.accumulate(self.lengths)])
        return on_host, to_device(on_host, self._device)

    def chunk_indices(self, size: int) -> Tensor:
        """List the documents' chunks of `size` tokens as [chunks, 2]: each one's document, and its number in that."""
        if size not in self._chunk_indices:
            chunks = [(at, chunk) for at, length in enumerate(self.lengths) for chunk in range(-(-length // size))]
            self._chunk_indices[size] = self._on_device(np.array(chunks))
        return self._chunk_indices[size]

    @cached_property
    def document_numbers(self) -> Tensor:
        return self._on_device(np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths))

    def gather(self, own: Tensor) -> Tensor:
        """Turn this rank's tokens with all heads into all tokens, in order, with this rank's run of the heads."""
        if self.group.size > 1:
            own = self.group.all_to_all_with_grad(own.unflatten(1, (self.group.size, -1)).transpose(0, 1)).flatten(0, 1)
        return _Permuted.apply(own, *self._order) if self._order else own

    def scatter(self, whole: Tensor) -> Tensor:
        """Undo `gather`."""
        whole = _Permuted.apply(whole, *reversed(self._order)) if self._order else whole
        if self.group.size == 1:
            return whole
        return self.group.all_to_all_with_grad(whole.unflatten(0, (self.group.size, -1))).transpose(0, 1).flatten(1, 2)

    def with_history(self, own: Tensor, reach: int) -> tuple[Tensor, Tensor | None]:
        """Put before each piece the `reach` tokens that precede it in its document, with zeros before the start.

        Returns those rows, and where this rank's own tokens are among them unless they are all.
        """
        if self.group.size == 1 and len(self._shares[0]) == 1:
            return own, None
        if reach not in self._histories:
            self._histories[reach] = self._find_history(reach)
        tails, sources, places = self._histories[reach]
        parts = [own, own.new_zeros(1, own.shape[1])]
        if self.group.size > 1:
            parts.append(
                self.group.all_to_all_with_grad(own.index_select(0, tails).expand(self.group.size, -1, -1)).flatten(
                    0, 1
                )
            )
        return torch.cat(parts).index_select(0, sources), places

    def _find_history(self, reach: int) -> tuple[Tensor, Tensor, Tensor]:
        """Find the rows that this rank sends, those that it takes of all that it then has, and its own among those."""
        rank, zeros = self.group.rank, self._rows
        tails = [self._tail_rows(share, reach) for share in self._shares]
        most = max(1, *map(len, tails))
        row_of = np.full(self._starts[-1], zeros)
        for sender, rows in enumerate(tails):
            row_of[self._places[sender][rows]] = zeros + 1 + sender * most + np.arange(len(rows))
        row_of[self._places[rank]] = np.arange(len(self._places[rank]))
        sources, places = [], np.zeros(self._rows, dtype=np.int64)
        for number, piece in enumerate(self._shares[rank], 1):
            positions = np.arange(piece.start - reach, piece.stop)
            sources.append(np.where(positions < 0, zeros, row_of[self._starts[piece.document] + positions.clip(0)]))
            local = np.arange(piece.offset, piece.offset + piece.stop - piece.start)
            places[local] = local + number * reach
        sent = np.pad(tails[rank], (0, most - len(tails[rank])))
        taken = np.concatenate(sources or [np.array([zeros])])  # A rank may hold nothing but padding.
        return self._on_device(sent), self._on_device(taken), self._on_device(places)

    def _tail_rows(self, share: SequenceShard, reach: int) -> np.ndarray:
        """List a share's last `reach` rows of each piece that another piece follows."""
        followed = [piece for piece in share if piece.stop < self.lengths[piece.document]]
        rows = [row for piece in followed for row in piece.local(max(piece.start, piece.stop - reach), piece.stop)]
        return np.array(rows, dtype=np.int64)

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """For each rank, where its tokens lie when the documents are end to end."""
        nothing = np.arange(0)
        return [
            np.concatenate([nothing, *(self._starts[one.document] + np.arange(one.start, one.stop) for one in share)])
            for share in self._shares
        ]

    @cached_property
    def _order(self) -> tuple[Tensor, ...]:
        """The permutation that puts all ranks' rows in order, and its inverse; or nothing, if they are in order."""
        last = self._starts[-1]
        places = np.concatenate([np.pad(own, (0, self._rows - len(own)), constant_values=last) for own in self._places])
        if (places[1:] >= places[:-1]).all():
            return ()
        order = places.argsort(kind="stable")
        return self._on_device(order), self._on_device(order.argsort())

    def _on_device(self, numbers: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(numbers), self._device)


class _Permuted(torch.autograd.Function):
    """Reorders rows. Its backward pass gathers too, where that of `index_select` would add into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None
