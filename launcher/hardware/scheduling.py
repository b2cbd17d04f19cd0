"""How the kernel schedules a CPU rank beside its own gloo threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def yielding_to_transfers(device_type: str) -> Iterator[None]:
    """Keep a rank that a finished transfer wakes from pushing that thread aside, before it has freed its buffer.

    Linux's batch policy never does so. Without it, a step's peak is at times a gathered layer higher.
    """
    is_usual = device_type == "cpu" and hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    if is_usual:
        _set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        if is_usual:
            _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # Some sandboxes forbid it, and only that margin of memory depends on it.
        os.sched_setscheduler(0, policy, os.sched_param(0))
