"""Printing log messages and progress bars on standard error."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from types import TracebackType
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from launcher.errors import ShardfitError, printable
from launcher.utils.units import format_bytes

log = logging.getLogger(__name__)


class _SafeStderr:
    """A wrapper of standard error that ignores failed writes.

    If the output is piped to `tee`, Ctrl-C kills `tee` at once. The broken pipe must not stop the run from saving a
    checkpoint.
    """

    def write(self, text: str) -> int:
        with suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def print_error(error: ShardfitError) -> None:
    _SafeStderr().write(f"{error.describe()}\n")


@cache
def _console() -> Console:
    return Console(file=cast(TextIO, _SafeStderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        _console().print(
            f"{'Warning: ' if is_warning else ''}{printable(record.getMessage())}",
            style="yellow" if is_warning else None,
        )


def show_messages(enabled: bool = True) -> None:
    """Print shardfit's log messages, unless the calling program has already attached a handler to shardfit's logger."""
    # The fla (flash-linear-attention) package gives this warning when it is imported on a machine without a GPU. Hide
    # the warning, since fla is never called on such a machine.
    warnings.filterwarnings("ignore", "Triton is not supported on current platform")
    logger = logging.getLogger("launcher")
    if not logger.handlers:
        logger.addHandler(_Handler() if enabled else logging.NullHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


@contextmanager
def silenced() -> Iterator[None]:
    """Hide all log messages except errors for the duration of the `with` block.

    This is for internal work whose warnings would confuse the user, such as trying out alternative plans.
    """
    logger = logging.getLogger("launcher")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class Counting:
    """Shows the progress of a long task.

    On a terminal, a progress bar appears after 1 s. Otherwise a line is logged after 10 s, and then every 30 s.
    """

    def __init__(self, what: str, total: int | None) -> None:
        self._what = what
        self._total = total
        self._done = 0
        self._is_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._next_shown = time.monotonic() + (1 if self._is_terminal else 10)
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar:
            self._bar.stop()

    def add(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if now < self._next_shown:
            return
        self._next_shown = now + (0.2 if self._is_terminal else 30)
        if not self._is_terminal:
            log.info("%s: %s%s", self._what, f"{self._done:,}", f" of {self._total:,}" if self._total else "")
            return
        if not self._bar:
            columns = (TextColumn(self._what), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
            self._bar = Progress(
                *columns, console=_console(), auto_refresh=False, transient=True, redirect_stderr=False
            )
            self._task = self._bar.add_task("", total=self._total)
            self._bar.start()
        self._bar.update(self._task, completed=self._done, refresh=True)


class StepProgress:
    """Shows the progress of training: a bar on a terminal, or else a log line for each step."""

    def __init__(self, steps: int, done: int, visible: bool) -> None:
        self._steps = steps
        self._done = done
        self._visible = visible
        self._step_seconds: float | None = None
        self._bar = None
        if visible and sys.stderr.isatty():
            columns = (MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=_console(), refresh_per_second=2, redirect_stderr=False)
            self._task = self._bar.add_task("first step", total=steps, completed=done)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, step: int, figures: str, seconds: float, peak_bytes: int) -> None:
        # The first step is slowed by warm-up, so the running mean of step times restarts at the second step.
        previous = self._step_seconds if self._step_seconds and step > self._done + 2 else seconds
        self._step_seconds = 0.8 * previous + 0.2 * seconds
        left = timedelta(seconds=round(self._step_seconds * (self._steps - step)))
        text = f"{figures}  {format_bytes(peak_bytes)}  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        elif self._visible:
            log.info("step %d/%d  %s", step, self._steps, text)
