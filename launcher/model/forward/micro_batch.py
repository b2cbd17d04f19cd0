"""A rank's micro-batches: its share of some documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from launcher.data.corpus import Corpus
from launcher.data.examples import NO_TARGET
from launcher.hardware.transfers import to_device
from launcher.kernels.attention.backends.base import Kernel
from launcher.kernels.attention.interface import Attention
from launcher.kernels.attention.ring import RingAttention
from launcher.kernels.attention.ulysses import UlyssesAttention
from launcher.kernels.recurrent.recurrence import Recurrence
from launcher.kernels.recurrent.stream import TokenStream
from launcher.model.forward.token_mixer import TokenMixer
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import (
    RUN,
    SequenceShard,
    TokenRange,
    contiguous_shards,
    shard_length,
    with_shared_prefixes,
    zigzag_shards,
)

DocumentRange = tuple[int, int, int]  # A document's number, and positions from and to.


class Replies:
    """The documents of a micro-batch of pairs, chosen and rejected in turn, of which a rank may hold only parts."""

    def __init__(self, documents: Sequence[int], of_targets: Tensor, counts: Tensor, group: ContextGroup) -> None:
        self.documents, self.group = documents, group
        # The place in `documents` of each of this rank's targets, and how many each document has on all ranks.
        self.of_targets, self.counts = of_targets, counts
        # [documents]: each document's summed log-probability under the reference model, if the objective has one.
        self.reference: Tensor | None = None


class MicroBatch:
    """A rank's inputs for one forward pass. It is no dataclass, because FSDP copies those at every layer."""

    def __init__(
        self,
        columns: np.ndarray,
        token_ranges: list[DocumentRange],
        longest: int,
        token_mixer: TokenMixer,
        device: torch.device,
    ) -> None:
        """`columns` holds token ids, positions, the label that each predicts, and whether it is real, each in rows."""
        ids, positions, labels, self._is_real = torch.from_numpy(columns)
        target_positions = (labels.flatten() != NO_TARGET).nonzero()[:, 0]
        self.input_ids = to_device(ids, device)
        self.position_ids = to_device(positions, device)
        self.target_positions = to_device(target_positions, device)
        self.targets = to_device(labels.flatten()[target_positions], device)
        self.token_ranges = token_ranges
        self.tokens = sum(stop - start for _, start, stop in token_ranges)  # Without padding.
        self.longest = longest  # Of the whole documents, wherever their tokens lie.
        self.token_mixer = token_mixer
        self.replies: Replies | None = None

    @cached_property
    def token_weights(self) -> torch.Tensor:
        """One for each token, and zero for padding and filler."""
        return to_device(self._is_real.flatten().float(), self.input_ids.device)


@dataclass(frozen=True)
class MicroBatchMaker:
    """Makes a rank's micro-batches: one row of documents end to end, or if the model cannot `pack`, a row for each."""

    group: ContextGroup
    # That of most layers, if the model has attention and takes ours.
    kernel: Kernel | None
    device: torch.device
    uses_ulysses: bool = False
    packs: bool = True
    # The titles of the scans and convolutions that run on their kernels.
    fused: frozenset[str] = frozenset()

    def make(self, corpus: Corpus, documents: Sequence[int]) -> MicroBatch:
        """Make a micro-batch. With no documents it is filler, which weighs nothing and keeps the rank in step."""
        contents = [corpus.document(number) for number in documents] or [self._filler()]
        lengths = [len(content) for content in contents]
        if self.packs:
            shared_prefix_lengths = (
                corpus.shared_prefix_lengths[list(documents)].tolist()
                if corpus.shares_prompts and documents
                else [0] * len(lengths)
            )
            sizes = [
                length - shared_prefix_length
                for length, shared_prefix_length in zip(lengths, shared_prefix_lengths, strict=True)
            ]
            shares = with_shared_prefixes(self.shares(sizes), shared_prefix_lengths)
            rows = [shares[self.group.rank]]
            width, token_mixer = max(map(shard_length, shares)), self._mixing(sizes, shared_prefix_lengths, shares)
        else:  # No token sees a later one, so padding at the end needs no mask.
            rows = [[TokenRange(document, 0, length, 0, RUN)] for document, length in enumerate(lengths)]
            width, token_mixer = max(lengths), TokenMixer()
        owners = np.zeros((len(rows), width), dtype=np.int64)
        columns = np.zeros((4, len(rows), width), dtype=np.int64)
        columns[2] = NO_TARGET
        for row, pieces in enumerate(rows):
            ids, positions, labels, is_real = columns[:, row]
            for piece in pieces:
                content, start, stop, at = contents[piece.document], piece.start, piece.stop, piece.offset
                ids[at : at + stop - start] = content[start:stop, 0]
                positions[at : at + stop - start] = np.arange(start, stop)
                is_real[at : at + stop - start] = bool(documents)
                owners[row, at : at + stop - start] = piece.document
                # Shifted within the whole document, so that no label is lost at a cut and none crosses into the next.
                shifted = content[start + 1 : stop + 1, 1]
                labels[at : at + len(shifted)] = shifted
        token_ranges = [(documents[one.document], one.start, one.stop) for row in rows for one in row if documents]
        batch = MicroBatch(columns, token_ranges, max(lengths), token_mixer, self.device)
        if corpus.group_size > 1:
            arrays = owners[columns[2] != NO_TARGET], corpus.targets[list(documents)]
            of_targets, counts = (to_device(torch.from_numpy(np.array(array)), self.device) for array in arrays)
            batch.replies = Replies(documents, of_targets, counts, self.group)
        return batch

    def shares(self, lengths: list[int]) -> list[SequenceShard]:
        has_ring = self.kernel and not self.uses_ulysses
        return (zigzag_shards if has_ring else contiguous_shards)(lengths, self.group.size)

    def _mixing(self, lengths: list[int], shared_prefix_lengths: list[int], shares: list[SequenceShard]) -> TokenMixer:
        attention: Attention | None = None
        if self.kernel and self.uses_ulysses:
            attention = UlyssesAttention(lengths, self.group, self.kernel, shared_prefix_lengths)
        elif self.kernel:
            attention = RingAttention(shares, self.group, self.kernel)
        return TokenMixer(attention, Recurrence(TokenStream(lengths, shares, self.group, self.device), self.fused))

    def _filler(self) -> np.ndarray:
        return np.tile([0, NO_TARGET], (2 * self.group.size, 1))
