"""Scoring the pairs with the reference model, once, before the first step. No second model is ever on the devices."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch.distributed as dist

from launcher.data.batches import Batch, SequenceSet
from launcher.errors import Stopped
from launcher.parallel.collectives import barrier, from_first_rank
from launcher.runs.reference_scores import ReferenceScores
from launcher.training.job import Job
from launcher.training.save_policy import MARGIN_SECONDS, EndsWithin, agreed_stop
from launcher.training.trainer import Trainer
from launcher.utils.terminal import Counting
from launcher.utils.units import counted, format_seconds

log = logging.getLogger(__name__)

_SAVE_SECONDS = 300


@dataclass
class _Table:
    """The scores of one corpus, and which of them this start of the run has computed."""

    store: ReferenceScores
    scores: np.ndarray
    computed: np.ndarray


class ReferencePass:
    """Finds the scores that a run still lacks, and computes them. Every rank holds them all."""

    def __init__(self, job: Job, ends_within: EndsWithin) -> None:
        self._job, self._ends_within = job, ends_within
        self._tables: dict[str, _Table] = {}
        self._pending: list[tuple[SequenceSet, Batch]] = []

    def attach(self, sequences: SequenceSet, batches: Iterable[Batch]) -> SequenceSet:
        """Give the sequences their scores. Those of `batches` are all there once `run` has returned."""
        job, corpus = self._job, sequences.corpus
        assert job.reference
        if corpus.digest not in self._tables:
            store = ReferenceScores.of(job.folder, job.reference.identity, job.plan.precision, corpus)
            scores = from_first_rank(store.load() if dist.get_rank() == 0 else None)
            self._tables[corpus.digest] = _Table(store, scores, np.zeros(len(scores), bool))
        scores = self._tables[corpus.digest].scores
        lacking = (tuple(sequence) for batch in batches for sequence in batch if np.isnan(scores[list(sequence)]).any())
        listed: Batch = list(dict.fromkeys(lacking))
        size = job.plan.batch_size
        self._pending += [(sequences, listed[start : start + size]) for start in range(0, len(listed), size)]
        return replace(sequences, reference=scores)

    @property
    def is_needed(self) -> bool:
        return bool(self._pending)

    def run(self, trainer: Trainer) -> None:
        """Score what is lacking with the trainer's model. Raises `Stopped`, once what has been scored is saved."""
        job, activity = self._job, trainer.engine.setup.activity
        pairs = sum(len(sequence) for _, batch in self._pending for sequence in batch) // 2
        started = saved_at = time.monotonic()
        with Counting("Scoring pairs with the reference", pairs) as progress:
            for sequences, batch in self._pending:
                activity.beat("scoring with the reference")
                before, table = time.monotonic(), self._tables[sequences.corpus.digest]
                scores = trainer.score(replace(sequences, reference=None), batch)
                table.scores[list(scores)], table.computed[list(scores)] = list(scores.values()), True
                progress.add(len(scores) // 2)
                now = time.monotonic()
                is_late = dist.get_rank() == 0 and self._ends_within(1.5 * (now - before) + MARGIN_SECONDS)
                if cause := agreed_stop(Stopped.TIME_LIMIT if is_late else None):
                    self.save()
                    trainer.engine.close()
                    raise Stopped(cause, job.folder.path, job.steps_done, has_advanced=True)
                if now - saved_at > _SAVE_SECONDS:
                    self._write()
                    saved_at = now
        activity.take_busy_seconds()  # This is no part of the first step.
        log.info("The reference scored %s in %s.", counted(pairs, "pair"), format_seconds(time.monotonic() - started))

    def save(self) -> None:
        self._write()
        barrier()

    def _write(self) -> None:
        for table in self._tables.values() if dist.get_rank() == 0 else ():
            table.store.save(table.scores, table.computed)
