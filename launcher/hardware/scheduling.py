"""How Linux schedules a CPU rank's main thread beside gloo's communication threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def yielding_to_transfers(device_type: str) -> Iterator[None]:
    """Run a CPU rank under Linux's SCHED_BATCH policy, so that gloo frees its buffers promptly.

    A finished collective wakes the main thread. Under the default policy, the main thread may preempt gloo's thread
    before gloo has freed the collective's buffer, which can raise a step's peak memory by one layer's all-gathered
    weights. Under SCHED_BATCH, a thread that wakes does not preempt the running thread.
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
    # Some sandboxes forbid changing the scheduling policy. Training still works, but gloo may free its buffers later,
    # which slightly raises peak memory.
    with suppress(OSError):
        os.sched_setscheduler(0, policy, os.sched_param(0))
