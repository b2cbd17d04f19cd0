"""Relaying events from rank 0 to the Python caller's callbacks in the launcher, through the job's store."""

import time
from collections.abc import Callable
from typing import Any

from launcher.events import Event, Notify
from launcher.parallel.signing import signed, verified

PAUSE_SECONDS = 0.003
_EVENT = "event"
_ANSWER = "answer"


def send_event(store: Any, beat: Callable[[], None], event: Event) -> bool:
    """Send an event from rank 0, and return whether a callback asks to stop.

    Waiting for the answer lets the run stop at exactly that step.
    """
    store.set(_EVENT, signed(event))
    while not store.check([_ANSWER]):
        beat()
        time.sleep(PAUSE_SECONDS)
    return bool(_take(store, _ANSWER))


def answer_event(store: Any, notify: Notify) -> None:
    """In the launcher, run the callbacks on a pending event, if there is one, and send back their answer."""
    if store.check([_EVENT]):
        store.set(_ANSWER, signed(notify(_take(store, _EVENT))))


def _take(store: Any, key: str) -> Any:
    value = verified(store.get(key))
    store.delete_key(key)
    return value
