"""Calling the user's function as a metric, with the arguments that TRL's `GRPOTrainer` gives a reward function."""

import asyncio
import copy
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from launcher.data.messages import Message
from launcher.errors import BadInput, RunFailed
from launcher.recipe.metrics import MetricSpec, file_and_function, metric_name
from launcher.results.generation.decoding import Reply
from launcher.results.generation.prompts import as_plain
from launcher.results.judging.function_files import load_function, users_traceback
from launcher.results.judging.questions import Question
from launcher.utils.units import counted

_Row = tuple[Question, Reply]
# The keywords that a function gets whatever columns the data has.
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "expected")


class FunctionMetric:
    """A function `(prompts, completions, **columns) -> list[float | None]`, which may be `async`.

    Every argument is passed by keyword. A function without `**kwargs` gets only the arguments that it names.
    """

    def __init__(self, spec: MetricSpec) -> None:
        self.name = metric_name(spec)
        # What the function gets as `trainer_state`. A metric must mean the same at every step, so by default this
        # describes a run that has finished.
        self.trainer_state: Any = SimpleNamespace(global_step=1, max_steps=1, epoch=1.0, num_train_epochs=1)
        self._function = load_function(spec) if isinstance(spec, str) else spec
        if isinstance(spec, str):
            file, function = file_and_function(spec)
            spec = f"{Path(file).expanduser().resolve()}:{function}"
        self._spec = spec

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the spec, so that another process loads the function from its file."""
        return FunctionMetric, (self._spec,)

    def check(self, questions: Sequence[Question]) -> None:
        columns = _column_names(questions)
        for name, parameter in inspect.signature(self._function).parameters.items():
            if parameter.default is not parameter.empty:
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise BadInput(f"the metric {self.name} takes `{name}` only by position, and it is passed by keyword.")
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not is_variadic and name not in (*_ALWAYS_GIVEN, *columns):
                listed = ", ".join(f"{column!r:.40}" for column in columns[:30])
                raise BadInput(
                    f"the metric {self.name} takes `{name}`, and the data has no such column. A function gets "
                    f"`prompts`, `completions` and the data's columns, which are {listed}."
                )

    def score(self, questions: Sequence[Question], replies: Sequence[Reply]) -> list[float | None]:
        rows = list(zip(questions, replies, strict=True))
        columns = _column_names(questions)
        values: dict[int, float | None] = {}
        # A function expects all its prompts in one form, so data that mixes the two forms takes two calls.
        for is_conversational in (False, True):
            indices = [index for index, row in enumerate(rows) if row[0].is_conversational == is_conversational]
            if indices:
                values.update(zip(indices, self._values([rows[index] for index in indices], columns), strict=True))
        return [values[index] for index in range(len(rows))]

    def _values(self, rows: list[_Row], columns: list[str]) -> list[float | None]:
        try:
            returned = self._call(rows, columns)
        except (Exception, SystemExit) as error:
            raise self._failure(rows, columns, error) from None
        if not isinstance(returned, list) or len(returned) != len(rows):
            found = counted(len(returned), "value") if isinstance(returned, list) else f"{returned!r:.60}"
            raise RunFailed(
                f"the metric {self.name} returned {found} for {_rows_from(rows)}. It should return a list with one "
                "number for each completion."
            )
        return [self._number(value, question) for value, (question, _) in zip(returned, rows, strict=True)]

    def _number(self, value: Any, question: Question) -> float | None:
        if value is None:
            return None
        try:
            if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        raise RunFailed(
            f"the metric {self.name} returned {value!r:.60} for {question.place}. Each value should be a finite "
            "number, or None for a row that the metric does not apply to."
        )

    def _call(self, rows: list[_Row], columns: list[str]) -> Any:
        """Call the function. If it returns an array, a tuple or a generator, return that as a list."""
        parameters = inspect.signature(self._function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments: dict[str, Any] = {name: [question.columns.get(name) for question, _ in rows] for name in columns}
        if "expected" in parameters and "expected" not in arguments:
            arguments["expected"] = [question.expected and question.expected["content"] for question, _ in rows]
        arguments["prompts"] = [_prompt(question) for question, _ in rows]
        arguments["completions"] = [_completion(question, reply) for question, reply in rows]
        arguments["completion_ids"] = [list(reply.tokens) for _, reply in rows]
        arguments = copy.deepcopy(arguments)  # The function may change them, and they are used again.
        arguments |= {"trainer_state": self.trainer_state, "log_extra": _ignore, "log_metric": _ignore}
        if not takes_all:
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        with redirect_stdout(sys.stderr):  # What the function prints must not get into the output of `--json`.
            returned = self._function(**arguments)
            if inspect.isawaitable(returned):
                returned = _wait_for(returned)
            if hasattr(returned, "tolist"):
                return returned.tolist()
            is_a_sequence = hasattr(returned, "__iter__") and not isinstance(returned, str | bytes | set | Mapping)
            return list(returned) if is_a_sequence else returned

    def _failure(self, rows: list[_Row], columns: list[str], error: BaseException) -> RunFailed:
        """Describe an exception of the function. To find the row that causes it, call it on halves of the rows."""
        while len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                try:
                    self._call(half, columns)
                except (Exception, SystemExit) as narrower:
                    if type(narrower) is type(error):
                        rows, error = half, narrower
                        break
            else:
                break
        message = f"the metric {self.name} raised an error on {_rows_from(rows)}.\n{users_traceback(error)}"
        if isinstance(error, TypeError | AttributeError) and rows[0][0].is_conversational:
            message += '\nThe prompts in this data are messages, so a reply\'s text is `completion[0]["content"]`.'
        elif isinstance(error, TypeError | AttributeError):
            message += "\nThe prompts in this data are plain text, so each completion is a string."
        return RunFailed(message)


def _column_names(questions: Sequence[Question]) -> list[str]:
    return list(dict.fromkeys(name for question in questions for name in question.columns))


def _rows_from(rows: list[_Row]) -> str:
    place = rows[0][0].place
    return place if len(rows) == 1 else f"{len(rows):,} rows, of which the first is {place}"


def _prompt(question: Question) -> str | list[Message]:
    prompt = as_plain(question.prompt)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if question.is_conversational else prompt
    return prompt if question.is_conversational else prompt[-1]["content"]


def _completion(question: Question, reply: Reply) -> str | list[Message]:
    if not question.is_conversational:
        return reply.text
    return [reply.message or {"role": "assistant", "content": reply.text}]


def _ignore(*_: Any, **__: Any) -> None:
    """Stand in for TRL's `log_extra` and `log_metric`."""


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    async def outcome() -> tuple[Any, SystemExit | None]:
        try:
            return await awaitable, None
        except SystemExit as exited:  # Left to itself, this would stop the event loop.
            return None, exited

    future = asyncio.run_coroutine_threadsafe(outcome(), _event_loop())
    try:
        result, exited = future.result()
    finally:
        future.cancel()
    if exited:
        raise exited
    return result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that runs `async` functions.

    There is only one, because an HTTP client that a function keeps between calls is tied to a loop. It has its own
    thread, because a notebook's thread is already running a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="metric functions", daemon=True).start()
    return loop
