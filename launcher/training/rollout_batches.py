"""The source of GRPO's batches, each of which is made of replies that the model has just written."""

import logging
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from launcher.data.batches import Batch
from launcher.data.rollouts import Group, RolloutSet, Room
from launcher.errors import RunFailed
from launcher.model.configuration import rotary_follows_length
from launcher.runs.checkpoints.manifest import DataPlace
from launcher.training.batch_source import BatchSource, EpochBatches
from launcher.training.first_rank import on_first_rank
from launcher.training.job import Job
from launcher.training.sampling.groups import GroupSampler
from launcher.training.sampling.served import check_gap
from launcher.training.trainer import Check, Trainer
from launcher.utils.units import counted

log = logging.getLogger(__name__)

# A run in which no group's rewards have differed is stopped after this many steps and this many replies, or at its end.
_SILENT_STEPS = 10
_SILENT_REPLIES = 256


class RolloutBatches(BatchSource):
    """Takes each step's prompts from `prompts`, and returns a batch of their scored replies.

    `sequences` is the `RolloutSet` of the latest step, so a batch means nothing once the next has been asked for.
    """

    def __init__(self, job: Job, prompts: EpochBatches, sampler: GroupSampler, trainer: Trainer) -> None:
        self._job = job
        self._prompts = prompts
        self._sampler = sampler
        self._trainer = trainer
        self._room = _room_of(job)
        self._step = job.steps_done
        self._groups: list[Group] = []
        self._rollouts = RolloutSet.of(job.corpus, [], self._room)
        self.sequences = self._rollouts
        self._sampling_seconds = 0.0
        self._is_replayed = False
        # A checkpoint has a first loss once a step has had a group to train on.
        self._has_had_signal = bool(job.resumed and job.resumed.manifest.first_loss is not None)
        self._silent_steps = 0

    def next_batch(self) -> Batch:
        started = time.perf_counter()
        self._step += 1
        prompts = _documents_of(self._prompts.next_batch())
        stored = self._sampler.stored(self._step, prompts)
        if stored and not self._is_replayed:
            log.info("Step %d trains on the replies in %s.", self._step, self._job.folder.rollouts.of_step(self._step))
        self._is_replayed = stored is not None
        self._groups = stored or self._sampler.sampled(self._step, prompts, self._trainer)
        self._check_signal()
        self._rollouts = RolloutSet.of(self._job.corpus, self._groups, self._room)
        self.sequences = self._rollouts
        # Discard the compute time measured so far, so that the audit counts only the update.
        self._trainer.engine.setup.activity.take_busy_seconds()
        self._sampling_seconds = time.perf_counter() - started
        return self._rollouts.sequences

    def peek(self) -> Batch:
        return []

    def place(self) -> DataPlace:
        return self._prompts.place()

    def check(self) -> Check | None:
        return self._check_gap if self._has_sampler_log_probs else None

    def completed(self, line: dict[str, Any]) -> dict[str, Any]:
        line = dict(line)
        entropy = line.pop("entropy")
        gap = line.pop("sampler_gap")
        if self._rollouts.rollouts:
            line["entropy"] = self._per_trained_token(entropy)
        if self._has_sampler_log_probs:
            line["sampler_gap"] = self._per_trained_token(gap)
        line["seconds"] += self._sampling_seconds
        line["sampling_seconds"] = self._sampling_seconds
        return line | self._reply_metrics()

    def seconds_of_next_step(self, seconds: float) -> float:
        sampling = self._job.plan.sampling
        is_quicker_than_usual = self._is_replayed and not self._job.recipe.objective.server
        return seconds + sampling.seconds if sampling and is_quicker_than_usual else seconds

    def cross_entropies(self, last_step: int) -> Iterator[float]:
        """Yield the trainer's mean cross-entropy on the replies of `last_step`, and then on those of step 1."""
        steps = sorted({1, last_step})
        for step, batch in reversed(list(zip(steps, self._prompts.first_and_last(last_step), strict=True))):
            if groups := self._sampler.stored(step, _documents_of(batch)):
                replies = RolloutSet.unweighted(self._job.corpus, groups, self._room)
                yield self._trainer.mean_loss(replies, replies.sequences)
            elif step == last_step:
                return  # The first replies alone prove nothing: a model that has learnt may well find them unlikely.

    @property
    def _has_sampler_log_probs(self) -> bool:
        return any(rollout.log_probs for rollout, _ in self._rollouts.rollouts)

    def _check_gap(self, metrics: dict[str, float]) -> None:
        """Stop if the replies were not sampled from our weights, and keep a resumed run from training on them."""
        try:
            check_gap(self._per_trained_token(metrics["sampler_gap"]), self._step)
        except RunFailed as error:
            file = on_first_rank(partial(self._job.folder.rollouts.reject, self._step))
            raise RunFailed(f"{error}\n  That step's replies were moved to {file}.") from None

    def _per_trained_token(self, per_reply_token: float) -> float:
        """Rescale a metric of the objective, which the trainer divides by the tokens of the skipped groups too."""
        rollouts = self._rollouts
        return per_reply_token * rollouts.reply_tokens / rollouts.targets(rollouts.sequences)

    def _reply_metrics(self) -> dict[str, float]:
        groups = self._groups
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        rewards = {"reward": [reward for group in groups for reward in group.rewards]}
        for rollout in rollouts:
            for name, value in rollout.rewards.items():
                rewards.setdefault(f"reward/{name}", []).extend([] if value is None else [value])
        return {
            **{name: float(statistics.mean(values)) for name, values in rewards.items() if values},
            "replies": len(rollouts),
            "reply_length": self._rollouts.reply_tokens / len(rollouts),
            "cut_share": self._cut_share(),
            "no_signal_share": statistics.fmean(not group.has_signal for group in groups),
        }

    def _cut_share(self) -> float:
        stops = self._sampler.serving.stops
        return statistics.fmean(one.reply_ids[-1] not in stops for group in self._groups for one in group.rollouts)

    def _check_signal(self) -> None:
        """Stop a run that has had nothing to learn from. Warn of one that had, and has had nothing for a while."""
        if any(group.has_signal for group in self._groups):
            self._has_had_signal = True
            self._silent_steps = 0
            return
        job = self._job
        self._silent_steps += 1
        if self._has_had_signal:
            if self._silent_steps == _SILENT_STEPS:
                log.warning("no group's rewards have differed for %d steps. %s", _SILENT_STEPS, self._why_silent())
            return
        replies = self._step * job.plan.batch_size * job.recipe.objective.group_size
        if self._step == job.steps or (self._step >= _SILENT_STEPS and replies >= _SILENT_REPLIES):
            raise RunFailed(
                f"in {counted(self._step, 'step')}, no group's rewards have differed, so there is nothing to learn "
                f"from.\n  {self._why_silent()}\n  The replies are in {job.folder.rollouts.path}. After a change, add "
                "--restart, or they are used again."
            )

    def _why_silent(self) -> str:
        """Name the likeliest reason why the latest step's groups have no signal, and what to change."""
        settings = self._job.recipe.objective
        rewards = {reward for group in self._groups for reward in group.rewards}
        if not rewards:
            return "The reward gave None for every reply. Check that it applies to these rows."
        if all(len({tuple(one.reply_ids) for one in group.rollouts}) == 1 for group in self._groups):
            return f"Each prompt's replies are all the same. Raise objective.temperature={settings.temperature:g}."
        found = f"Every reply got {min(rewards):g}" if len(rewards) == 1 else "The reward depends only on the prompt"
        if (cut := self._cut_share()) > 0.5:
            return (
                f"{found}, and {cut:.0%} were cut off. Raise objective.max_new_tokens={settings.max_new_tokens}, or "
                "check the reward."
            )
        return f"{found}. Check the reward, give partial credit, or use prompts that the model gets right sometimes."


def _documents_of(batch: Batch) -> list[int]:
    return [document for sequence in batch for document in sequence]


def _room_of(job: Job) -> Room:
    """Return what a micro-batch may hold. The plan counts each reply at its full length, so more of them may fit."""
    plan = job.plan
    # Such a model scales its positions by the longest document of a micro-batch, so each reply has to run alone.
    runs_alone = rotary_follows_length(job.spec.config())
    return Room(
        tokens=plan.micro_batch_tokens * plan.layout.context,
        documents=1 if runs_alone else plan.micro_batch_size * job.recipe.objective.group_size,
        ranks=plan.layout.data,
        stages=plan.layout.pipeline,
    )
