"""A model's scores on a set of questions, and the comparison of two models' scores."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from launcher.results.generation.decoding import Reply
from launcher.results.judging.intervals import Interval, interval_of_difference, interval_of_mean
from launcher.results.judging.metrics import Metric
from launcher.results.judging.questions import Question

# A difference this small beside the scores comes from rounding, as between 0.1 + 0.2 and 0.3.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Scores:
    """For each metric's name, its value on each question. A value is None where the metric does not apply."""

    values: dict[str, list[float | None]]

    @classmethod
    def of(cls, metrics: Iterable[Metric], questions: Sequence[Question], replies: Sequence[Reply]) -> "Scores":
        return cls({metric.name: metric.score(questions, replies) for metric in metrics})

    def of_question(self, index: int) -> dict[str, float | None]:
        return {name: values[index] for name, values in self.values.items()}

    def counts(self) -> dict[str, int]:
        """Return the number of questions that each metric applies to."""
        return {name: len(values) for name, values in self._given().items()}

    def means(self) -> dict[str, float | None]:
        """Return each metric's mean over the questions that it applies to, or None if it applies to none."""
        return {name: statistics.fmean(values) if values else None for name, values in self._given().items()}

    def intervals(self) -> dict[str, Interval | None]:
        """Return the 95% confidence interval of each mean, or None if there are too few values to give one."""
        return {name: interval_of_mean(values) for name, values in self._given().items()}

    def _given(self) -> dict[str, list[float]]:
        return {name: [value for value in values if value is not None] for name, values in self.values.items()}


@dataclass(frozen=True)
class Difference:
    """How much higher one model scores than another, on the `count` questions for which both have a value."""

    mean: float | None
    # The 95% confidence interval of `mean`, or None if there are too few questions to give one.
    interval: Interval | None
    # "better" or "worse" only if the whole interval is on that side of 0.
    verdict: Literal["better", "worse", "unclear"]
    count: int


def compare(scores: Scores, baseline: Scores) -> dict[str, Difference]:
    """Compare two models question by question, for each metric. Both must have answered the same questions."""
    return {name: _difference(values, baseline.values[name]) for name, values in scores.values.items()}


def _difference(values: list[float | None], baseline: list[float | None]) -> Difference:
    ours, theirs = [], []
    for value, other in zip(values, baseline, strict=True):
        if value is not None and other is not None:
            ours.append(value)
            theirs.append(other)
    if not ours:
        return Difference(None, None, "unclear", 0)
    mean = statistics.fmean(ours) - statistics.fmean(theirs)
    interval = interval_of_difference(ours, theirs)
    noise = _ROUNDING * max(map(abs, ours))
    if interval and interval[0] > noise:
        return Difference(mean, interval, "better", len(ours))
    if interval and interval[1] < -noise:
        return Difference(mean, interval, "worse", len(ours))
    return Difference(mean, interval, "unclear", len(ours))
