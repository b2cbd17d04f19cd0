"""Evaluating the held-out data during a run: when it is due, how long it takes, and what it measures."""

import logging
import time

from launcher.data.batches import SequenceSet
from launcher.errors import RunFailed
from launcher.recipe.metrics import REWARD
from launcher.training.job import Job
from launcher.training.task_metrics import TaskMetrics
from launcher.training.trainer import Trainer
from launcher.utils import signals

log = logging.getLogger(__name__)


class HeldOutEvaluator:
    """Evaluates the model on the held-out data at the steps that the recipe asks for.

    It does nothing if the run has no held-out data (`held_out` is None). `task_metrics` is None if the run measures
    only the loss.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        held_out: SequenceSet | None,
        task_metrics: TaskMetrics | None,
        steps_per_epoch: int,
    ) -> None:
        self._task_metrics = task_metrics
        self._job = job
        self._trainer = trainer
        self._held_out = held_out
        self._steps_per_epoch = steps_per_epoch
        # The expected duration of one evaluation. It lets the job stop in time if the next evaluation would overrun
        # SLURM's time limit.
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
        """Estimate the duration of an evaluation, if there is no measurement or estimate yet.

        `seconds_per_sequence` is the training time of one sequence. Evaluating a sequence is assumed to take half as
        long. Generating the replies for task metrics is assumed to take as long as the plan says.
        """
        if self._held_out and not self._seconds:
            sampling = self._job.plan.sampling
            self._seconds = 0 if self._job.recipe.measures_reward else seconds_per_sequence / 2 * len(self._held_out)
            self._seconds += (sampling.evaluation_seconds or sampling.seconds) if sampling else 0

    def seconds_at(self, step: int) -> float:
        """Return the expected seconds of the evaluation after `step`, or 0 if no evaluation is due then."""
        return self._seconds if self.is_due(step) else 0

    def generates_at(self, step: int) -> bool:
        return bool(self._task_metrics) and self.is_due(step)

    def baseline(self) -> dict[str, float]:
        """Evaluate the model before any training. Returns {} if the run is resumed or has no held-out data."""
        if not self._held_out or self._job.steps_done:
            return {}
        with signals.interruptible(self._job.folder.path):
            return self.evaluate(0)

    def evaluate(self, step: int) -> dict[str, float]:
        """Evaluate on the held-out data, and return the loss and other metrics under names that begin with `eval_`."""
        assert self._held_out
        activity = self._trainer.engine.setup.activity
        when = f"after step {step}" if step else "before training"
        activity.beat(f"evaluation {when}")
        started = time.perf_counter()
        measures_reward = self._job.recipe.measures_reward
        means = {} if measures_reward else self._losses(step, when)
        if self._task_metrics:
            means |= self._task_metrics.measure(step, self._trainer)
        if measures_reward:
            if REWARD not in means:
                raise RunFailed("the reward gave None for every held-out reply. Hold out rows that it applies to.")
            # GRPO minimises minus the reward, so that figure stands in wherever a lower loss means a better step.
            means["loss"] = -means[REWARD]

        # Discard the compute time measured so far, so that the evaluation is not counted in the next training step.
        activity.take_busy_seconds()
        self._seconds = time.perf_counter() - started
        return {f"eval_{name}": mean for name, mean in means.items()}

    def _losses(self, step: int, when: str) -> dict[str, float]:
        assert self._held_out
        means = self._trainer.evaluate(step, self._held_out)
        remarks = self._trainer.objective.remarks(means)
        for name, mean in means.items():
            if name.startswith("loss/"):
                remarks.append(f"{name.removeprefix('loss/')} {mean:.4f}")
        log.info("Evaluation loss %s: %s", when, "; ".join([f"{means['loss']:.4f}", *remarks]))
        return means
