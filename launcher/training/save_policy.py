"""Deciding when to save a checkpoint and when to stop, with all ranks acting after the same step.

Signals reach the ranks at different moments, and their clocks differ, so no rank may act alone. After every step each
rank votes, and one all-reduce (MAX) gives them all the same decision. Any rank votes to stop if it has had a signal.
Only rank 0 looks at the clock: it votes to save when `output.save_every` is due or the run is over, and to stop when
SLURM's time limit leaves too little for another step and a save. A stop always includes a save.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from launcher.errors import Stopped
from launcher.recipe.schema import AUTO_SAVE_SECONDS
from launcher.utils import signals

# Time kept in reserve before SLURM's limit, for ending the ranks and requeueing the job.
MARGIN_SECONDS = 20
# The causes of a stop, in rising priority. A rank votes with an index into this.
_CAUSES = (None, Stopped.TIME_LIMIT, *(number.name for number in signals.STOP_SIGNALS))
# A function that returns whether the job's time limit is less than the given seconds away.
EndsWithin = Callable[[float], bool]


@dataclass(frozen=True)
class SaveDecision:
    saves: bool
    stop_cause: str | None


def agreed_stop(local_cause: str | None) -> str | None:
    """Return the same cause to stop on every rank, or None if no rank has a cause or has had a signal."""
    return _vote(local_cause, saves=False).stop_cause


def _vote(cause: str | None, saves: bool) -> SaveDecision:
    """All-reduce each rank's cause to stop and wish to save. A signal replaces this rank's `cause`."""
    number = signals.received()
    votes = torch.tensor([_CAUSES.index(number.name if number else cause), saves])
    dist.all_reduce(votes, dist.ReduceOp.MAX)
    return SaveDecision(saves=bool(votes.any()), stop_cause=_CAUSES[int(votes[0])])


class SavePolicy:
    def __init__(self, save_every: int | str, steps: int, ends_within: EndsWithin) -> None:
        self._save_every = save_every
        self._steps = steps
        self._ends_within = ends_within
        self._step_seconds: deque[float] = deque(maxlen=20)
        # The longest save so far, or None before the first.
        self._save_seconds: float | None = None
        self._saved_at = time.monotonic()

    def after_step(self, step: int, seconds: float, evaluation_seconds: float, must_save: bool) -> SaveDecision:
        """Agree on whether to save and to stop. `evaluation_seconds` is for any evaluation after the next step."""
        self._step_seconds.append(seconds)
        if dist.get_rank() > 0:
            return _vote(None, saves=False)
        return _vote(self._time_cause(step, evaluation_seconds), must_save or self._is_time_to_save(step))

    @contextmanager
    def timing_save(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._save_seconds = max(self._saved_at - started, self._save_seconds or 0)

    def has_time_for_the_model(self) -> bool:
        """Return whether rank 0 can write model/ before the time limit. Every rank must call this."""
        # All ranks wrote a checkpoint together. Rank 0 alone writes the model, which is at most half as large.
        seconds = (self._save_seconds or 0) * dist.get_world_size() / 2
        is_short = dist.get_rank() == 0 and self._ends_within(seconds + MARGIN_SECONDS / 2)
        vote = torch.tensor([is_short], dtype=torch.int64)
        dist.all_reduce(vote)
        return not vote

    def _time_cause(self, step: int, evaluation_seconds: float) -> str | None:
        """Return `Stopped.TIME_LIMIT` if the time limit is too near for another step and a save, or else None."""
        for_the_step = 1.5 * (max(self._step_seconds) + evaluation_seconds)
        for_stopping = 2 * (self._save_seconds or 0) + MARGIN_SECONDS  # Twice a save, since shared disks vary.
        is_short = step < self._steps and self._ends_within(for_the_step + for_stopping)
        return Stopped.TIME_LIMIT if is_short else None

    def _is_time_to_save(self, step: int) -> bool:
        if isinstance(self._save_every, int):
            is_due = step % self._save_every == 0
        else:
            is_due = time.monotonic() - self._saved_at >= AUTO_SAVE_SECONDS
        if is_due or step == self._steps:
            return True
        # A run that may reach its time limit saves once early, to measure how long a save takes.
        return self._save_seconds is None and self._ends_within(2 * max(self._step_seconds) * (self._steps - step))
