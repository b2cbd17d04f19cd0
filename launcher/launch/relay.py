"""Relaying events from rank 0 to the user's callbacks in the parent process, through the job's key-value store."""

import time
from collections.abc import Callable
from typing import Any

from launcher.events import Event, Notify
from launcher.parallel.signing import signed, verified

PAUSE_SECONDS = 0.003
_EVENT = "event"
_ANSWER = "answer"


def send_event(store: Any, beat: Callable[[], None], event: Event) -> bool:
    """Send an event from rank 0 to the user's callbacks, and return whether a callback asks to stop training.

    This blocks until the callbacks have answered, so that training can stop at exactly the step of the event.
    """
    store.set(_EVENT, signed(event))
    while not store.check([_ANSWER]):
        beat()
        time.sleep(PAUSE_SECONDS)
    return bool(_take(store, _ANSWER))


def answer_event(store: Any, notify: Notify) -> None:
    """If rank 0 has sent an event, run the user's callbacks on it and send back whether they ask to stop.

    This runs in the parent process of the ranks.
    """
    if store.check([_EVENT]):
        store.set(_ANSWER, signed(notify(_take(store, _EVENT))))


def _take(store: Any, key: str) -> Any:
    value = verified(store.get(key))
    store.delete_key(key)
    return value
