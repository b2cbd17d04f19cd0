"""Turning a list of documents into the tensors for one forward pass on this rank.

Documents are normally packed end to end into a single row, [1, tokens], with positions that restart at each document.
There is no attention mask. Instead, each micro-batch carries attention and state-space functions that know its document
boundaries (see `TokenMixer`). Under context parallelism, the row holds only this rank's sequence shard, padded to the
length of the longest shard. If the model does not support packing, each document gets its own row, padded at the end,
and the shape is [documents, longest length].

Labels are shifted here, before the sequence is sharded, so the loss needs nothing from a neighbouring rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from launcher.data.corpus import Corpus
from launcher.data.examples import NO_TARGET
from launcher.data.images.expanding import Placement
from launcher.hardware.transfers import to_device
from launcher.kernels.attention.backends.base import Kernel
from launcher.kernels.attention.blocks import TwoWayRuns
from launcher.kernels.attention.interface import Attention
from launcher.kernels.attention.ring import RingAttention
from launcher.kernels.attention.ulysses import UlyssesAttention
from launcher.kernels.recurrent.recurrence import Recurrence
from launcher.kernels.recurrent.stream import TokenStream
from launcher.model.forward.token_mixer import TokenMixer
from launcher.model.traits import Traits
from launcher.model.vision.placing import BatchImages, ImageDocument, ImagePlacer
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

DocumentRange = tuple[int, int, int]  # A document's index in the corpus, and a start and stop position in it.


class Replies:
    """Records which document each target token belongs to, in a micro-batch for preference training.

    Each document is a prompt with one reply. For pairs, the order is chosen, rejected, chosen, rejected, and so on.
    """

    def __init__(self, documents: Sequence[int], of_targets: Tensor, counts: Tensor, group: ContextGroup) -> None:
        self.documents = documents
        self.group = group
        # Shape [targets]: for each target token on this rank, the index in `documents` of the token's document.
        self.of_targets = of_targets
        # [documents]: each document's number of target tokens, on all ranks of `group` together.
        self.counts = counts
        # Shape [documents]: each document's summed log-probability under the reference model. None if the objective
        # uses no reference model.
        self.reference: Tensor | None = None
        # Shape [documents]: whether each reply is desirable. None unless the replies are rated, as for KTO.
        self.desirable: Tensor | None = None
        # KTO's baseline, which is the same for all the micro-batches of a step.
        self.baseline = 0.0


class MicroBatch:
    """A rank's inputs for one forward pass.

    This is not a dataclass, because FSDP would copy a dataclass argument at every layer.
    """

    def __init__(
        self,
        columns: np.ndarray,
        token_ranges: list[DocumentRange],
        longest: int,
        token_mixer: TokenMixer,
        device: torch.device,
    ) -> None:
        """Copy a micro-batch's arrays to `device`.

        `columns` has shape [4, rows, width]. It stacks the token ids, the positions, the next-token labels, and a mask
        that is 1 for real tokens and 0 for padding.
        """
        ids, positions, labels, self._is_real = torch.from_numpy(columns)
        target_positions = (labels.flatten() != NO_TARGET).nonzero()[:, 0]
        self.input_ids = to_device(ids, device)  # [rows, width]
        self.position_ids = to_device(positions, device)  # [rows, width]
        # Shape [targets]: the index in `input_ids.flatten()` of each token whose next-token prediction is trained.
        self.target_positions = to_device(target_positions, device)
        self.targets = to_device(labels.flatten()[target_positions], device)  # [targets]: token ids.
        self.token_ranges = token_ranges
        # The number of tokens on this rank, without padding.
        self.tokens = sum(stop - start for _, start, stop in token_ranges)
        self.longest = longest  # The length of the longest document, including its tokens on other ranks.
        self.token_mixer = token_mixer
        self.replies: Replies | None = None
        # Shape [targets], for sampled replies: the advantage of each target's reply, and the target's log-probability
        # according to the server that sampled it, if one did.
        self.advantages: Tensor | None = None
        self.sampler_log_probs: Tensor | None = None
        self.images: BatchImages | None = None
        # Shape [targets], on the host: for each target token, the index of its document within the micro-batch.
        self.document_of_target = np.zeros(0, dtype=np.int64)

    def model_inputs(self, traits: Traits) -> dict[str, Tensor]:
        """Return the stock model's arguments other than the token ids."""
        inputs = {name: torch.zeros_like(self.input_ids) for name in traits.zero_inputs}
        if self.images and self.images.position_ids is not None:
            inputs["position_ids"] = self.images.position_ids
        elif not traits.cannot_pack:
            inputs["position_ids"] = self.position_ids
        return inputs

    @cached_property
    def token_weights(self) -> torch.Tensor:
        """A flat mask of shape [rows × width], which is 1.0 for real tokens and 0.0 for padding.

        It is all zeros in the dummy micro-batch that a rank runs when it has no documents.
        """
        return to_device(self._is_real.flatten().float(), self.input_ids.device)


