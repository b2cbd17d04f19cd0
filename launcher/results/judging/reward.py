"""GRPO's reward: the weighted sum of the task metrics that `objective.reward` names."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

from launcher.errors import RunFailed
from launcher.recipe.metrics import REWARD
from launcher.results.generation.decoding import Reply
from launcher.results.judging.functions import FunctionMetric
from launcher.results.judging.metrics import check_questions, load_metrics
from launcher.results.judging.questions import Question
from launcher.results.judging.scores import Scores


class Reward:
    """A metric named `reward`. `weights` maps each of its metrics to a weight. Making it runs any function's file.

    A metric that does not apply to a reply adds nothing. If none applies, the reply has no reward.
    """

    name = REWARD

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._metrics = load_metrics(list(weights))
        self._weights = list(weights.values())

    def check(self, questions: Sequence[Question]) -> None:
        check_questions(self._metrics, questions)

    def check_functions(self, questions: Sequence[Question]) -> None:
        """Like `check`, for a job whose built-in metrics were checked when it was prepared."""
        check_questions([metric for metric in self._metrics if isinstance(metric, FunctionMetric)], questions)

    def score(self, questions: Sequence[Question], replies: Sequence[Reply]) -> list[float | None]:
        return self.totals(self.parts(questions, replies), questions)

    def parts(self, questions: Sequence[Question], replies: Sequence[Reply]) -> Scores:
        """Return each metric's own values, without its weight."""
        return Scores.of(self._metrics, questions, replies)

    def totals(self, parts: Scores, questions: Sequence[Question]) -> list[float | None]:
        totals: list[float | None] = []
        for index, question in enumerate(questions):
            values = zip(self._weights, parts.of_question(index).values(), strict=True)
            weighted = [weight * value for weight, value in values if value is not None]
            if not math.isfinite(sum(weighted)):
                raise RunFailed(f"the weighted sum of the rewards for {question.place} is not finite.")
            totals.append(sum(weighted) if weighted else None)
        return totals

    def set_progress(self, steps_done: int, steps: int, steps_per_epoch: int) -> None:
        """Set the `trainer_state` that functions get, for a reward that changes as the run goes on."""
        for metric in self._metrics:
            if isinstance(metric, FunctionMetric):
                metric.trainer_state = SimpleNamespace(
                    global_step=steps_done,
                    max_steps=steps,
                    epoch=steps_done / steps_per_epoch,
                    num_train_epochs=math.ceil(steps / steps_per_epoch),
                )
