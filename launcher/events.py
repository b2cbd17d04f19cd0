"""The events that a run passes to the callbacks of the Python API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["step", "evaluation", "save"]


@dataclass
class Event:
    """Tells a callback that a training step, an evaluation or a checkpoint save has finished.

    `metrics` holds the values recorded for this step so far, under the same names as in metrics.jsonl.
    """

    kind: Kind
    run: Path
    step: int
    steps: int
    metrics: dict[str, Any]
    # The new checkpoint's folder, if `kind` is "save".
    checkpoint: Path | None = None
    is_stop_asked: bool = False

    def stop(self) -> None:
        """End the run after this step. A checkpoint is saved, `model/` is written, and `train` returns."""
        self.is_stop_asked = True


Callback = Callable[[Event], object]
# A function that delivers an event to the user's callbacks, and returns whether the run should stop.
Notify = Callable[[Event], bool]


class Listener:
    """Calls the user's callbacks. If a callback raises, the run stops cleanly and the exception is kept in `error`."""

    def __init__(self, callbacks: Mapping[str, Callback | None]) -> None:
        self._callbacks = callbacks
        self.error: Exception | None = None

    def __call__(self, event: Event) -> bool:
        callback = self._callbacks[event.kind]
        if callback and not self.error:
            try:
                callback(event)
            except Exception as error:
                self.error = error
        return event.is_stop_asked or self.error is not None
