"""Time and memory limits for rendering a chat template.

A shared recipe may contain any template, and Jinja's sandbox limits neither time nor memory.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from launcher.errors import BadInput

_TICK_SECONDS = 0.1
_MOST_GROWTH = 2**31


@contextmanager
def limited_to(seconds: float, complaint: str) -> Iterator[None]:
    """Raise BadInput(complaint) if the `with` block uses over `seconds` of CPU time or 2 GiB of extra memory.

    The limits rely on a signal handler, so they are not enforced outside the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    sizes: list[int] = []

    def tick(number: int, frame: object) -> None:
        sizes.append(psutil.Process().memory_info().rss)
        if len(sizes) * _TICK_SECONDS > seconds or sizes[-1] - sizes[0] > _MOST_GROWTH:
            raise BadInput(complaint)

    before = signal.signal(signal.SIGPROF, tick)
    timer = signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, *timer)
        signal.signal(signal.SIGPROF, before or signal.SIG_DFL)
