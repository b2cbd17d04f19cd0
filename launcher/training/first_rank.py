"""Running the user's code, such as a reward function, on rank 0 while the other ranks wait."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

from launcher.errors import ShardfitError
from launcher.hardware.meters import Activity
from launcher.parallel.collectives import from_first_rank
from launcher.utils.units import format_seconds

log = logging.getLogger(__name__)

T = TypeVar("T")

_BEAT_SECONDS = 0.1
_REMINDER_SECONDS = 600


def on_first_rank(function: Callable[[], T], activity: Activity) -> T:
    """Call `function` on rank 0. All ranks return its result, or raise its `ShardfitError`.

    The watchdog counts the call as progress however long it takes, because a reward may compile code or ask a judge.
    """
    outcome: T | ShardfitError | None = None
    if dist.get_rank() == 0:
        try:
            with _beating(activity):
                outcome = function()
        except ShardfitError as error:
            outcome = error
    received: T | ShardfitError = from_first_rank(outcome)
    if isinstance(received, ShardfitError):
        raise received
    return received


@contextmanager
def _beating(activity: Activity) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        started = time.monotonic()
        reminders = 0
        while not done.wait(_BEAT_SECONDS):
            activity.beat()
            if (seconds := time.monotonic() - started) > (reminders + 1) * _REMINDER_SECONDS:
                reminders += 1
                log.warning("%s has taken %s so far, and has no time limit.", activity.doing, format_seconds(seconds))

    thread = threading.Thread(target=beat, name="shardfit-beats", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
