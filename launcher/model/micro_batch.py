"""A rank's micro-batches: its share of some documents, end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from launcher.attention.interface import Attention
from launcher.attention.kernels.base import Kernel
from launcher.attention.ring import RingAttention
from launcher.attention.ulysses import UlyssesAttention
from launcher.data.corpus import Corpus
from launcher.data.examples import NO_TARGET
from launcher.hardware.transfers import to_device
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.shares import contiguous_shares, share_length, zigzag_shares

TokenRange = tuple[int, int, int]  # A document's number, and positions from and to.


class MicroBatch:
    """A rank's inputs for one forward pass. It is no dataclass, because FSDP copies those at every layer."""

    def __init__(
        self,
        columns: np.ndarray,
        token_ranges: list[TokenRange],
        longest: int,
        attention: Attention | None,
        device: torch.device,
    ) -> None:
        """`columns` holds token ids, positions and the label that each position predicts."""
        ids, positions, labels = torch.from_numpy(columns)
        target_positions = (labels != NO_TARGET).nonzero()[:, 0]
        self.input_ids = to_device(ids[None], device)
        self.position_ids = to_device(positions[None], device)
        self.target_positions = to_device(target_positions, device)
        self.targets = to_device(labels[target_positions], device)
        self.token_ranges = token_ranges
        self.tokens = sum(stop - start for _, start, stop in token_ranges)  # Without padding, which comes last.
        self.longest = longest  # Of the whole documents, wherever their tokens lie.
        self.attention = attention


@dataclass(frozen=True)
class MicroBatchMaker:
    """Makes a rank's micro-batches. With no kernel the model uses its own attention, and each is one document."""

    group: ContextGroup
    kernel: Kernel | None
    device: torch.device
    uses_ulysses: bool = False

    def make(self, corpus: Corpus, documents: Sequence[int]) -> MicroBatch:
        """Make a micro-batch. With no documents it is filler, which weighs nothing and keeps the rank in step."""
        contents = [corpus.document(number) for number in documents] or [self._filler()]
        lengths = [len(content) for content in contents]
        shares = (contiguous_shares if self.uses_ulysses else zigzag_shares)(lengths, self.group.size)
        own = shares[self.group.rank]
        columns = np.zeros((3, max(map(share_length, shares))), dtype=np.int64)
        columns[2] = NO_TARGET
        for piece in own:
            content, start, stop, at = contents[piece.document], piece.start, piece.stop, piece.offset
            columns[0, at : at + stop - start] = content[start:stop, 0]
            columns[1, at : at + stop - start] = np.arange(start, stop)
            # Shifted within the whole document, so that no label is lost at a cut and none crosses into the next.
            labels = content[start + 1 : stop + 1, 1]
            columns[2, at : at + len(labels)] = labels
        attention: Attention | None = None
        if self.kernel and self.uses_ulysses:
            attention = UlyssesAttention(lengths, self.group, self.kernel)
        elif self.kernel:
            attention = RingAttention(shares, self.group, self.kernel)
        token_ranges = [(documents[piece.document], piece.start, piece.stop) for piece in own if documents]
        return MicroBatch(columns, token_ranges, max(lengths), attention, self.device)

    def _filler(self) -> np.ndarray:
        return np.tile([0, NO_TARGET], (2 * self.group.size, 1))
