"""Which sequences make up each step, and how they are dealt out. Only the dealing depends on the layout."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from launcher.data.corpus import Corpus
from launcher.data.holding_out import split_documents
from launcher.data.packing import pack_in_order, pack_tightly
from launcher.data.source_weights import mixed, source_names
from launcher.recipe.schema import USUAL_BATCH_SIZE, DataSection, Recipe, TrainSection

PackedSequence = Sequence[int]  # The numbers of its documents in the corpus.
Batch = list[PackedSequence]  # The sequences of one step.
# What `train.batch_size=auto` aims for, and the fewest sequences that it gives a step.
_STEPS_PER_EPOCH, _SMALLEST_BATCH = 32, 4


@dataclass(frozen=True)
class SequenceSet:
    corpus: Corpus
    sequences: list[PackedSequence]
    # How many of them make a step.
    batch_size: int
    # The summed log-probability of each document's targets under the reference model, if the objective has one.
    reference: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.sequences)

    def tokens(self, sequence: PackedSequence) -> int:
        return int(self.corpus.sizes[list(sequence)].sum())

    def cost(self, sequence: PackedSequence, hidden_size: int) -> float:
        """Estimate a sequence's work in tokens. Attention equals the rest of a layer at 8 tokens per hidden unit."""
        lengths, shared_prefix_lengths = (
            one[list(sequence)].astype(float) for one in (self.corpus.lengths, self.corpus.shared_prefix_lengths)
        )
        return float(
            (lengths - shared_prefix_lengths).sum()
            + (lengths @ lengths - shared_prefix_lengths @ shared_prefix_lengths) / (8 * hidden_size)
        )

    def sizes(self) -> list[int]:
        return [self.tokens(sequence) for sequence in self.sequences]

    def targets(self, sequences: Sequence[PackedSequence]) -> int:
        return int(self.corpus.targets[[document for sequence in sequences for document in sequence]].sum())

    def by_source(self) -> dict[str, "SequenceSet"]:
        """Divide the sequences of evaluation, none of which mixes sources."""
        names, numbers = source_names(self.corpus), self.corpus.source_numbers
        groups = itertools.groupby(self.sequences, lambda sequence: numbers[sequence[0]])
        return {names[number]: replace(self, sequences=list(own)) for number, own in groups}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.sequences) / self.batch_size)

    def total_steps(self, train: TrainSection) -> int:
        return train.steps or max(1, math.ceil(round(train.epochs * self.steps_per_epoch, 6)))

    def batches(self, shuffle_seed: int | None, epoch: int = 0) -> Iterator[Batch]:
        """Yield one epoch's batches: every sequence once, the last batch short if need be."""
        order = np.arange(len(self.sequences))
        if shuffle_seed is not None:
            # Unlike Generator, RandomState promises the same stream in every release of NumPy.
            np.random.RandomState([shuffle_seed % 2**32, epoch]).shuffle(order)
        for start in range(0, len(order), self.batch_size):
            yield [self.sequences[index] for index in order[start : start + self.batch_size]]


def make_sequences(
    corpus: Corpus, eval_corpus: Corpus | None, recipe: Recipe
) -> tuple[SequenceSet, SequenceSet | None]:
    """Pack the sequences for training, and those for evaluation if there are any."""
    data, split = recipe.data, split_documents(corpus, eval_corpus, recipe)
    documents, held_out = split.training, split.held_out
    if data.weights:
        documents = mixed(corpus, documents, data.weights, recipe.train.seed)
    batch_size, capacity = recipe.train.batch_size, corpus.packed_length
    if batch_size == "auto":
        batch_size, capacity = _automatic_batch(corpus, documents, capacity)
    training = SequenceSet(corpus, _pack(corpus, documents, data, capacity), batch_size)
    if held_out is None:
        return training, None
    return training, for_evaluation(eval_corpus or corpus, held_out, data, batch_size, capacity)


def for_evaluation(
    corpus: Corpus, documents: np.ndarray, data: DataSection, batch_size: int, capacity: int
) -> SequenceSet:
    """Pack each source's documents apart, so that each gets a loss of its own."""
    sources = corpus.source_numbers[documents]
    packed = (_pack(corpus, documents[sources == number], data, capacity) for number in np.unique(sources))
    return SequenceSet(corpus, list(itertools.chain(*packed)), batch_size)


def _automatic_batch(corpus: Corpus, documents: np.ndarray, max_length: int) -> tuple[int, int]:
    """Choose the sequences of a step and the tokens to pack into each, from the data alone: no layout may change it."""
    per_step = len(documents) // corpus.group_size // _STEPS_PER_EPOCH
    batch_size = min(max(2 ** per_step.bit_length() // 2, _SMALLEST_BATCH), USUAL_BATCH_SIZE)
    return batch_size, min(max_length, int(corpus.sizes[documents].sum()) // (_STEPS_PER_EPOCH * batch_size))


def _pack(corpus: Corpus, documents: np.ndarray, data: DataSection, capacity: int) -> list[PackedSequence]:
    """Pack documents, or whole pairs. One that is longer than `capacity` has a sequence to itself."""
    groups = documents.reshape(-1, corpus.group_size)
    numbers = groups.tolist()
    if not data.packing:
        return numbers
    pack = pack_tightly if data.shuffle else pack_in_order
    packed = pack(corpus.sizes[groups].sum(1).tolist(), capacity)
    return [[number for index in sequence for number in numbers[index]] for sequence in packed]


def padded_batches(groups: Batch, lengths: np.ndarray, room: int, least: int, ranks: int) -> Batch:
    """Put groups of documents of like length together, so that padded to their longest they take `room` tokens at most.

    Where there are groups enough, this makes `least` batches or more, and as many for each of the `ranks`.
    """

    def longest(group: PackedSequence) -> int:
        return int(lengths[list(group)].max())

    batches: list[Batch] = []
    rows = width = 0
    for group in sorted(groups, key=longest, reverse=True):
        # Below half the width, a row would be mostly padding.
        if not batches or (rows + len(group)) * width > room or 2 * longest(group) < width:
            batches.append([])
            rows, width = 0, longest(group)
        batches[-1].append(group)
        rows += len(group)
    while len(batches) < len(groups) and (len(batches) < least or len(batches) % ranks):
        largest = max((one for one in batches if len(one) > 1), key=lambda one: len(one) * longest(one[0]))
        batches.append(largest[len(largest) // 2 :])
        del largest[len(largest) // 2 :]
    return [[document for group in batch for document in group] for batch in batches]


def assign_micro_batches(
    sizes: Sequence[float], ranks: int, micro_batches: int, micro_batch_size: int
) -> list[list[list[int]]]:
    """Give each rank its micro-batches, as indices into `sizes`, with their sums as even as they can be.

    Every rank gets `micro_batches` of them, so some may be empty.
    """
    slots: list[list[int]] = [[] for _ in range(ranks * micro_batches)]
    lightest = [(0.0, slot) for slot in range(len(slots))]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, slot = heapq.heappop(lightest)
        slots[slot].append(index)
        if len(slots[slot]) < micro_batch_size:
            heapq.heappush(lightest, (load + sizes[index], slot))
    # Sharded ranks wait for each other at every micro-batch, so micro-batches of like size run side by side.
    # Others wait only at the end, so of each such set the largest goes to the rank that has had least.
    slots.sort(key=lambda slot: -sum(sizes[index] for index in slot))
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(slots), ranks):
        for rank, indices in zip(sorted(range(ranks), key=loads.__getitem__), slots[start:], strict=False):
            shares[rank].append(sorted(indices))
            loads[rank] += sum(sizes[index] for index in indices)
    return shares
