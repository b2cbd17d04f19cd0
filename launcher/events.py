"""What a Python caller's callbacks are told of a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["step", "evaluation", "save"]


@dataclass
class Event:
    """A step, an evaluation or a save. `metrics` is that step's line of metrics.jsonl, as far as it is known."""

    kind: Kind
    run: Path
    step: int
    steps: int
    metrics: dict[str, Any]
    # The folder that a save made.
    checkpoint: Path | None = None
    is_stop_asked: bool = False

    def stop(self) -> None:
        """End the run after this step. It is saved, `model/` is written, and `train` returns."""
        self.is_stop_asked = True


Callback = Callable[[Event], object]
# Takes an event to the callbacks, and says whether to stop.
Notify = Callable[[Event], bool]


class Listener:
    """Runs the callbacks. An error in one stops the run in good order, and is kept to be raised after that."""

    def __init__(self, callbacks: Mapping[str, Callback | None]) -> None:
        self._callbacks = callbacks
        self.error: Exception | None = None

    def __call__(self, event: Event) -> bool:
        if (callback := self._callbacks[event.kind]) and not self.error:
            try:
                callback(event)
            except Exception as error:
                self.error = error
        return event.is_stop_asked or self.error is not None
