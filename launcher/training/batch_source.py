"""Where each step's batch comes from, and the position that a checkpoint stores in order to resume."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

from launcher.data.batches import Batch, SequenceSet
from launcher.runs.checkpoints.manifest import DataPlace
from launcher.training.job import Job


class BatchSource(ABC):
    """What the training loop knows of its data. Every rank has one, and all of them give the same batches."""

    sequences: SequenceSet

    @abstractmethod
    def next_batch(self) -> Batch:
        """Return the batch of the next step."""

    @abstractmethod
    def peek(self) -> Batch:
        """Return the next batch without consuming it, to prefetch it to the device. It is empty if none is known."""

    @abstractmethod
    def place(self) -> DataPlace:
        """Return the position of the next batch, for a checkpoint."""


class EpochBatches(BatchSource):
    """The packed sequences of a corpus, epoch after epoch, from where the job's checkpoint left off."""

    def __init__(self, sequences: SequenceSet, job: Job) -> None:
        self.sequences = sequences
        self._shuffle_seed = job.recipe.train.seed if job.recipe.data.shuffle else None
        # Positions count batches from the start of the first epoch.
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
        """Return the batches of step 1 and of `last_step`, on which a run's result is checked."""
        return [next(self._starting_at(step - 1)) for step in sorted({1, last_step})]

    def _starting_at(self, position: int) -> Iterator[Batch]:
        first_epoch, skipped = divmod(position, self.sequences.steps_per_epoch)
        epochs = (self.sequences.batches(self._shuffle_seed, epoch) for epoch in itertools.count(first_epoch))
        return itertools.islice(itertools.chain.from_iterable(epochs), skipped, None)
