"""When to save and when to stop. Any rank may have a reason, and all act on it after the same step."""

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

# For ending the ranks and requeueing the job.
MARGIN_SECONDS = 20
# The later ones outrank the earlier.
_CAUSES = (None, Stopped.TIME_LIMIT, *(number.name for number in signals.STOP_SIGNALS))
# Says whether the job's time limit comes within so many seconds.
EndsWithin = Callable[[float], bool]


@dataclass(frozen=True)
class SaveDecision:
    saves: bool
    stop_cause: str | None


def agreed_stop(own_cause: str | None) -> str | None:
    """Give every rank the same cause to stop, if any has one or has had a signal."""
    return _agreed(own_cause, False).stop_cause


def _agreed(cause: str | None, saves: bool) -> SaveDecision:
    number = signals.received()
    votes = torch.tensor([_CAUSES.index(number.name if number else cause), saves])
    dist.all_reduce(votes, dist.ReduceOp.MAX)
    return SaveDecision(bool(votes.any()), _CAUSES[int(votes[0])])


class SavePolicy:
    def __init__(self, save_every: int | str, steps: int, ends_within: EndsWithin) -> None:
        self._save_every, self._steps, self._ends_within = save_every, steps, ends_within
        self._step_seconds: deque[float] = deque(maxlen=20)
        self._save_seconds: float | None = None
        self._saved_at = time.monotonic()

    def after_step(self, step: int, seconds: float, evaluation_seconds: float, must_save: bool) -> SaveDecision:
        """Agree on whether to save and to stop. `evaluation_seconds` is what the next step's evaluation should take."""
        self._step_seconds.append(seconds)
        if dist.get_rank() > 0:
            return _agreed(None, False)
        return _agreed(self._time_cause(step, evaluation_seconds), must_save or self._is_time_to_save(step))

    @contextmanager
    def timing_save(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._save_seconds = max(self._saved_at - started, self._save_seconds or 0)

    def has_time_for_the_model(self) -> bool:
        """Say whether there is time for one rank to write the model, half a checkpoint's size or less."""
        seconds = (self._save_seconds or 0) * dist.get_world_size() / 2
        is_short = torch.tensor(
            [dist.get_rank() == 0 and self._ends_within(seconds + MARGIN_SECONDS / 2)], dtype=torch.int64
        )
        dist.all_reduce(is_short)
        return not is_short

    def _time_cause(self, step: int, evaluation_seconds: float) -> str | None:
        """Say whether the time limit is too near for another step. Room is kept for two saves, as disks can be slow."""
        needed = 2 * (self._save_seconds or 0) + MARGIN_SECONDS
        is_short = step < self._steps and self._ends_within(
            1.5 * (max(self._step_seconds) + evaluation_seconds) + needed
        )
        return Stopped.TIME_LIMIT if is_short else None

    def _is_time_to_save(self, step: int) -> bool:
        if isinstance(self._save_every, int):
            is_due = step % self._save_every == 0
        else:
            is_due = time.monotonic() - self._saved_at >= AUTO_SAVE_SECONDS
        if is_due or step == self._steps:
            return True
        # A run that may meet its time limit has to learn how long a save takes.
        return self._save_seconds is None and self._ends_within(2 * max(self._step_seconds) * (self._steps - step))
