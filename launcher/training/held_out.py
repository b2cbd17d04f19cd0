"""Evaluating the held-out data during a run: when it is due, how long it takes, and what it measures."""

import logging
import time

from launcher.data.batches import SequenceSet
from launcher.training.job import Job
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)


class HeldOutEvaluator:
    """Evaluates `held_out` on the run's schedule. Without held-out data, no evaluation is ever due."""

    def __init__(self, job: Job, trainer: Trainer, held_out: SequenceSet | None, steps_per_epoch: int) -> None:
        self._job = job
        self._trainer = trainer
        self._held_out = held_out
        self._steps_per_epoch = steps_per_epoch
        # How long an evaluation takes, so that a job does not start one which SLURM's time limit would cut off.
        self._seconds = 0.0

    def is_due(self, step: int) -> bool:
        if not self._held_out:
            return False
        if step == self._job.steps:
            return True
        train = self._job.recipe.train
        if train.eval_every != "auto":
            return step % train.eval_every == 0
        evaluations_before = (step - 1) * train.evals_per_epoch // self._steps_per_epoch
        return step * train.evals_per_epoch // self._steps_per_epoch > evaluations_before

    def estimate_duration(self, seconds_per_sequence: float) -> None:
        """Until an evaluation has been timed, assume that it takes half as long as training on as many sequences."""
        if self._held_out and not self._seconds:
            self._seconds = seconds_per_sequence / 2 * len(self._held_out)

    def seconds_at(self, step: int) -> float:
        """Return how long the evaluation after a step will take, which is zero if none is due."""
        return self._seconds if self.is_due(step) else 0

    def baseline(self) -> dict[str, float]:
        """Evaluate the model before its first step. Returns {} for a resumed run, or without held-out data."""
        return self.evaluate(0) if self._held_out and not self._job.steps_done else {}

    def evaluate(self, step: int) -> dict[str, float]:
        """Return the loss and the objective's metrics, each with `eval_` before its name."""
        assert self._held_out
        activity = self._trainer.engine.setup.activity
        when = f"after step {step}" if step else "before training"
        activity.beat(f"evaluation {when}")
        started = time.perf_counter()
        means = self._trainer.evaluate(step, self._held_out)
        activity.take_busy_seconds()  # This does not count as the next step's time.
        self._seconds = time.perf_counter() - started

        remarks = self._trainer.objective.remarks(means)
        for name, mean in means.items():
            if name.startswith("loss/"):
                remarks.append(f"{name.removeprefix('loss/')} {mean:.4f}")
        log.info("Evaluation loss %s: %s", when, "; ".join([f"{means['loss']:.4f}", *remarks]))
        return {f"eval_{name}": mean for name, mean in means.items()}
