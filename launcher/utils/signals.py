"""Signals that ask a run to stop. They are noted and acted on between steps, except where nothing can be lost."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import Stopped

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_SET_PARENT_DEATH_SIGNAL = 1
_received: list[signal.Signals] = []
_interrupts = False


class _Interrupt(BaseException):
    """What a signal raises. It is no Exception, which a library might take for an error of its own."""


def _note(number: int, frame: object) -> None:
    global _interrupts
    _received.append(signal.Signals(number))
    if _interrupts:
        _interrupts = False
        raise _Interrupt


def received() -> signal.Signals | None:
    """Return the signal received: the latest in `STOP_SIGNALS`, so that cancelling outranks a warning."""
    return max(_received, key=STOP_SIGNALS.index, default=None)


def is_urgent() -> bool:
    """Say whether Ctrl-C was pressed twice, which means not to wait for the save."""
    return _received.count(signal.SIGINT) > 1


@contextmanager
def listening() -> Iterator[None]:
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
    """Let a signal end this block at once, as `Stopped`. `step` is the last one saved in `run`."""
    global _interrupts
    try:
        _interrupts = threading.current_thread() is threading.main_thread()
        if received():
            raise _Interrupt
        yield
    except BaseException as error:
        # Some libraries wrap whatever is raised inside them.
        if (number := received()) and not isinstance(error, Stopped):
            raise Stopped(number.name, run, step) from None
        raise
    finally:
        _interrupts = False


@contextmanager
def held_back() -> Iterator[None]:
    """Keep stop signals from a process started in this block, until it is `listening`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_from_now() -> None:
    """Ignore signals in a process that has only to exit, and whose exit code a late one must not change."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def die_with_parent() -> None:
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
