"""Running the teacher over a distillation job's data, and storing the hidden states that enter its output head.

The pass runs on the job's ranks, on the teacher's own plan, before the student is loaded. It computes only the
documents that the job needs and that the store lacks. `runs/teacher_states.py` describes the store.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from launcher.data.batches import Batch, SequenceSet
from launcher.errors import BadInput, RunFailed, Stopped
from launcher.hardware.devices import DTYPES
from launcher.hardware.meters import Activity, release_tensors
from launcher.model.forward.micro_batch import MicroBatch
from launcher.objectives.base import Objective
from launcher.objectives.distillation import TeacherStates
from launcher.parallel.collectives import from_first_rank, gather_from_ranks
from launcher.runs.teacher_states import Contents, PartWriter, Store, target_ranges, unstored
from launcher.training.first_rank import on_first_rank
from launcher.training.job import PlannedModel
from launcher.training.save_policy import MARGIN_SECONDS, EndsWithin, agreed_stop
from launcher.training.trainer import Trainer
from launcher.utils.disk import explaining_no_room
from launcher.utils.terminal import Counting
from launcher.utils.units import counted, format_bytes, format_seconds

log = logging.getLogger(__name__)

# The watchdog reads this flag. It means that a rank which is blocked in this module is waiting for another rank.
WAITS_FOR_OTHER_RANKS = True
# A part of the store is committed at this interval, so that a killed job loses little work.
_COMMIT_SECONDS = 300
# How long a node may take to see a file that another node has written.
_VISIBLE_SECONDS = 15
_POLL_SECONDS = 0.5
_WHEN_FULL = "What is stored so far is kept. Make room there, or set objective.store to a folder on another disk."


class TeacherPass:
    """Fills the stores of a job's teacher. Every rank makes one, and calls `run`."""

    def __init__(
        self,
        job: PlannedModel,
        load_teacher: Callable[[Objective], Trainer],
        activity: Activity,
        ends_within: EndsWithin,
        stopped: Callable[[str], Stopped],
    ) -> None:
        """`job` is the student's. `stopped` makes the error to raise when the ranks agree to stop for some cause."""
        assert job.teacher
        self._job = job
        self._teaching = job.teacher
        self._load_teacher = load_teacher
        self._activity = activity
        self._ends_within = ends_within
        self._stopped = stopped
        self._dtype = DTYPES[job.plan.precision]
        self._is_first_rank = dist.get_rank() == 0
        # Takes the states of a micro-batch, while the teacher runs.
        self._keep: Callable[[MicroBatch, torch.Tensor], None] | None = None

    def run(self, needed: list[SequenceSet]) -> dict[str, Contents]:
        """Store the states of the `needed` sequences, and return each store's contents by its corpus's digest."""
        teaching = self._teaching
        stores = [Store.of(teaching.folder, teaching.teacher, one.corpus, self._dtype) for one in needed]
        if self._missing(needed, stores):
            with explaining_no_room(teaching.folder, _WHEN_FULL), ExitStack() as locks:
                # Every job locks in the same order, so that two jobs cannot wait for each other.
                for store in sorted(set(stores), key=lambda store: store.folder):
                    locks.enter_context(self._writing_to(store))
                # Look again, because another job may have stored some states while this job waited.
                if self._missing(needed, stores):
                    self._run_teacher(needed, stores)
                if self._missing(needed, stores):
                    raise RunFailed(f"files in {teaching.folder} were deleted while the teacher ran. Run it again.")
        else:
            log.info("The teacher's states are all in %s, so the teacher does not run.", teaching.folder)
        contents = {one.corpus.digest: self._contents(store) for one, store in zip(needed, stores, strict=True)}
        self._check_all_ranks_see([file for one in contents.values() for file in one.files])
        return contents

    def _contents(self, store: Store) -> Contents:
        """Return rank 0's view of the store on every rank, so that all ranks agree on what is left to compute."""
        return on_first_rank(store.contents)

    def _missing(self, needed: list[SequenceSet], stores: list[Store]) -> list[SequenceSet]:
        """Return the part of each of `needed` that is not stored, or an empty list if everything is stored."""
        missing = [unstored(one, self._contents(store)) for one, store in zip(needed, stores, strict=True)]
        return missing if any(missing) else []

    @contextmanager
    def _writing_to(self, store: Store) -> Iterator[None]:
        """Create the store, and hold its lock, so that another job waits instead of repeating the work.

        On a file system without locks, both jobs compute the states. That is safe, because they write different parts.
        """
        # A soft lock is a marker file, which a killed job would leave behind to block all later jobs.
        lock = FileLock(store.lock_file, fallback_to_soft=False)
        on_first_rank(partial(_create, store))
        self._check_all_ranks_see([store.folder / "ABOUT"])
        try:
            has_waited = False
            while from_first_rank(self._is_first_rank and _is_taken(lock)):
                if not has_waited:
                    log.info("Another job is running the same teacher on the same data, so this one waits for it.")
                has_waited = True
                self._activity.beat("waiting for another job's teacher")
                if cause := self._cause_to_stop(next_seconds=0):
                    raise self._stopped(cause)
                time.sleep(_POLL_SECONDS)
            if lock.is_locked:
                store.delete_broken_parts()
            yield
        finally:
            lock.release()

    def _check_all_ranks_see(self, files: list[Path]) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while (unseen := [file for file in files if not file.exists()]) and time.monotonic() < deadline:
            self._activity.beat("waiting to see the teacher's states")
            time.sleep(_POLL_SECONDS)
        for rank, file in enumerate(gather_from_ranks(unseen[0] if unseen else None)):
            if file:
                raise BadInput(
                    f"rank {rank} does not see {file}. Set objective.store to a folder that all nodes share."
                )

    def _run_teacher(self, needed: list[SequenceSet], stores: list[Store]) -> None:
        """Load the teacher, compute what is missing, and free the teacher."""
        missing = self._missing(needed, stores)
        targets = sum(one.targets(one.sequences) for one in missing)
        trainer = self._load_teacher(TeacherStates(self._job.recipe.objective, self._dtype, self._keep_states))
        started = time.monotonic()
        with trainer.running(), Counting("Storing the teacher's states", targets) as progress:
            for sequences, store in zip(missing, stores, strict=True):
                # Two sets may share a store, and even documents.
                sequences = unstored(sequences, self._contents(store))
                batches = replace(sequences, batch_size=trainer.engine.setup.plan.batch_size).batches(shuffle_seed=None)
                remaining = list(batches)[::-1]
                while remaining:
                    self._store_a_part(trainer, sequences, remaining, store, progress)
        device = trainer.engine.setup.device
        trainer.engine.close()
        del trainer
        release_tensors(device)
        self._activity.take_busy_seconds()  # The teacher's time must not count in the student's first step.
        log.info(
            "The teacher stored %s in %s: %s in %s. Delete that folder when no run needs it any more.",
            counted(targets, "state"),
            format_seconds(time.monotonic() - started),
            format_bytes(targets * stores[0].state_bytes),
            self._teaching.folder,
        )

    def _store_a_part(
        self, trainer: Trainer, sequences: SequenceSet, remaining: list[Batch], store: Store, progress: Counting
    ) -> None:
        """Pop batches from the end of `remaining` and run them until a commit is due, and then commit them as a part.

        A part has only whole batches. So a resumed pass forms the same batches as an unbroken pass, and rounds alike.
        """
        part = from_first_rank(store.new_part())
        writer = PartWriter(store, part, dist.get_rank())
        self._keep = lambda batch, states: writer.append(target_ranges(sequences.corpus, batch.token_ranges), states)
        part_started = time.monotonic()
        cause = None
        is_due = False
        while remaining and not (cause or is_due):
            batch = remaining.pop()
            self._activity.beat("the teacher's pass")
            batch_started = time.monotonic()
            if not math.isfinite(trainer.mean_loss(sequences, batch)):
                raise self._not_finite(sequences, batch)
            progress.add(sequences.targets(batch))
            now = time.monotonic()
            cause = self._cause_to_stop(next_seconds=1.5 * (now - batch_started))
            is_due = from_first_rank(now - part_started >= _COMMIT_SECONDS)

        self._activity.beat("saving the teacher's states")
        entries = np.concatenate(gather_from_ranks(writer.finish()))
        if self._is_first_rank:
            store.commit(part, entries)
        cause = from_first_rank(cause)  # No rank stops before the part is committed.
        if cause:
            trainer.engine.close()
            raise self._stopped(cause)

    def _keep_states(self, micro_batch: MicroBatch, states: torch.Tensor) -> None:
        assert self._keep
        self._keep(micro_batch, states)

    def _cause_to_stop(self, next_seconds: float) -> str | None:
        is_out_of_time = self._is_first_rank and self._ends_within(next_seconds + MARGIN_SECONDS)
        return agreed_stop(Stopped.TIME_LIMIT if is_out_of_time else None)

    def _not_finite(self, sequences: SequenceSet, batch: Batch) -> RunFailed:
        is_fp16 = self._dtype == torch.float16
        advice = "It may overflow fp16: use train.precision=fp32 or bf16." if is_fp16 else "Check its weights."
        return RunFailed(
            f"a hidden state of objective.teacher={self._teaching.teacher.name} is not finite, in the batch that "
            f"begins with {sequences.corpus.place(batch[0][0])}. {advice}"
        )


def _create(store: Store) -> None:
    try:
        store.create()
    except OSError as error:
        raise BadInput(
            f"cannot write to {store.folder}: {error.strerror}. Set objective.store to another folder."
        ) from None


def _is_taken(lock: FileLock) -> bool:
    """Try to acquire the lock, and say whether another process has it. That is False if there are no locks here."""
    with suppress(OSError, NotImplementedError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return True
    return False
