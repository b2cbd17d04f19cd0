"""Recording a run's first training loss and its evaluations, for early stopping and choosing the best step."""

from collections.abc import Mapping
from typing import Any

from launcher.recipe.scoring import Scoring
from launcher.runs.best_step import StepScores, best_step
from launcher.training.job import Job


class History:
    """Every rank keeps the same history, so all ranks save and stop at the same step."""

    def __init__(self, job: Job) -> None:
        self._patience = job.recipe.train.patience
        self._keeps_best = job.recipe.keeps_best
        self._samples_replies = job.recipe.objective.needs.samples_replies
        self.scoring: Scoring = job.scoring
        before = job.resumed.manifest if job.resumed else None
        self.first_loss = before.first_loss if before else None
        # The evaluation loss, by step.
        self.losses = dict(before.evaluations) if before else {}
        # Each task metric's mean, by the metric's name and then by step.
        self.scores: dict[str, dict[int, float | None]] = {name: {} for name in self.scoring.metrics}
        if before:
            self.scores |= {name: dict(by_step) for name, by_step in before.scores.items()}
        # The best step by `train.best_by` so far. It stays None if the run does not keep its best checkpoint.
        self.best = job.best_step

    def add_step(self, line: Mapping[str, Any]) -> None:
        """Record the loss that the run began with, if `line`, a step's line of metrics.jsonl, is the first to have it.

        GRPO's own loss says nothing about the model. The cross-entropy of its replies, `entropy`, is recorded instead.
        """
        if self._samples_replies and self.first_loss is None:
            self.first_loss = line.get("entropy")
        elif not self._samples_replies and line["step"] == 1:
            self.first_loss = line["loss"]

    def add(self, step: int, line: Mapping[str, Any]) -> None:
        """Record an evaluation. `line` holds its metrics, named as in metrics.jsonl."""
        self.losses[step] = line["eval_loss"]
        for name in self.scoring.metrics:
            self.scores[name][step] = line.get(f"eval_{name}")
        if self._keeps_best:
            self.best = best_step(self.losses, self._deciding_scores, among=(self.best or step, step))

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `train.patience` evaluations in a row have brought no better step."""
        scores = self._deciding_scores
        best = best_step(self.losses, scores)
        if self._patience is None or best is None:
            return False
        judged_steps = self.losses if scores is None else scores
        return sum(step > best for step in judged_steps) >= self._patience

    @property
    def improvement(self) -> str:
        """What a better step has, for messages: "lower loss", or for example "higher exact_match"."""
        return f"higher {self.scoring.best_metric}" if self.scoring.best_metric else "lower loss"

    def describe_best(self) -> str:
        """Say why the step `self.best` is the run's result."""
        assert self.best
        scores = self._deciding_scores
        is_best_of_all = self.best == best_step(self.losses, scores)
        among = "" if is_best_of_all else " of those whose checkpoints were kept"
        if scores is None:
            return f"which has the least evaluation loss{among}: {self.losses[self.best]:.4f}"
        if is_best_of_all and len(scores) < len(self.losses):
            among = " of those that measured it"
        is_tied = list(scores.values()).count(scores[self.best]) > 1
        is_settled_by_loss = is_tied and is_best_of_all and not self._samples_replies
        tie = ", and the least evaluation loss of the steps that tie" if is_settled_by_loss else ""
        return f"which has the highest {self.scoring.best_metric}{among}, {scores[self.best]:.4f}{tie}"

    @property
    def _deciding_scores(self) -> StepScores | None:
        """The scores of the task metric that picks the best step, or None if the evaluation loss picks it."""
        return self.scores[self.scoring.best_metric] if self.scoring.best_metric else None
