"""Distillation: a student learns a teacher's distribution over the whole vocabulary, at every target token.

The teacher does not run beside the student. It runs first, with the objective `TeacherStates`, which hands over the
hidden states that enter its output head. The student's loss then needs only those states and that head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from launcher.data.batches import Batch, SequenceSet
from launcher.data.corpus import Corpus
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import Loss
from launcher.objectives.base import Objective, TargetLogProbs
from launcher.objectives.divergence import Divergence, summed_divergence
from launcher.objectives.head import Head


class TeacherOutputs(Protocol):
    """What the student's loss needs of the teacher. Both tensors are on the rank's device, in the compute dtype."""

    @property
    def head(self) -> Head:
        """The teacher's output head, with a row for each token that is scored."""

    def prefetch(self, corpus: Corpus, micro_batch: MicroBatch) -> None:
        """Get ready for `states` to be called with this micro-batch of the corpus."""

    def states(self, micro_batch: MicroBatch) -> Tensor:
        """Return the input of the teacher's head at this rank's targets: [targets, teacher's hidden_size]."""


@dataclass(frozen=True)
class Distillation(Objective):
    """The mean over a step's targets of temperature² × KL, plus `sft_weight` × the cross-entropy."""

    # None on a pipeline stage that does not compute the loss.
    teacher: TeacherOutputs | None = None

    metrics = ("kl",)

    def prefetch(self, corpus: Corpus, micro_batch: MicroBatch) -> None:
        if self.teacher:
            self.teacher.prefetch(corpus, micro_batch)

    @property
    def other_head(self) -> Head | None:
        return self.teacher.head if self.teacher else None

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        """`measured` is [1 + targets]: the summed KL, and then each target's loss."""
        assert self.teacher
        settings = self.settings
        total, losses, kl = summed_divergence(
            hidden=log_probs.hidden,
            head=log_probs.head,
            rule=log_probs.rule,
            teacher_hidden=self.teacher.states(micro_batch),
            teacher_head=self.teacher.head,
            targets=log_probs.targets,
            divergence=Divergence(settings.divergence == "reverse", settings.temperature, settings.sft_weight),
            rows=log_probs.chunk,
        )
        return Loss(total, torch.cat([kl.sum()[None], losses]))

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sequences.targets(batch)

    def sum_metrics(self, measured: Tensor, micro_batch: MicroBatch) -> Tensor:
        return measured[:1]

    def document_losses(self, measured: Tensor, micro_batch: MicroBatch, documents: int) -> np.ndarray:
        return np.bincount(micro_batch.document_of_target, weights=measured[1:].tolist(), minlength=documents)

    def remarks(self, means: dict[str, float]) -> list[str]:
        is_only_the_kl = self.settings.temperature == 1 and not self.settings.sft_weight
        return [] if is_only_the_kl else [f"KL {means['kl']:.4f}"]


@dataclass(frozen=True)
class TeacherStates(Objective):
    """The objective of the teacher's pass. It computes no logits, and hands the head's input at the targets to `keep`.

    Its loss is zero, or NaN if a hidden state is not finite.
    """

    dtype: torch.dtype
    # Takes a micro-batch and its states, [targets, hidden_size]. None while the planner traces the model.
    keep: Callable[[MicroBatch, Tensor], None] | None = None

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        states = log_probs.hidden.to(self.dtype)
        if self.keep:
            self.keep(micro_batch, states)
        return Loss((states * 0).sum().float())

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sequences.targets(batch)
