"""Taking events from the first rank to callbacks in the process that started it, through the job's store."""

import time
from collections.abc import Callable
from typing import Any

from launcher.events import Event, Notify
from launcher.parallel.signing import signed, verified

PAUSE_SECONDS = 0.003
_EVENT, _ANSWER = "event", "answer"


def send_event(store: Any, beat: Callable[[], None], event: Event) -> bool:
    """Wait for the callbacks' answer, so that a run stops at the very step at which they ask it to."""
    store.set(_EVENT, signed(event))
    while not store.check([_ANSWER]):
        beat()
        time.sleep(PAUSE_SECONDS)
    return bool(_take(store, _ANSWER))


def answer_event(store: Any, notify: Notify) -> None:
    if store.check([_EVENT]):
        store.set(_ANSWER, signed(notify(_take(store, _EVENT))))


def _take(store: Any, key: str) -> Any:
    value = verified(store.get(key))
    store.delete_key(key)
    return value
