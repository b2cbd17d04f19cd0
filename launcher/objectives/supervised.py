"""Supervised fine-tuning: the mean cross-entropy of a step's target tokens."""

import numpy as np
import torch
from torch import Tensor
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
        """`measured` is [1 + targets]: the number of targets that were predicted, and then each target's loss."""
        correct = log_probs.hidden.new_zeros(1, dtype=torch.float64)
        losses = []
        for logits, targets in log_probs.logits():
            losses.append(functional.cross_entropy(logits, targets, reduction="none").double())
            correct += (logits.argmax(1) == targets).sum()
        measured = torch.cat([correct, *losses])
        return Loss(measured[1:].sum().float(), measured)

    def sum_metrics(self, measured: Tensor, micro_batch: MicroBatch) -> Tensor:
        return measured[:1]

    def document_losses(self, measured: Tensor, micro_batch: MicroBatch, documents: int) -> np.ndarray:
        return np.bincount(micro_batch.document_of_target, weights=measured[1:].tolist(), minlength=documents)
