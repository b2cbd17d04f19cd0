"""Supervised fine-tuning: the mean cross-entropy of a step's targets."""

import torch
from torch import Tensor
from torch.nn import functional

from launcher.data.batches import Batch, SequenceSet
from launcher.model.forward.micro_batch import MicroBatch
from launcher.objectives.base import Objective, TargetLogProbs


class SupervisedFineTuning(Objective):
    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Tensor:
        return log_probs.cross_entropy()

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sequences.targets(batch)


class SupervisedScoring(SupervisedFineTuning):
    """The same loss without gradients, and the share of targets that the model thinks likeliest."""

    metrics = ("token_accuracy",)

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Tensor:
        total = log_probs.hidden.new_zeros(2, dtype=torch.float64)
        for logits, targets in log_probs.logits():
            losses = functional.cross_entropy(logits, targets, reduction="sum")
            total += torch.stack([losses, (logits.argmax(1) == targets).sum()])
        micro_batch.correct = total[1:]
        return total[0].float()

    def tally(self, micro_batch: MicroBatch) -> Tensor | None:
        return micro_batch.correct
