"""Which sequences make up each step, and which rank gets each sequence.

A document is one tokenized example, one half of a preference pair, or one part of a long text. Documents are packed
into sequences, and sequences are grouped into one batch per optimizer step. The packing and the grouping depend only on
the data and the recipe. Only the division of a batch into each rank's micro-batches depends on the parallel layout.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from launcher.data.corpus import Corpus
from launcher.data.holding_out import split_documents
from launcher.data.mismatches import WithMismatches
from launcher.data.packing import pack_in_order, pack_tightly
from launcher.data.source_weights import mixed, source_names
from launcher.recipe.objectives import PROMPT
from launcher.recipe.schema import USUAL_BATCH_SIZE, DataSection, Recipe, TrainSection

PackedSequence = Sequence[int]  # The corpus indices of the documents in one sequence.
Batch = list[PackedSequence]  # The sequences of one step.
# `train.batch_size=auto` aims for at least `STEPS_PER_EPOCH` steps in an epoch, but never chooses fewer than
# `_SMALLEST_BATCH` sequences per step.
STEPS_PER_EPOCH = 32
_SMALLEST_BATCH = 4


@dataclass(frozen=True)
class SequenceSet:
    """The packed sequences of the training data or of the evaluation data."""

    corpus: Corpus
    sequences: list[PackedSequence]
    # Sequences per step.
    batch_size: int
    # For each document, the reference model's summed log-probability of the target tokens. It is None unless the
    # objective uses a reference model, as DPO does.
    reference: np.ndarray | None = None
    # For rated replies, the set whose corpus also has each row's mismatch (`WithMismatches`). It lists no sequences.
    mismatched: "SequenceSet | None" = None
    # Whether the sequences are only scored, so that any number of them may share a micro-batch.
    may_be_repacked: bool = False

    def __len__(self) -> int:
        return len(self.sequences)

    def tokens(self, sequence: PackedSequence) -> int:
        return int(self.corpus.sizes[list(sequence)].sum())

    def image_tokens(self, sequence: PackedSequence) -> int:
        return int(self.corpus.image_tokens[list(sequence)].sum()) if self.corpus.images else 0

    def has_images(self, batch: Batch) -> bool:
        return any(map(self.image_tokens, batch))

    def cost(self, sequence: PackedSequence, hidden_size: int, image_token_cost: float = 0) -> float:
        """Estimate the relative compute cost of a packed sequence.

        An example of n tokens costs n² / (8 * hidden_size) for attention, plus n for the rest of the model. If the two
        replies of a preference pair share one copy of the prompt, the prompt is counted once. The vision tower adds
        `image_token_cost` for each image token.
        """
        lengths = self.corpus.lengths[list(sequence)].astype(float)
        shared = self.corpus.shared_prefix_lengths[list(sequence)].astype(float)
        attention = (lengths @ lengths - shared @ shared) / (8 * hidden_size)
        return float((lengths - shared).sum() + attention + image_token_cost * self.image_tokens(sequence))

    def sizes(self) -> list[int]:
        return [self.tokens(sequence) for sequence in self.sequences]

    def targets(self, sequences: Sequence[PackedSequence]) -> int:
        return int(self.corpus.targets[[document for sequence in sequences for document in sequence]].sum())

    def by_source(self) -> dict[str, "SequenceSet"]:
        """Group evaluation sequences by their data source. `for_evaluation` never mixes sources in a sequence."""
        names = source_names(self.corpus)
        numbers = self.corpus.source_numbers
        groups = itertools.groupby(self.sequences, lambda sequence: numbers[sequence[0]])
        return {names[number]: replace(self, sequences=list(sequences)) for number, sequences in groups}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.sequences) / self.batch_size)

    def total_steps(self, train: TrainSection) -> int:
        return steps_of_run(train, self.steps_per_epoch)

    def batches(self, shuffle_seed: int | None, epoch: int = 0) -> Iterator[Batch]:
        """Yield one epoch's batches. Every sequence appears once, so the last batch may be smaller than the rest."""
        order = np.arange(len(self.sequences))
        if shuffle_seed is not None:
            # Use RandomState because, unlike Generator, it gives the same random order in every release of NumPy.
            np.random.RandomState([shuffle_seed % 2**32, epoch]).shuffle(order)
        for start in range(0, len(order), self.batch_size):
            yield [self.sequences[index] for index in order[start : start + self.batch_size]]


