"""Which sequences make up each step, and how they are dealt out. Only the dealing depends on the layout."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.data.corpus import Corpus
from launcher.data.packing import pack_in_order, pack_tightly
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection, TrainSection

PackedSequence = Sequence[int]  # The numbers of its documents in the corpus.
Batch = list[PackedSequence]  # The sequences of one step.


@dataclass(frozen=True)
class SequenceSet:
    corpus: Corpus
    sequences: list[PackedSequence]
    # The summed log-probability of each document's targets under the reference model, if the objective has one.
    reference: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.sequences)

    def tokens(self, sequence: PackedSequence) -> int:
        return int(self.corpus.sizes[list(sequence)].sum())

    def cost(self, sequence: PackedSequence, hidden_size: int) -> float:
        """Estimate a sequence's work in tokens. Attention equals the rest of a layer at 8 tokens per hidden unit."""
        lengths, forks = (one[list(sequence)].astype(float) for one in (self.corpus.lengths, self.corpus.forks))
        return float((lengths - forks).sum() + (lengths @ lengths - forks @ forks) / (8 * hidden_size))

    def sizes(self) -> list[int]:
        return [self.tokens(sequence) for sequence in self.sequences]

    def targets(self, sequences: Sequence[PackedSequence]) -> int:
        return int(self.corpus.targets[[document for sequence in sequences for document in sequence]].sum())

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self.sequences) / batch_size)

    def total_steps(self, train: TrainSection) -> int:
        return train.steps or max(1, math.ceil(round(train.epochs * self.steps_per_epoch(train.batch_size), 6)))

    def batches(self, batch_size: int, shuffle_seed: int | None, epoch: int = 0) -> Iterator[Batch]:
        """Yield one epoch's batches: every sequence once, the last batch short if need be."""
        order = np.arange(len(self.sequences))
        if shuffle_seed is not None:
            # Unlike Generator, RandomState promises the same stream in every release of NumPy.
            np.random.RandomState([shuffle_seed % 2**32, epoch]).shuffle(order)
        for start in range(0, len(order), batch_size):
            yield [self.sequences[index] for index in order[start : start + batch_size]]


def make_sequences(
    corpus: Corpus, eval_corpus: Corpus | None, data: DataSection, seed: int
) -> tuple[SequenceSet, SequenceSet | None]:
    """Pack the sequences for training, and those for evaluation if there are any."""
    documents = np.arange(len(corpus.lengths))
    if eval_corpus:
        return _pack(corpus, documents, data), _pack(eval_corpus, np.arange(len(eval_corpus.lengths)), data)
    if not data.eval_fraction:
        return _pack(corpus, documents, data), None
    # Whole examples are held out, so that no text is half in each set.
    examples = np.unique(corpus.example_numbers)
    count = max(1, round(len(examples) * data.eval_fraction))
    if count >= len(examples):
        raise BadInput(f"data.eval_fraction={data.eval_fraction} holds out all {len(examples)} examples. Lower it.")
    held_out = np.isin(corpus.example_numbers, np.random.RandomState(seed % 2**32).permutation(examples)[:count])
    return _pack(corpus, documents[~held_out], data), _pack(corpus, documents[held_out], data)


def _pack(corpus: Corpus, documents: np.ndarray, data: DataSection) -> SequenceSet:
    """Pack documents, or whole pairs. A pair may be longer than `max_length`, and then has a sequence to itself."""
    groups = documents.reshape(-1, 2 if corpus.is_paired else 1)
    numbers = groups.tolist()
    if not data.packing:
        return SequenceSet(corpus, numbers)
    pack = pack_tightly if data.shuffle else pack_in_order
    packed = pack(corpus.sizes[groups].sum(1).tolist(), data.max_length)
    return SequenceSet(corpus, [[number for index in sequence for number in numbers[index]] for sequence in packed])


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
