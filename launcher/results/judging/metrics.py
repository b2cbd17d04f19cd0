"""Task metrics, each of which gives every reply a value. Higher is better."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from launcher.errors import BadInput
from launcher.recipe.metrics import MetricSpec, is_code, metric_name
from launcher.results.generation.decoding import Reply
from launcher.results.judging.answers import answer_in, answer_of
from launcher.results.judging.call_formats import Call
from launcher.results.judging.functions import FunctionMetric
from launcher.results.judging.json_values import is_same_value, json_in
from launcher.results.judging.numeric import Number, final_number
from launcher.results.judging.questions import Question
from launcher.results.judging.texts import contains_text, is_same_text
from launcher.results.judging.tool_calls import expected_calls, makes_calls

log = logging.getLogger(__name__)

Target = TypeVar("Target")


class Metric(Protocol):
    name: str

    def check(self, questions: Sequence[Question]) -> None:
        """Raise BadInput if this metric cannot score replies to these questions."""

    def score(self, questions: Sequence[Question], replies: Sequence[Reply]) -> list[float | None]:
        """Return a value for each reply. None means that the metric does not apply to the question."""


def load_metrics(specs: Iterable[MetricSpec]) -> list[Metric]:
    """Return the metric for each of `specs`. For `file.py:function`, this runs the file."""
    named: dict[str, MetricSpec] = {}
    for spec in [specs] if isinstance(specs, str) or callable(specs) else specs:
        name = metric_name(spec)
        if name == "loss":
            raise BadInput("a metric cannot be named `loss`, under which the model's loss is reported. Rename it.")
        if named.setdefault(name, spec) != spec:
            raise BadInput(f"two metrics are named {name}, so their scores could not be told apart. Rename one.")
    return [FunctionMetric(spec) if is_code(spec) else _BUILT_IN[name]() for name, spec in named.items()]


def check_questions(metrics: Iterable[Metric], questions: Sequence[Question]) -> None:
    """Raise BadInput if a metric cannot score replies to these questions. Call this before generating any."""
    for metric in metrics:
        metric.check(questions)


class _BuiltIn(Generic[Target]):
    """A metric that gives a right reply 1 and a wrong reply 0."""

    name: str
    # What a row must have for the metric to apply to it.
    needs = "an expected answer"

    @abstractmethod
    def targets(self, question: Question) -> list[Target]:
        """List what a right reply may match. The list is empty if the metric does not apply to the question."""

    @abstractmethod
    def matches(self, reply: Reply, target: Target) -> bool: ...

    def check(self, questions: Sequence[Question]) -> None:
        for question in questions:
            if question.ambiguity:
                raise BadInput(f"the metric {self.name} cannot score {question.place}. {question.ambiguity}")
        skipped = [question for question in questions if not self.targets(question)]
        if not skipped:
            return
        first = skipped[0]
        if len(skipped) < len(questions):
            counts = f"{len(skipped):,} of {len(questions):,} rows"
            log.warning("%s leaves out %s, which lack %s; the first is %s.", self.name, counts, self.needs, first.place)
            return
        if first.expected:
            found = f"expects {first.expected['content']!r:.60}. Choose another metric, or if"
        else:
            found = f"has the columns {', '.join(f'{name!r:.40}' for name in list(first.columns)[:30])}. If"
        raise BadInput(
            f"the metric {self.name} needs {self.needs}, and no row has one. {first.place} {found} another column "
            "holds the answer, add data.columns.completion=<column>."
        )

    def score(self, questions: Sequence[Question], replies: Sequence[Reply]) -> list[float | None]:
        values: list[float | None] = []
        for question, reply in zip(questions, replies, strict=True):
            targets = self.targets(question)
            values.append(float(any(self.matches(reply, target) for target in targets)) if targets else None)
        return values


def _expected_answers(question: Question) -> list[str]:
    """List the texts of a question's right answers, without any reasoning."""
    texts = question.alternatives or ([question.expected["content"]] if question.expected else [])
    return [answer for text in texts if (answer := answer_in(text))]


class _ExactMatch(_BuiltIn[str]):
    name = "exact_match"

    def targets(self, question: Question) -> list[str]:
        return _expected_answers(question)

    def matches(self, reply: Reply, target: str) -> bool:
        return is_same_text(answer_of(reply), target)


class _Contains(_ExactMatch):
    name = "contains"

    def matches(self, reply: Reply, target: str) -> bool:
        return contains_text(answer_of(reply), target)


class _Number(_BuiltIn[Number]):
    name = "number"
    needs = "an expected answer with a number"

    def targets(self, question: Question) -> list[Number]:
        return [number for answer in _expected_answers(question) if (number := final_number(answer))]

    def matches(self, reply: Reply, target: Number) -> bool:
        number = final_number(answer_of(reply))
        return number is not None and number.equals(target)


class _Json(_BuiltIn[Any]):
    name = "json"
    needs = "an expected answer that is JSON"
    # The target of a row that expects no particular reply.
    _ANY_OBJECT_OR_LIST = object()

    def targets(self, question: Question) -> list[Any]:
        if not question.expected:
            return [self._ANY_OBJECT_OR_LIST]
        targets = []
        with suppress(ValueError):
            targets.append(json_in(answer_in(question.expected["content"])))
        # A list such as [1, 2] is itself the expected value. Only texts that hold an object or a list are alternatives.
        for text in question.alternatives:
            with suppress(ValueError):
                if isinstance(value := json_in(text), dict | list):
                    targets.append(value)
        return targets

    def matches(self, reply: Reply, target: Any) -> bool:
        try:
            value = json_in(answer_of(reply))
        except ValueError:
            return False
        return isinstance(value, dict | list) if target is self._ANY_OBJECT_OR_LIST else is_same_value(value, target)


class _ToolCall(_BuiltIn[list[Call]]):
    name = "tool_call"
    needs = "an expected reply"

    def check(self, questions: Sequence[Question]) -> None:
        super().check(questions)
        has_tools = any(getattr(question.prompt, "tools", None) for question in questions)
        if not has_tools and not any(calls for question in questions for calls in self.targets(question)):
            raise BadInput(
                "the metric tool_call needs rows with tools, and no row offers or calls one. The first is "
                f"{questions[0].place}. Choose another metric."
            )

    def targets(self, question: Question) -> list[list[Call]]:
        try:
            return [expected_calls(question.expected)] if question.expected else []
        except ValueError as error:
            raise BadInput(f"{question.place}: the tool call in its reply cannot be read: {error}.") from None

    def matches(self, reply: Reply, target: list[Call]) -> bool:
        return makes_calls(reply, target)


_BUILT_IN: dict[str, type[_BuiltIn[Any]]] = {
    metric.name: metric for metric in (_ExactMatch, _Contains, _Number, _Json, _ToolCall)
}