def make_sequences(
    corpus: Corpus, eval_corpus: Corpus | None, recipe: Recipe
) -> tuple[SequenceSet, SequenceSet | None]:
    """Return the packed training sequences, and the evaluation sequences if any data is held out."""
    data = recipe.data
    split = split_documents(corpus, eval_corpus, recipe)
    documents = split.training
    if data.weights:
        documents = mixed(corpus, documents, data.weights, recipe.train.seed)
    batch_size = recipe.train.batch_size
    capacity = corpus.packed_length
    if batch_size == "auto":
        batch_size, capacity = _automatic_batch(corpus, documents, capacity)
    mismatched = _mismatched(corpus, documents, batch_size, are_held_out=False)
    training = SequenceSet(corpus, _pack(corpus, documents, data, capacity), batch_size, mismatched=mismatched)
    if split.held_out is None:
        return training, None
    return training, for_evaluation(eval_corpus or corpus, split.held_out, data, batch_size, capacity)


def for_evaluation(
    corpus: Corpus, documents: np.ndarray, data: DataSection, batch_size: int, capacity: int
) -> SequenceSet:
    """Pack the evaluation examples of each data file or data set separately, so that each gets its own loss."""
    sources = corpus.source_numbers[documents]
    packed = (_pack(corpus, documents[sources == number], data, capacity) for number in np.unique(sources))
    mismatched = _mismatched(corpus, documents, batch_size, are_held_out=True)
    return SequenceSet(corpus, list(itertools.chain(*packed)), batch_size, mismatched=mismatched)


def _mismatched(corpus: Corpus, documents: np.ndarray, batch_size: int, are_held_out: bool) -> SequenceSet | None:
    if not corpus.kind.is_rated:
        return None
    return SequenceSet(WithMismatches.of(corpus, documents, are_held_out), [], batch_size, may_be_repacked=True)


