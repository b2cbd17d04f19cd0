"""The loop over a run's steps: train, evaluate if it is time to, write the metrics, and save or stop."""

import logging
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launcher.data.batches import Batch
from launcher.engines.optim.schedule import learning_rate
from launcher.errors import Stopped
from launcher.events import Event, Kind, Notify
from launcher.hardware.devices import Hardware
from launcher.hardware.meters import MemoryMeter
from launcher.parallel.collectives import from_first_rank
from launcher.recipe.saved import flat_settings
from launcher.reporting.trackers import TrackedRun, tracking
from launcher.training.batch_source import BatchSource
from launcher.training.checks.audit import INTERVAL, Auditor
from launcher.training.held_out import HeldOutEvaluator
from launcher.training.history import History
from launcher.training.job import Job
from launcher.training.profiling import profiling_if_due
from launcher.training.save_policy import EndsWithin, SavePolicy
from launcher.training.saving import Saver
from launcher.training.trainer import StepResult, Trainer
from launcher.training.utilisation import Utilisation
from launcher.utils.terminal import StepProgress
from launcher.utils.units import counted

log = logging.getLogger(__name__)

# The metrics of one step, which are written as one line of metrics.jsonl.
Metrics = dict[str, Any]


class TrainingLoop:
    """Runs a job's remaining training steps.

    Every rank runs this loop, and all ranks save and stop at the same step.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        batches: BatchSource,
        evaluator: HeldOutEvaluator,
        auditor: Auditor,
        hardware: Hardware,
        ends_within: EndsWithin,
        notify: Notify | None,
    ) -> None:
        self._job = job
        self._trainer = trainer
        self._batches = batches
        self._auditor = auditor
        self._notify = notify
        self._activity = trainer.engine.setup.activity
        self._evaluator = evaluator
        self._policy = SavePolicy(job.recipe.output.save_every, job.steps, ends_within)
        self._utilisation = Utilisation(job, hardware.devices)
        self._has_callback_asked_to_stop = False
        self.steps_done = job.steps_done
        self.history = History(job)
        self.saver = Saver(job, batches, self.history)

    def run(self, memory: MemoryMeter) -> None:
        job = self._job
        is_first_rank = dist.get_rank() == 0
        trackers = job.recipe.output.trackers if is_first_rank else []
        tracked = TrackedRun(job.folder.path, job.identity, flat_settings(job.recipe), job.steps_done)
        with (
            tracking(trackers, tracked, self._activity.beat) as track,
            StepProgress(job.steps, job.steps_done, visible=is_first_rank) as progress,
            self._trainer.running(),
        ):
            baseline = self._evaluator.baseline()
            if baseline and is_first_rank:
                track({"step": 0} | baseline)

            while self.steps_done < job.steps and not self._is_over:
                step = self.steps_done + 1
                batch = self._batches.next_batch()
                line = self._batches.completed(self._train(step, batch))
                self.history.add_step(line)
                progress.show(step, _headline(line), line["seconds"], memory.peak_bytes())
                self._call_back("step", line)

                self._evaluator.estimate_duration(seconds_per_sequence=line["seconds"] / max(1, len(batch)))
                if self._evaluator.is_due(step):
                    line |= self._evaluator.evaluate(step)
                    self.history.add(step, line)
                    self._call_back("evaluation", line)

                # Generating takes long, and a user's metric may fail. So the work before that is saved first.
                is_at_risk = self._evaluator.generates_at(step + 1) and self._policy.has_much_unsaved()
                must_save = self._is_over or step == self.history.best or is_at_risk
                step_seconds = self._batches.seconds_of_next_step(line["seconds"])
                decision = self._policy.after_step(step, step_seconds, self._evaluator.seconds_at(step + 1), must_save)
                if is_first_rank:
                    before = {f"base_{name}": value for name, value in baseline.items()} if step == 1 else {}
                    job.folder.add_metrics(line | before, is_durable=decision.saves)
                    track(line)
                if decision.saves:
                    self._save(step, line)
                self.steps_done = step
                self._stop_if_due(decision.stop_cause)

    @property
    def is_cut_short(self) -> bool:
        """Whether a callback stopped the run before it was finished.

        Running the same command again resumes such a run.
        """
        has_steps_left = self.steps_done < self._job.steps and not self.history.is_out_of_patience
        return self._has_callback_asked_to_stop and has_steps_left

    def explain_end(self) -> None:
        """Tell the user why the run ended early, if it did, and which step's weights were chosen as the final model."""
        job = self._job
        if self.steps_done < job.steps:
            if self.is_cut_short:
                cause = "a callback asked for it"
            else:
                evaluations = counted(job.recipe.train.patience or 0, "evaluation")
                cause = f"{evaluations} in a row brought no {self.history.improvement}"
            log.info("Stopped early, after step %d of %d: %s.", self.steps_done, job.steps, cause)
        if self.history.best:
            log.info("The result is step %d, %s.", self.history.best, self.history.describe_best())
        elif job.recipe.keeps_best and (metric := job.scoring.best_metric):
            log.warning("no checkpoint has a value of %s, so the result is the last step.", metric)

    @property
    def _is_over(self) -> bool:
        return self._has_callback_asked_to_stop or self.history.is_out_of_patience

    def _train(self, step: int, batch: Batch) -> Metrics:
        """Take one optimizer step, and return its metrics.

        On some steps, also check that each rank holds only its share of the weights, and that the ranks processed each
        token of the batch exactly once.
        """
        job = self._job
        sequences = self._batches.sequences
        self._activity.beat(f"step {step}")
        with profiling_if_due(job, step):
            started = time.perf_counter()
            rate = learning_rate(job.recipe, step, job.steps)
            result = self._trainer.train(step, sequences, batch, rate, self._batches.peek(), self._batches.check())
            busy_seconds = self._activity.take_busy_seconds()
            seconds = time.perf_counter() - started
        self._auditor.count_step(seconds, busy_seconds)
        if step in (job.steps_done + 1, job.steps) or step % INTERVAL == 0:
            self._auditor.check(step, sequences, batch)
        return _metrics(step, result, rate, seconds, mfu=self._utilisation.of_step(sequences, batch, seconds))

    def _save(self, step: int, line: Metrics) -> None:
        with self._policy.timing_save():
            self.saver.save_checkpoint(step, self._trainer)
        self._call_back("save", line, self._job.folder.checkpoints.of_step(step))

    def _stop_if_due(self, cause: str | None) -> None:
        """Raise `Stopped` if the ranks have agreed to stop.

        `cause` is their reason: a signal's name, or `Stopped.TIME_LIMIT`. It is None if they agreed to continue. After
        the last step, also raise `Stopped` if too little time is left to write the final model.
        """
        has_ended = self.steps_done == self._job.steps or self._is_over
        is_too_late_for_the_result = has_ended and not self._policy.has_time_for_the_model()
        if cause or is_too_late_for_the_result:
            self._trainer.engine.close()
            raise Stopped(cause or Stopped.TIME_LIMIT, self._job.folder.path, self.steps_done, has_advanced=True)

    def _call_back(self, kind: Kind, line: Metrics, checkpoint: Path | None = None) -> None:
        """Run the user's callbacks on rank 0, and broadcast to all ranks whether a callback asked to stop training."""
        if self._notify:
            event = Event(kind, self._job.folder.path, line["step"], self._job.steps, dict(line), checkpoint)
            self._has_callback_asked_to_stop |= from_first_rank(dist.get_rank() == 0 and self._notify(event))


def _headline(line: Metrics) -> str:
    """Return the figures of a step that the progress bar shows."""
    if "replies" not in line:
        return f"loss {line['loss']:.4f}  {line['tokens'] / line['seconds']:,.0f} tokens/s  MFU {line['mfu']:.0%}"
    reward = f"reward {line['reward']:.4f}" if "reward" in line else "no reward"
    shares = f"{line['cut_share']:.0%} cut off  {line['no_signal_share']:.0%} no signal"
    return f"{reward}  length {line['reply_length']:,.0f}  {shares}  {line['replies'] / line['seconds']:,.1f} replies/s"


def _metrics(step: int, result: StepResult, rate: float, seconds: float, mfu: float) -> Metrics:
    line: Metrics = {
        "step": step,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": rate,
        "tokens": result.tokens,
        "targets": result.targets,
        "seconds": seconds,
        "mfu": mfu,
        **result.metrics,
    }
    if result.router_loss is not None:
        line["router_loss"] = result.router_loss
    if result.grad_norm is None:
        line["skipped"] = True
        log.info("Step %d overflowed fp16 and was skipped; the loss scale is halved.", step)
    return line