@dataclass(frozen=True)
class MicroBatchMaker:
    """Makes this rank's micro-batches.

    If `packs` is true, a micro-batch's documents are packed into one row. Otherwise each document gets a padded row.
    """

    group: ContextGroup
    # The default attention kernel, which individual layers may override. None if the model has no attention, or runs
    # transformers' own attention code.
    kernel: Kernel | None
    device: torch.device
    uses_ulysses: bool = False
    packs: bool = True
    # The state-space operations that run on fused kernels, such as "Mamba-2 scan" or "short convolution". The others
    # run in plain PyTorch.
    fused: frozenset[str] = frozenset()
    # None if the data has no images.
    placer: ImagePlacer | None = None

    def make(self, corpus: Corpus, documents: Sequence[int]) -> MicroBatch:
        """Make a micro-batch from some of the corpus's documents.

        `documents` holds their indices. If it is empty, make a dummy micro-batch without targets. A rank that has no
        work runs the dummy so that it still takes part in the other ranks' collectives.
        """
        if not documents:
            batch = self.of_contents([self._filler()])
        else:
            batch = self.of_contents(
                contents=[corpus.document(number) for number in documents],
                images=[corpus.images.placements(number) for number in documents] if corpus.images else (),
                shared_prefix_lengths=corpus.shared_prefix_lengths[list(documents)].tolist(),
                numbers=documents,
            )
        if corpus.kind.sums_replies:
            arrays = batch.document_of_target, corpus.targets[list(documents)]
            of_targets, counts = (to_device(torch.from_numpy(np.array(array)), self.device) for array in arrays)
            batch.replies = Replies(documents, of_targets, counts, self.group)
            if corpus.kind.is_rated:
                desirable = corpus.ratings["desirable"][list(documents)]
                batch.replies.desirable = to_device(torch.from_numpy(desirable), self.device)
        return batch

    def of_contents(
        self,
        contents: Sequence[np.ndarray],
        images: Sequence[Sequence[Placement]] = (),
        shared_prefix_lengths: Sequence[int] = (),
        numbers: Sequence[int] = (),
    ) -> MicroBatch:
        """Make a micro-batch from documents, each given as a [length, 2] array of token ids and labels.

        The other arguments are either empty, or have one item per document. `numbers` holds the documents' indices in
        the corpus. Filler documents have no indices, and are left out of the counts of tokens that the run reports.
        """
        lengths = [len(content) for content in contents]
        placer = self.placer if any(images) else None
        image_documents = [
            ImageDocument(content[:, 0], placed) for content, placed in zip(contents, images, strict=False)
        ]
        if self.packs:
            shared_prefix_lengths = list(shared_prefix_lengths) or [0] * len(lengths)
            # A prefix that a document shares with an earlier document is computed only once.
            computed_lengths = [length - shared for length, shared in zip(lengths, shared_prefix_lengths, strict=True)]
            shards = with_shared_prefixes(self.shares(computed_lengths), shared_prefix_lengths)
            rows = [shards[self.group.rank]]
            width = max(map(shard_length, shards))
            two_way = placer.two_way_runs(image_documents) if placer else None
            token_mixer = self.token_mixer(computed_lengths, shared_prefix_lengths, shards, two_way)
        else:  # The model is causal, so padding at the end of a row needs no mask.
            rows = [[TokenRange(document, 0, length, 0, RUN)] for document, length in enumerate(lengths)]
            width = max(lengths)
            token_mixer = TokenMixer()
        document_of_token = np.zeros((len(rows), width), dtype=np.int64)
        columns = np.zeros((4, len(rows), width), dtype=np.int64)
        columns[2] = NO_TARGET
        for row, shard in enumerate(rows):
            ids, positions, labels, is_real = columns[:, row]
            for span in shard:
                content = contents[span.document]  # [length, 2]: each token's id and label.
                in_row = slice(span.offset, span.offset + span.stop - span.start)
                ids[in_row] = content[span.start : span.stop, 0]
                positions[in_row] = np.arange(span.start, span.stop)
                is_real[in_row] = bool(numbers)
                document_of_token[row, in_row] = span.document
                # Shift the labels by one within the whole document, not within the row. That way no label is lost at a
                # shard boundary, and no token gets a label from the next document.
                shifted = content[span.start + 1 : span.stop + 1, 1]
                labels[span.offset : span.offset + len(shifted)] = shifted
        token_ranges = []
        if numbers:
            token_ranges = [(numbers[span.document], span.start, span.stop) for shard in rows for span in shard]
        batch = MicroBatch(columns, token_ranges, max(lengths), token_mixer, self.device)
        batch.document_of_target = document_of_token[columns[2] != NO_TARGET]
        if placer:
            batch.images, batch.longest = placer.place(image_documents, rows, width, self.device)
        return batch

    def shares(self, lengths: list[int]) -> list[SequenceShard]:
        """Split documents of these `lengths` among the context-parallel ranks, and return each rank's shard.

        With ring attention, the shards are "zigzag": each rank gets both early and late tokens, so that all ranks have
        equal work under a causal mask. With Ulysses, or with no attention kernel, the shards are contiguous.
        """
        has_ring = self.kernel and not self.uses_ulysses
        return (zigzag_shards if has_ring else contiguous_shards)(lengths, self.group.size)

    def token_mixer(
        self,
        lengths: list[int],
        shared_prefix_lengths: list[int],
        shards: list[SequenceShard],
        two_way: TwoWayRuns | None,
    ) -> TokenMixer:
        attention: Attention | None = None
        if self.kernel and self.uses_ulysses:
            attention = UlyssesAttention(lengths, self.group, self.kernel, shared_prefix_lengths, two_way)
        elif self.kernel:
            attention = RingAttention(shards, self.group, self.kernel, two_way)
        return TokenMixer(attention, Recurrence(TokenStream(lengths, shards, self.group, self.device), self.fused))

    def _filler(self) -> np.ndarray:
        """Return a dummy document without targets, with two tokens for each context-parallel rank."""
        return np.tile([0, NO_TARGET], (2 * self.group.size, 1))
