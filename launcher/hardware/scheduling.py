"""How Linux schedules a CPU rank's main thread beside gloo's communication threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def yielding_to_transfers(device_type: str) -> Iterator[None]:
    """Run a CPU rank under Linux's SCHED_BATCH policy, so that gloo frees its buffers promptly.

    Under the default policy, a finished collective wakes the main thread, which may preempt gloo's thread before that
    has freed its buffer. A step's peak memory is then sometimes higher by one all-gathered layer.
    """
    changes_policy = device_type == "cpu" and hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    if changes_policy:
        _set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        if changes_policy:
            _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # Some sandboxes forbid this, which costs only a slightly higher memory peak.
        os.sched_setscheduler(0, policy, os.sched_param(0))
