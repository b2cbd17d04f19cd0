"""Supervised fine-tuning: the mean cross-entropy of a step's targets."""

from torch import Tensor

from launcher.data.batches import Batch, SequenceSet
from launcher.model.micro_batch import MicroBatch
from launcher.objectives.base import Objective, TargetLogProbs


class SupervisedFineTuning(Objective):
    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Tensor:
        return log_probs.cross_entropy()

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sequences.targets(batch)
