"""Running a function, such as the user's reward, on rank 0 while the other ranks wait."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from launcher.errors import ShardfitError
from launcher.parallel.collectives import from_first_rank

T = TypeVar("T")


def on_first_rank(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. All ranks return its result, or raise its `ShardfitError`."""
    outcome: T | ShardfitError | None = None
    if dist.get_rank() == 0:
        try:
            outcome = function()
        except ShardfitError as error:
            outcome = error
    received: T | ShardfitError = from_first_rank(outcome)
    if isinstance(received, ShardfitError):
        raise received
    return received
