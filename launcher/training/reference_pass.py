"""Computing the reference model's log-probabilities for DPO's pairs or KTO's rows, once, before training.

The reference model is frozen, so its log-probability of each reply, called the reply's *score*, never changes. The
scores are stored, so the reference model never has to be on the devices at the same time as the model being trained.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch.distributed as dist

from launcher.data.batches import Batch, SequenceSet
from launcher.errors import Stopped
from launcher.hardware.meters import release_tensors
from launcher.parallel.collectives import barrier, from_first_rank
from launcher.runs.reference_scores import ReferenceScores
from launcher.training.batch_source import EpochBatches
from launcher.training.feedback import rows_and_mismatches, with_reference_scores
from launcher.training.job import Job
from launcher.training.save_policy import MARGIN_SECONDS, EndsWithin, agreed_stop
from launcher.training.trainer import Trainer
from launcher.utils.terminal import Counting
from launcher.utils.units import counted, format_seconds

log = logging.getLogger(__name__)

# The reference log-probabilities computed so far are saved at this interval, so that a killed job loses little work.
_SAVE_SECONDS = 300


def load_with_reference_scores(
    job: Job,
    load: Callable[[Job], Trainer],
    batches: EpochBatches,
    held_out: SequenceSet | None,
    ends_within: EndsWithin,
) -> tuple[Trainer, SequenceSet | None]:
    """Load the model to train, and compute any of the reference model's log-probabilities that are not cached.

    The log-probabilities for the training data are attached to `batches` in place. Returns the trainer, and a copy of
    `held_out` with its log-probabilities attached.
    """
    assert job.reference
    scoring = ReferencePass(job, ends_within)
    # Only the batches that remain to be trained on need reference log-probabilities. Take at most two epochs' worth of
    # them. Even if the run resumes mid-epoch, that many batches include one whole epoch, and so every sequence.
    upcoming = itertools.islice(batches.remaining(), 2 * batches.sequences.steps_per_epoch)
    for_the_final_check = batches.first_and_last(job.steps_done or 1)
    batches.sequences = scoring.attach(batches.sequences, itertools.chain(upcoming, for_the_final_check))
    if held_out:
        held_out = scoring.attach(held_out, [held_out.sequences])

    # By default, the reference model is the model before training. In a new run, the model to train still has those
    # weights. So it can compute the reference log-probabilities itself, and no second model is loaded.
    is_its_own_reference = not job.reference.spec and not job.resumed
    if scoring.is_needed and not is_its_own_reference:
        spec = job.reference.spec or job.spec
        reference = load(replace(job, spec=spec, weight_files=spec.source.weight_files(), resumed=None))
        scoring.run(reference)
        device = reference.engine.setup.mesh.device
        reference.engine.close()
        del reference
        release_tensors(device)
    trainer = load(job)
    if scoring.is_needed and is_its_own_reference:
        scoring.run(trainer)
    scoring.save()
    return trainer, held_out


@dataclass
class _Table:
    """The reference model's log-probabilities for the documents of one corpus."""

    store: ReferenceScores
    scores: np.ndarray  # The log-probability of each document, or NaN if it has not been computed.
    is_new: np.ndarray  # For each document, True if this job computed its value, and did not load it from the cache.


class ReferencePass:
    """Computes those log-probabilities of the reference model that the run needs and has not cached yet.

    Every rank holds a full copy of the log-probabilities.
    """

    def __init__(self, job: Job, ends_within: EndsWithin) -> None:
        self._job = job
        self._ends_within = ends_within
        self._tables: dict[str, _Table] = {}  # Maps the hash of each corpus to the log-probabilities for that corpus.
        self._pending: list[tuple[SequenceSet, Batch]] = []

    def attach(self, sequences: SequenceSet, batches: Iterable[Batch]) -> SequenceSet:
        """Return a copy of the dataset `sequences` with an array of the reference model's log-probabilities attached.

        The array has one entry per document (a prompt with one reply), which is NaN if no value is cached. Documents in
        `batches` that have no value are queued, and a later call of `run` fills in their entries.
        """
        job = self._job
        corpus = sequences.corpus
        assert job.reference
        if sequences.mismatched is not None:
            both = rows_and_mismatches(sequences, batches, job)
            both_scores = self.attach(both, [both.sequences]).reference
            assert both_scores is not None
            return with_reference_scores(sequences, both_scores)
        if corpus.digest not in self._tables:
            store = ReferenceScores.of(job.folder, job.reference.identity, job.plan.precision, corpus)
            scores = from_first_rank(store.load() if dist.get_rank() == 0 else None)
            self._tables[corpus.digest] = _Table(store, scores, np.zeros(len(scores), bool))
        scores = self._tables[corpus.digest].scores
        unscored = (
            tuple(sequence) for batch in batches for sequence in batch if np.isnan(scores[list(sequence)]).any()
        )
        distinct: Batch = list(dict.fromkeys(unscored))
        size = sequences.batch_size
        self._pending += [(sequences, distinct[start : start + size]) for start in range(0, len(distinct), size)]
        return replace(sequences, reference=scores)

    @property
    def is_needed(self) -> bool:
        return bool(self._pending)

    def run(self, trainer: Trainer) -> None:
        """Compute the missing reference log-probabilities, using the model in `trainer`.

        On a stop signal or near the time limit, save the values computed so far and raise `Stopped`.
        """
        activity = trainer.engine.setup.activity
        noun = self._job.corpus.kind.noun
        # A pair has two documents. So has a rated row, counting its mismatch.
        examples = sum(len(sequence) for _, batch in self._pending for sequence in batch) // 2
        started = saved_at = time.monotonic()
        with trainer.running(), Counting(f"Scoring {noun}s with the reference", examples) as progress:
            for sequences, batch in self._pending:
                activity.beat("scoring with the reference")
                batch_started = time.monotonic()
                scores = trainer.score(replace(sequences, reference=None), batch)
                table = self._tables[sequences.corpus.digest]
                table.scores[list(scores)] = list(scores.values())
                table.is_new[list(scores)] = True
                progress.add(len(scores) // 2)
                now = time.monotonic()
                self._stop_if_due(trainer, batch_seconds=now - batch_started)
                if now - saved_at > _SAVE_SECONDS:
                    self._write()
                    saved_at = now
        # Discard the compute time measured so far, so that the reference model's time is not counted in the first step.
        activity.take_busy_seconds()
        log.info("The reference scored %s in %s.", counted(examples, noun), format_seconds(time.monotonic() - started))

    def save(self) -> None:
        self._write()
        barrier()

    def _stop_if_due(self, trainer: Trainer, batch_seconds: float) -> None:
        is_out_of_time = dist.get_rank() == 0 and self._ends_within(1.5 * batch_seconds + MARGIN_SECONDS)
        if cause := agreed_stop(Stopped.TIME_LIMIT if is_out_of_time else None):
            self.save()
            trainer.engine.close()
            raise Stopped(cause, self._job.folder.path, self._job.steps_done, has_advanced=True)

    def _write(self) -> None:
        if dist.get_rank() == 0:
            for table in self._tables.values():
                table.store.save(table.scores, table.is_new)
