"""The errors that users see, each with its exit code."""

import difflib
import re
import shlex
import traceback
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from launcher.utils.units import counted, format_bytes, format_cost, format_estimate, format_seconds

RefusalCode = Literal["devices", "duplicate-job", "unsupported", "idle-gpu", "replicates", "does-not-fit"]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ShardfitError(Exception):
    """An error that is shown to the user as a message alone, without a traceback."""

    exit_code = 1
    heading = "Failed"
    # Whether one of the job's ranks has already printed this error.
    is_delivered = False
    # Whether this error wraps an unexpected exception. If so, the message includes that exception's traceback.
    is_crash = False

    def describe(self) -> str:
        return printable(f"{self.heading}: {self}")

    def as_json(self) -> dict[str, Any]:
        return {"version": 1, "ok": False, "error": str(self), "refusal": None}


class RunFailed(ShardfitError):
    """A run started and could not finish."""

    @classmethod
    def from_crash(cls, who: str, cause: BaseException) -> "RunFailed":
        """Wrap an unexpected exception and its traceback. `who` names the process that crashed."""
        error = cls(f"{who} stopped with an error.\n{''.join(traceback.format_exception(cause)).rstrip()}")
        error.is_crash = True
        return error


class Stopped(ShardfitError):
    """The run was asked to stop. `cause` is a signal's name or `TIME_LIMIT`, and `step` is the last step saved."""

    exit_code = 75
    heading = "Stopped"
    TIME_LIMIT = "the time limit"

    def __init__(self, cause: str, run: Path | None = None, step: int = 0, has_advanced: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.run = run
        self.step = step
        self.has_advanced = has_advanced
        self.progress = f"Step {step} is saved in {run}." if step else "Training had not begun."
        self.outlook = "Run the same command to go on."

    def __str__(self) -> str:
        preposition = "ahead of" if self.cause == self.TIME_LIMIT else "by"
        return f"{preposition} {self.cause}. {self.progress} {self.outlook}"

    def describe(self) -> str:
        return f"{self.heading} {self}"

    def as_json(self) -> dict[str, Any]:
        stop = {"cause": self.cause, "step": self.step}
        return super().as_json() | {"error": self.describe(), "run": self.run and str(self.run), "stopped": stop}


class BadInput(ShardfitError):
    """A recipe, flag or file is wrong."""

    exit_code = 2
    heading = "Error"


@dataclass(frozen=True)
class Fix:
    """Suggested recipe overrides and flags that are predicted to make a rejected job fit in memory."""

    overrides: tuple[str, ...]
    flags: tuple[str, ...]
    changes_result: bool
    # The highest peak memory that is predicted for any device once this fix is applied. `peak_bytes` leaves out
    # overhead such as the CUDA context, and `needed_bytes` includes it.
    peak_bytes: int
    needed_bytes: int
    # If this fix shortens `data.max_length`, the number of training examples that would be truncated or dropped.
    examples_cut: int | None = None
    # The job's estimated speed once this fix is applied. The totals are None if the number of steps is unknown, and the
    # cost is also None without a price.
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    total_seconds: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None

    @property
    def words(self) -> str:
        return shlex.join([*self.overrides, *self.flags])

    def describe(self) -> str:
        """Describe the job with this fix applied: its memory, its effect on the result, and its time."""
        if self.examples_cut:
            effect = f"cuts or drops {counted(self.examples_cut, 'example')}"
        else:
            effect = "changes the result" if self.changes_result else "same result"
        text = f"{format_bytes(self.needed_bytes):>9} each, {effect}"
        if self.step_seconds and self.tokens_per_second:
            text += f"; about {format_seconds(self.step_seconds)} a step"
            text += f", {format_estimate(self.tokens_per_second)} tokens/s"
        if self.total_seconds:
            text += f", {format_seconds(self.total_seconds)} in all"
        if self.cost is not None:
            text += f", costs {format_cost(self.cost)}"
        return text


class Refusal(ShardfitError):
    """A job's recipe and files are valid, but shardfit will not start it, because it would not work on this hardware.

    For example, the job may be predicted to run out of GPU memory.
    """

    exit_code = 3

    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.heading = f"Refused ({code})"
        self.fixes: tuple[Fix, ...] = ()
        # If the job was refused for lack of memory, the plan that came nearest to fitting.
        self.plan: Any = None

    def precedence(self) -> int:
        """Return this error's sort key, which is the position of its `code` in `RefusalCode`.

        If a job is rejected for several reasons, the user is shown only the error with the lowest key.
        """
        return get_args(RefusalCode).index(self.code)

    def __str__(self) -> str:
        return self.message

    def describe(self) -> str:
        lines = [super().describe()]
        width = max((len(fix.words) for fix in self.fixes), default=0)
        for fix in self.fixes:
            lead = "These fit:" if fix is self.fixes[0] else ""
            lines.append(f"  {lead:<10}  {fix.words:<{width}}  {fix.describe()}")
        return printable("\n".join(lines))

    def as_json(self) -> dict[str, Any]:
        refusal = {"code": self.code, "message": self.message, "fixes": [asdict(fix) for fix in self.fixes]}
        return (self.plan.as_json() if self.plan else {"version": 1}) | {"ok": False, "refusal": refusal}


def did_you_mean(written: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid spelling, or lists all valid spellings if none is close."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(written, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def printable(text: str) -> str:
    """Escape control characters, so that text quoted from a file is safe to print on a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its class name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
