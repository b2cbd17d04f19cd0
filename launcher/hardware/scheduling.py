"""How Linux schedules a CPU rank's main thread beside gloo's communication threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def yielding_to_transfers(device_type: str) -> Iterator[None]:
    """Run a CPU rank under Linux's SCHED_BATCH policy, so that gloo frees its buffers promptly.

    Under the default policy, a finished collective wakes the main thread. The main thread may then preempt gloo's
    thread before gloo has freed the collective's buffer. A step's peak memory is then sometimes higher by one
    all-gathered layer.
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
    # Some sandboxes forbid changing the scheduling policy. The only cost is a slightly higher memory peak.
    with suppress(OSError):
        os.sched_setscheduler(0, policy, os.sched_param(0))
