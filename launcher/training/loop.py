"""The training loop. Every rank runs it; rank 0 also writes and reports."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher.data.batches import Batch, make_sequences
from launcher.engines.optim.schedule import learning_rate
from launcher.errors import Stopped
from launcher.events import Event, Kind, Notify
from launcher.hardware.devices import Hardware
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.meters import Activity, MemoryMeter, release_tensors
from launcher.hardware.scheduling import yielding_to_transfers
from launcher.parallel.collectives import barrier, from_first_rank
from launcher.recipe.saved import flat_settings
from launcher.reporting.run_files import read_lines
from launcher.reporting.trackers import TrackedRun, tracking
from launcher.runs.lock import check_still_held
from launcher.training.checks.audit import INTERVAL, Auditor
from launcher.training.job import Job, PlannedModel
from launcher.training.loading import load_trainer
from launcher.training.loss_history import LossHistory
from launcher.training.profiling import profiling_if_due
from launcher.training.reference_pass import ReferencePass
from launcher.training.save_policy import EndsWithin, SavePolicy
from launcher.training.saving import Saver
from launcher.training.trainer import StepResult, Trainer
from launcher.training.utilisation import Utilisation
from launcher.training.verdict import check_not_ruined
from launcher.utils import signals
from launcher.utils.disk import explaining_no_room
from launcher.utils.terminal import StepProgress
from launcher.utils.units import counted

log = logging.getLogger(__name__)

_WHEN_FULL = "The last checkpoint is kept. Make room there, and the same command goes on from it."


def run_job(job: Job, hardware: Hardware, activity: Activity, ends_within: EndsWithin, notify: Notify | None) -> None:
    """Load, train and save. Raises `Stopped`, on every rank, once a run that was asked to stop is saved."""
    device, planned = hardware.devices[dist.get_rank()], job.plan.devices[dist.get_rank()]
    loop = _Loop(job, hardware, activity, ends_within, notify)
    with (
        MemoryMeter(device.torch_device()) as memory,
        explaining_no_room(job.folder.path, _WHEN_FULL),
        _explaining_a_lost_folder(job),
    ):

        def load(job: Job) -> Trainer:
            release_freed_memory(True)
            with signals.interruptible(job.folder.path, loop.steps_done):
                trainer = load_trainer(job, device.torch_device(), activity)
            release_freed_memory(device.type == "cpu" and planned.peak_bytes > planned.capacity_bytes / 8)
            return trainer

        trainer = loop.load_and_score(load, device.torch_device()) if job.reference else load(job)
        auditor = Auditor(trainer.engine, device, memory, job.folder)
        loop.run(trainer, auditor, memory)
        result_step = loop.evaluations.best or loop.steps_done
        if result_step != job.model_step:
            loop.check_result(trainer, result_step)
            loop.saver.save_model(trainer.engine, result_step, is_loaded=result_step == loop.steps_done)
        if job.steps_done < loop.steps_done:
            auditor.finish()
            log.info("%s", auditor.table())
        if dist.get_rank() == 0:
            job.folder.finish(result_step, "a callback" if loop.is_cut_short else None)
        loop.explain_end()
    trainer.engine.close()
    barrier()  # No rank returns before the folder is complete.


@contextmanager
def _explaining_a_lost_folder(job: Job) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        check_still_held(job.folder.path, job.lock_token)
        raise


def running(job: PlannedModel) -> AbstractContextManager[None]:
    return yielding_to_transfers(job.plan.device_type)


class _Loop:
    """The steps that a job still has to take, each with its audit, evaluation, metrics and checkpoint."""

    def __init__(
        self, job: Job, hardware: Hardware, activity: Activity, ends_within: EndsWithin, notify: Notify | None
    ) -> None:
        self._job, self._activity, self._ends_within, self._notify = job, activity, ends_within, notify
        self._sequences, self._held_out = make_sequences(job.corpus, job.eval_corpus, job.recipe)
        self._utilisation = Utilisation(job, hardware.devices)
        self._evaluation_seconds, self._is_stop_asked = 0.0, False
        self.evaluations, self.steps_done = LossHistory(job), job.steps_done
        self.saver = Saver(job, self._sequences.steps_per_epoch, self.evaluations)

    @property
    def is_cut_short(self) -> bool:
        """Whether a callback has stopped a run that had more to do."""
        return self._is_stop_asked and self.steps_done < self._job.steps and not self.evaluations.is_out_of_patience

    def explain_end(self) -> None:
        job, evaluations = self._job, self.evaluations
        if self.steps_done < job.steps:
            waited = f"{counted(job.recipe.train.patience or 0, 'evaluation')} in a row brought no lower loss"
            cause = "a callback asked for it" if self.is_cut_short else waited
            log.info("Stopped early, after step %d of %d: %s.", self.steps_done, job.steps, cause)
        if best := evaluations.best:
            loss = evaluations.losses[best]
            among = "" if loss == min(evaluations.losses.values()) else " of those whose checkpoints were kept"
            log.info("The result is step %d, which has the least evaluation loss%s: %.4f.", best, among, loss)

    def check_result(self, trainer: Trainer, step: int) -> None:
        """Fail a run whose result is far worse than it began: on the first and last batches, or held-out data."""
        evaluations = self.evaluations
        if step == self.steps_done:
            self._activity.beat("checking the result")
            measured = (trainer.mean_loss(self._sequences, batch) for batch in self._judged_batches(step))
            with running(self._job):
                check_not_ruined(step, evaluations.first_loss, measured)
        else:  # Its weights are no longer loaded, and the next step's loss was measured on them.
            lines = from_first_rank(read_lines(self._job.folder.path) if dist.get_rank() == 0 else None)
            losses = [evaluations.losses[step], *(line.loss for line in lines if line.step == step + 1)]
            check_not_ruined(step, evaluations.first_loss, losses)

    def _judged_batches(self, last_step: int) -> list[Batch]:
        """Give the batches of the first step and the last."""
        seed = self._job.recipe.train.seed if self._job.recipe.data.shuffle else None
        places = [divmod(step - 1, self._sequences.steps_per_epoch) for step in sorted({1, last_step})]
        return [next(itertools.islice(self._sequences.batches(seed, epoch), batch, None)) for epoch, batch in places]

    def load_and_score(self, load: Callable[[Job], Trainer], device: torch.device) -> Trainer:
        """Load the job's model, with the reference's scores at hand. Another reference is loaded and freed first."""
        job, scoring = self._job, ReferencePass(self._job, self._ends_within)
        assert job.reference
        # Two epochs' worth of steps hold every sequence, wherever they start.
        upcoming = itertools.islice(self._batches(), 2 * self._sequences.steps_per_epoch)
        self._sequences = scoring.attach(
            self._sequences, itertools.chain(upcoming, self._judged_batches(job.steps_done or 1))
        )
        if self._held_out:
            self._held_out = scoring.attach(self._held_out, [self._held_out.sequences])
        is_own = not job.reference.spec and not job.resumed
        if scoring.is_needed and not is_own:
            spec = job.reference.spec or job.spec
            other = load(replace(job, spec=spec, weight_files=spec.source.weight_files(), resumed=None))
            with running(job):
                scoring.run(other)
            other.engine.close()
            del other
            release_tensors(device)
        trainer = load(job)
        if scoring.is_needed and is_own:
            with running(job):
                scoring.run(trainer)
        scoring.save()
        return trainer

    def run(self, trainer: Trainer, auditor: Auditor, memory: MemoryMeter) -> None:
        job, is_first = self._job, dist.get_rank() == 0
        policy = SavePolicy(job.recipe.output.save_every, job.steps, self._ends_within)
        tracked = TrackedRun(job.folder.path, job.identity, flat_settings(job.recipe), job.steps_done)
        with (
            tracking(job.recipe.output.trackers if is_first else [], tracked, self._activity.beat) as track,
            StepProgress(job.steps, job.steps_done, visible=is_first) as progress,
            running(job),
        ):
            baseline = self._measure(trainer, 0) if self._held_out and not job.steps_done else {}
            if baseline and is_first:
                track({"step": 0} | baseline)
            for step, (batch, upcoming) in enumerate(itertools.pairwise(self._batches()), job.steps_done + 1):
                if self._is_over():
                    break
                line = self._step(trainer, auditor, step, batch, upcoming)
                progress.show(step, line["loss"], line["tokens"], line["seconds"], line["mfu"], memory.peak_bytes())
                self._tell("step", line)
                if measured := self._evaluate(trainer, step, line["seconds"] / len(batch)):
                    self._tell("evaluation", line := line | measured)
                next_evaluation = self._evaluation_seconds if self._evaluates_after(step + 1) else 0
                must_save = self._is_over() or step == self.evaluations.best
                decision = policy.after_step(step, line["seconds"], next_evaluation, must_save)
                if is_first:
                    before = {f"base_{name}": mean for name, mean in baseline.items()} if step == 1 else {}
                    job.folder.add_metrics(line | before, is_durable=decision.saves)
                    track(line)
                if decision.saves:
                    with policy.timing_save():
                        self.saver.save_checkpoint(step, trainer.engine, trainer.loss_scale)
                    self._tell("save", line, job.folder.checkpoints.of_step(step))
                self.steps_done = step
                is_late = (step == job.steps or self._is_over()) and not policy.has_time_for_the_model()
                if decision.stop_cause or is_late:
                    trainer.engine.close()
                    raise Stopped(decision.stop_cause or Stopped.TIME_LIMIT, job.folder.path, step, has_advanced=True)

    def _is_over(self) -> bool:
        return self._is_stop_asked or self.evaluations.is_out_of_patience

    def _tell(self, kind: Kind, line: dict[str, Any], checkpoint: Path | None = None) -> None:
        """Run the caller's callbacks, and let every rank know if one asks to stop."""
        if self._notify:
            event = Event(kind, self._job.folder.path, line["step"], self._job.steps, dict(line), checkpoint)
            self._is_stop_asked |= from_first_rank(dist.get_rank() == 0 and self._notify(event))

    def _batches(self) -> Iterator[Batch]:
        """Yield the batches of the steps that are left, and then an empty one."""
        job, train = self._job, self._job.recipe.train
        seed = train.seed if job.recipe.data.shuffle else None
        epoch, batch = (job.resumed.manifest.data.epoch, job.resumed.manifest.data.batch) if job.resumed else (0, 0)
        epochs = (self._sequences.batches(seed, number) for number in itertools.count(epoch))
        yield from itertools.islice(itertools.chain.from_iterable(epochs), batch, batch + job.steps - job.steps_done)
        yield []

    def _step(self, trainer: Trainer, auditor: Auditor, step: int, batch: Batch, upcoming: Batch) -> dict[str, Any]:
        """Take and audit one optimizer step, and return its metrics."""
        self._activity.beat(f"step {step}")
        with profiling_if_due(self._job, step):
            started, rate = time.perf_counter(), learning_rate(self._job.recipe, step, self._job.steps)
            result = trainer.train(step, self._sequences, batch, rate, upcoming)
            busy_seconds, seconds = self._activity.take_busy_seconds(), time.perf_counter() - started
        if step == 1:
            self.evaluations.first_loss = result.loss
        auditor.count_step(seconds, busy_seconds)
        if step in (self._job.steps_done + 1, self._job.steps) or step % INTERVAL == 0:
            auditor.check(step, self._sequences, batch)
        return _metrics(step, result, rate, seconds, self._utilisation.of_step(self._sequences, batch, seconds))

    def _evaluates_after(self, step: int) -> bool:
        train, epoch = self._job.recipe.train, self._sequences.steps_per_epoch
        if train.eval_every != "auto":
            return step % train.eval_every == 0 or step == self._job.steps
        ends_a_part = step * train.evals_per_epoch // epoch > (step - 1) * train.evals_per_epoch // epoch
        return ends_a_part or step == self._job.steps

    def _evaluate(self, trainer: Trainer, step: int, seconds_per_sequence: float) -> dict[str, float]:
        """Evaluate, if it is time to, and return the metrics to add."""
        if not self._held_out:
            return {}
        if not self._evaluates_after(step):  # Until it is measured, take it for half of training on as much.
            self._evaluation_seconds = self._evaluation_seconds or seconds_per_sequence / 2 * len(self._held_out)
            return {}
        measured = self._measure(trainer, step)
        self.evaluations.add(step, measured["eval_loss"])
        return measured

    def _measure(self, trainer: Trainer, step: int) -> dict[str, float]:
        """Evaluate the held-out data after a step. Step 0 is the model as the run begins."""
        assert self._held_out
        when = f"after step {step}" if step else "before training"
        self._activity.beat(f"evaluation {when}")
        started, means = time.perf_counter(), trainer.evaluate(step, self._held_out)
        self._activity.take_busy_seconds()
        self._evaluation_seconds = time.perf_counter() - started
        preferred = f"; {means['reward_accuracy']:.0%} of pairs rank right" if "reward_accuracy" in means else ""
        sources = "".join(f"; {name[5:]} {mean:.4f}" for name, mean in means.items() if name.startswith("loss/"))
        log.info("Evaluation loss %s: %.4f%s%s", when, means["loss"], preferred, sources)
        return {f"eval_{name}": mean for name, mean in means.items()}


def _metrics(step: int, result: StepResult, rate: float, seconds: float, mfu: float) -> dict[str, Any]:
    line: dict[str, Any] = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": rate}
    line |= {"tokens": result.tokens, "targets": result.targets, "seconds": seconds, "mfu": mfu} | result.metrics
    if result.router_loss is not None:
        line["router_loss"] = result.router_loss
    if result.grad_norm is None:
        line["skipped"] = True
        log.info("Step %d overflowed fp16 and was skipped; the loss scale is halved.", step)
    return line
