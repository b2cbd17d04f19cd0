"""Handling the signals that ask a run to stop.

Normally the handler only records a signal. Training checks for it between steps, saves a checkpoint and then stops.
Code that has no work to lose runs inside `interruptible`, where a signal raises `Stopped` at once.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import Stopped

# The signals that stop a run, from the lowest priority to the highest. A job scheduler sends the first two as advance
# warnings, and the last to cancel the job.
STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_SET_PARENT_DEATH_SIGNAL = 1
_received: list[signal.Signals] = []
_interrupts = False


class _Interrupt(BaseException):
    """Raised by the signal handler. It is not an `Exception`, so a library's `except Exception` cannot catch it."""


def _note(number: int, frame: object) -> None:
    global _interrupts
    _received.append(signal.Signals(number))
    if _interrupts:
        _interrupts = False
        raise _Interrupt


def received() -> signal.Signals | None:
    """Return the highest-priority stop signal received so far, or None.

    A signal that cancels the job, such as SIGTERM, takes priority over a scheduler's advance warning, such as SIGUSR1.
    """
    return max(_received, key=STOP_SIGNALS.index, default=None)


def is_urgent() -> bool:
    """Return whether Ctrl-C was pressed twice, which means to stop without saving a checkpoint."""
    return _received.count(signal.SIGINT) > 1


@contextmanager
def listening() -> Iterator[None]:
    """Install handlers, for the duration of the block, that record stop signals for `received` to report.

    This does nothing outside the main thread, or inside another `listening` block.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _note:
        yield
        return
    is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if number != signal.SIGHUP or not is_nohup]
    before = {number: signal.signal(number, _note) for number in numbers}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is _note:
                signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


@contextmanager
def interruptible(run: Path | None = None, step: int = 0) -> Iterator[None]:
    """Make a stop signal raise `Stopped` at once inside the block.

    `run` is the run's folder and `step` is its last saved step. The error's message reports both.
    """
    global _interrupts
    try:
        _interrupts = threading.current_thread() is threading.main_thread()
        if received():
            raise _Interrupt
        yield
    except BaseException as error:
        # The signal handler raises `_Interrupt`, but some libraries catch it and raise another exception. So treat any
        # exception after a stop signal as caused by that signal.
        if (number := received()) and not isinstance(error, Stopped):
            raise Stopped(number.name, run, step) from None
        raise
    finally:
        _interrupts = False


@contextmanager
def held_back() -> Iterator[None]:
    """Mask the stop signals inside the block, so that their delivery is delayed.

    A child process started in the block inherits the mask. So a stop signal sent to the child stays pending until the
    child enters `listening`, which installs the handlers and unmasks the signals.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_from_now() -> None:
    """Ignore stop signals in a process that is about to exit, so that a late signal cannot change its exit code."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def die_with_parent() -> None:
    """Ask Linux to kill this process when its parent dies."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