def _automatic_batch(corpus: Corpus, documents: np.ndarray, max_length: int) -> tuple[int, int]:
    """Return the number of sequences per step and of tokens per sequence for `train.batch_size=auto`.

    Both numbers shrink for a small data set, so that an epoch has enough steps. They must not depend on the parallel
    layout, so that the batches are the same on any hardware.
    """
    batch_size = automatic_batch_size(len(documents) // corpus.group_size)
    tokens_per_sequence = int(corpus.sizes[documents].sum()) // (STEPS_PER_EPOCH * batch_size)
    return batch_size, min(max_length, tokens_per_sequence)


def automatic_batch_size(examples: int) -> int:
    """Return the number of sequences per step that `train.batch_size=auto` gives data with this many examples."""
    examples_per_step = examples // STEPS_PER_EPOCH
    # The largest power of two that does not exceed `examples_per_step`.
    power_of_two = 2 ** examples_per_step.bit_length() // 2
    return min(max(power_of_two, _SMALLEST_BATCH), USUAL_BATCH_SIZE)


def steps_of_run(train: TrainSection, steps_per_epoch: int) -> int:
    """Return a run's number of optimizer steps."""
    return train.steps or max(1, math.ceil(round(train.epochs * steps_per_epoch, 6)))


def _pack(corpus: Corpus, documents: np.ndarray, data: DataSection, capacity: int) -> list[PackedSequence]:
    """Pack documents into sequences of up to `capacity` tokens.

    The two documents of a preference pair stay in one sequence. A document or pair that is longer than `capacity` gets
    a sequence to itself, and so does a prompt, since `train.batch_size` counts prompts.
    """
    groups = documents.reshape(-1, corpus.group_size)
    numbers = groups.tolist()
    if not data.packing or corpus.kind == PROMPT:
        return numbers
    pack = pack_tightly if data.shuffle else pack_in_order
    packed = pack(corpus.sizes[groups].sum(1).tolist(), capacity)
    return [[number for index in sequence for number in numbers[index]] for sequence in packed]


def padded_batches(groups: Batch, lengths: np.ndarray, room: int, least: int, ranks: int) -> Batch:
    """Form padded micro-batches, for models that cannot run packed sequences.

    Each item of `groups` holds the index of one document (tokenized example), or the two indices of a preference pair,
    which must stay together. Groups of similar length share a micro-batch, which holds at most `room` tokens, padding
    included. Each micro-batch is returned as a list of document indices.

    The largest micro-batch is then split in two, repeatedly, until the number of micro-batches is at least `least` and
    is a multiple of `ranks`, or until none can be split.
    """

    def longest(group: PackedSequence) -> int:
        return int(lengths[list(group)].max())

    batches: list[Batch] = []
    rows = width = 0
    for group in sorted(groups, key=longest, reverse=True):
        # `width` is the length to which the current micro-batch's rows are padded. Start a new micro-batch if this
        # group does not fit, or if its documents are shorter than half of `width` and so would be mostly padding.
        if not batches or (rows + len(group)) * width > room or 2 * longest(group) < width:
            batches.append([])
            rows, width = 0, longest(group)
        batches[-1].append(group)
        rows += len(group)
    while len(batches) < len(groups) and (len(batches) < least or len(batches) % ranks):
        divisible = (batch for batch in batches if len(batch) > 1)
        largest = max(divisible, key=lambda batch: len(batch) * longest(batch[0]))
        batches.append(largest[len(largest) // 2 :])
        del largest[len(largest) // 2 :]
    return [[document for group in batch for document in group] for batch in batches]


def filled_micro_batches(sequences: SequenceSet, batch: Batch, room: int, least: int, ranks: int) -> Batch:
    """Merge a batch's sequences into few micro-batches of similar size, and return each as a list of documents.

    A micro-batch holds at most `room` tokens, unless it has a single sequence. If there are enough sequences, the
    number of micro-batches is at least `least`, and is a multiple of `ranks`.
    """
    sizes = [sequences.tokens(sequence) for sequence in batch]
    count = ranks * math.ceil(max(least, sum(sizes) / room) / ranks)
    while True:
        (slots,) = assign_micro_batches(sizes, ranks=1, micro_batches=count, micro_batch_size=len(sizes))
        if all(len(slot) < 2 or sum(sizes[index] for index in slot) <= room for slot in slots):
            return [[document for index in slot for document in batch[index]] for slot in slots if slot]
        count += ranks


def assign_micro_batches(
    sizes: Sequence[float], ranks: int, micro_batches: int, micro_batch_size: int
) -> list[list[list[int]]]:
    """Assign a step's sequences to ranks. Return indices into `sizes`, nested as [rank][micro-batch][sequence].

    Every rank gets exactly `micro_batches` micro-batches, so that all ranks issue the same collectives. Some
    micro-batches may be empty.

    The work is balanced in two greedy passes. First each sequence, largest first, goes to the lightest micro-batch that
    has fewer than `micro_batch_size` sequences. Then the micro-batches are sorted by size and handed out in rounds of
    one per rank. Sorting makes a round's micro-batches similar in size, which matters with sharded weights, where ranks
    wait for each other at every micro-batch. The largest micro-batch of a round goes to the least loaded rank, which
    matters without sharding, where ranks wait only at the end of the step.
    """
    slots: list[list[int]] = [[] for _ in range(ranks * micro_batches)]
    lightest = [(0.0, slot) for slot in range(len(slots))]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, slot = heapq.heappop(lightest)
        slots[slot].append(index)
        if len(slots[slot]) < micro_batch_size:
            heapq.heappush(lightest, (load + sizes[index], slot))
    slots.sort(key=lambda slot: -sum(sizes[index] for index in slot))
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(slots), ranks):
        least_loaded_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, indices in zip(least_loaded_first, slots[start:], strict=False):
            by_rank[rank].append(sorted(indices))
            loads[rank] += sum(sizes[index] for index in indices)
    return by_rank
