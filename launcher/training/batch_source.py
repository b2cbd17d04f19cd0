"""Supplying each step's batch, and tracking the position in the data, which a checkpoint stores for resuming."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from launcher.data.batches import Batch, SequenceSet
from launcher.runs.checkpoints.manifest import DataPlace
from launcher.training.job import Job
from launcher.training.trainer import Check


class BatchSource(ABC):
    """The training loop's interface to its data. Every rank has its own instance, and all yield the same batches."""

    sequences: SequenceSet

    @abstractmethod
    def next_batch(self) -> Batch:
        """Return the batch of the next step."""

    @abstractmethod
    def peek(self) -> Batch:
        """Return the next batch without consuming it, so that the caller can prefetch it to the device.

        Returns an empty batch if the next batch is not known.
        """

    @abstractmethod
    def place(self) -> DataPlace:
        """Return the position of the next batch in the data. A checkpoint stores this position for resuming."""

    def check(self) -> Check | None:
        """Return a function that must accept the latest batch's metrics before the weights are updated, or None."""
        return None

    def completed(self, line: dict[str, Any]) -> dict[str, Any]:
        """Return a step's line of metrics.jsonl, with what this source measured while it made that step's batch."""
        return line

    def seconds_of_next_step(self, seconds: float) -> float:
        """Return how long the next step is expected to take, if the latest took `seconds`."""
        return seconds


class EpochBatches(BatchSource):
    """Yields batches of packed sequences, epoch after epoch. A resumed job starts where its checkpoint left off."""

    def __init__(self, sequences: SequenceSet, job: Job) -> None:
        self.sequences = sequences
        self._shuffle_seed = job.recipe.train.seed if job.recipe.data.shuffle else None
        # The index of the next batch, counted across all epochs from the start of the first.
        self._position = 0
        if job.resumed:
            place = job.resumed.manifest.data
            self._position = place.epoch * sequences.steps_per_epoch + place.batch
        self._end = self._position + job.steps - job.steps_done
        self._batches = self.remaining()
        self._upcoming: Batch = next(self._batches, [])

    def next_batch(self) -> Batch:
        batch = self._upcoming
        self._upcoming = next(self._batches, [])
        self._position += 1
        return batch

    def peek(self) -> Batch:
        return self._upcoming

    def place(self) -> DataPlace:
        epoch, batch = divmod(self._position, self.sequences.steps_per_epoch)
        corpus = self.sequences.corpus
        return DataPlace(epoch=epoch, batch=batch, tokens=corpus.digest, has_conversations=corpus.has_conversations)

    def remaining(self) -> Iterator[Batch]:
        """Iterate over the batches of the steps that are left, without consuming them."""
        return itertools.islice(self._starting_at(self._position), self._end - self._position)

    def first_and_last(self, last_step: int) -> list[Batch]:
        """Return the batches of step 1 and of `last_step`.

        After training, the model's loss is measured on these two batches, to check that the model has not become far
        worse.
        """
        return [next(self._starting_at(step - 1)) for step in sorted({1, last_step})]

    def _starting_at(self, position: int) -> Iterator[Batch]:
        first_epoch, skipped = divmod(position, self.sequences.steps_per_epoch)
        epochs = (self.sequences.batches(self._shuffle_seed, epoch) for epoch in itertools.count(first_epoch))
        return itertools.islice(itertools.chain.from_iterable(epochs), skipped, None)
