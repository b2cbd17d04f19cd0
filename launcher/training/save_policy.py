"""Deciding when to save a checkpoint and when to stop, with all ranks acting after the same step.

Signals reach the ranks at different moments, and the ranks' clocks differ, so no rank may decide alone. After every
step each rank votes, and one all-reduce (MAX) gives all ranks the same decision.

Any rank that has received a signal votes to stop. Only rank 0 looks at the clock. Rank 0 votes to save when
`output.save_every` is due or the run is over. It votes to stop when SLURM's time limit leaves too little time for
another step and a save. A stop always includes a save.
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
_LITTLE_WORK_SECONDS = 120
# The possible reasons to stop, from lowest to highest priority. The ranks all-reduce an index into this tuple with MAX,
# so the highest priority wins.
_CAUSES = (None, Stopped.TIME_LIMIT, *(number.name for number in signals.STOP_SIGNALS))
# A function that returns whether the job's time limit is less than the given seconds away.
EndsWithin = Callable[[float], bool]


@dataclass(frozen=True)
class SaveDecision:
    saves: bool
    stop_cause: str | None


def agreed_stop(local_cause: str | None) -> str | None:
    """Agree across all ranks on whether to stop, and return the reason, or None to continue.

    The ranks stop if any of them passes a `local_cause` or has received a stop signal.
    """
    return _vote(local_cause, saves=False).stop_cause


def _vote(cause: str | None, saves: bool) -> SaveDecision:
    """Combine every rank's reason to stop and request to save a checkpoint into one decision, by all-reduce.

    `cause` is this rank's reason to stop, if any, and `saves` is its request to save. If this rank has received a stop
    signal, its reason to stop is the signal's name, such as "SIGTERM", and `cause` is ignored.
    """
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
        # The duration of the slowest checkpoint save so far, or None before the first save.
        self._save_seconds: float | None = None
        self._saved_at = time.monotonic()

    def after_step(self, step: int, seconds: float, evaluation_seconds: float, must_save: bool) -> SaveDecision:
        """Agree across all ranks on whether to save a checkpoint and whether to stop.

        `seconds` is how long this step took. `evaluation_seconds` is the expected duration of the evaluation after the
        next step, or 0 if none is due then.
        """
        self._step_seconds.append(seconds)
        if dist.get_rank() > 0:
            return _vote(None, saves=False)
        return _vote(self._time_cause(step, evaluation_seconds), must_save or self._is_time_to_save(step))

    def has_much_unsaved(self) -> bool:
        """Return whether repeating the work since the last save would take far longer than saving it now."""
        return time.monotonic() - self._saved_at > max(_LITTLE_WORK_SECONDS, 10 * (self._save_seconds or 0))

    @contextmanager
    def timing_save(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._save_seconds = max(self._saved_at - started, self._save_seconds or 0)

    def has_time_for_the_model(self) -> bool:
        """Return whether rank 0 has time to write the final model before SLURM's time limit.

        Every rank must call this.
        """
        # Estimate the time to write the final model from the time of a checkpoint save. Multiply by the number of
        # ranks, because they write a checkpoint in parallel, whereas rank 0 writes the model alone. Divide by 2,
        # because the model has no optimizer state, and is at most half the size of a checkpoint.
        seconds = (self._save_seconds or 0) * dist.get_world_size() / 2
        is_short = dist.get_rank() == 0 and self._ends_within(seconds + MARGIN_SECONDS / 2)
        vote = torch.tensor([is_short], dtype=torch.int64)
        dist.all_reduce(vote)
        return not vote

    def _time_cause(self, step: int, evaluation_seconds: float) -> str | None:
        """Return `Stopped.TIME_LIMIT` if the time limit is too near for another step and a save, or else None."""
        for_the_step = 1.5 * (max(self._step_seconds) + evaluation_seconds)
        # Allow twice the time of the slowest save so far, because the speed of a shared disk varies.
        for_stopping = 2 * (self._save_seconds or 0) + MARGIN_SECONDS
        is_short = step < self._steps and self._ends_within(for_the_step + for_stopping)
        return Stopped.TIME_LIMIT if is_short else None

    def _is_time_to_save(self, step: int) -> bool:
        if isinstance(self._save_every, int):
            is_due = step % self._save_every == 0
        else:
            is_due = time.monotonic() - self._saved_at >= AUTO_SAVE_SECONDS
        if is_due or step == self._steps:
            return True
        # Save now if no save has been timed yet and the remaining steps may not finish before SLURM's time limit. The
        # run has to know how long a save takes, so that it can stop early enough to save before that limit.
        return self._save_seconds is None and self._ends_within(2 * max(self._step_seconds) * (self._steps - step))
