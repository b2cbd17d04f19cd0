"""Handling the signals that ask a run to stop.

A signal is normally only recorded, and training acts on it between steps, after saving. Inside `interruptible`, where
no work can be lost, a signal raises `Stopped` at once.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import Stopped

# In rising priority: a scheduler's warnings come first, and cancellation last.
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
    """Return the highest-priority stop signal received so far, or None. A cancellation outranks a warning."""
    return max(_received, key=STOP_SIGNALS.index, default=None)


def is_urgent() -> bool:
    """Return whether Ctrl-C was pressed twice, which means to stop without saving a checkpoint."""
    return _received.count(signal.SIGINT) > 1


@contextmanager
def listening() -> Iterator[None]:
    """Record stop signals inside the block. This does nothing off the main thread, or when nested."""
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
    """Let a stop signal end the block at once, by raising `Stopped`. `step` is the last step saved in `run`."""
    global _interrupts
    try:
        _interrupts = threading.current_thread() is threading.main_thread()
        if received():
            raise _Interrupt
        yield
    except BaseException as error:
        # Some libraries wrap `_Interrupt` in another exception, so any error after a signal counts as a stop.
        if (number := received()) and not isinstance(error, Stopped):
            raise Stopped(number.name, run, step) from None
        raise
    finally:
        _interrupts = False


@contextmanager
def held_back() -> Iterator[None]:
    """Block stop signals. A child process started in the block gets them only once it enters `listening`."""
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
