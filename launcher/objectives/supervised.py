"""Supervised fine-tuning: the mean cross-entropy of a step's target tokens."""

import torch
from torch.nn import functional

from launcher.data.batches import Batch, SequenceSet
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import Loss
from launcher.objectives.base import Objective, TargetLogProbs


class SupervisedFineTuning(Objective):
    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        return Loss(log_probs.cross_entropy())

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sequences.targets(batch)

    def for_evaluation(self) -> Objective:
        return SupervisedEvaluation(self.settings)


class SupervisedEvaluation(SupervisedFineTuning):
    """The supervised objective for evaluation, which computes the cross-entropy without gradients.

    It also reports token accuracy: how often the target is the model's likeliest token.
    """

    metrics = ("token_accuracy",)

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        sums = log_probs.hidden.new_zeros(2, dtype=torch.float64)
        for logits, targets in log_probs.logits():
            cross_entropy = functional.cross_entropy(logits, targets, reduction="sum")
            correct = (logits.argmax(1) == targets).sum()
            sums += torch.stack([cross_entropy, correct])
        return Loss(sums[0].float(), measured=sums[1:])
