"""What the trainer and the planner ask of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher.data.batches import Batch, PackedSequence, SequenceSet
from launcher.model.logits import LogitRule
from launcher.model.micro_batch import MicroBatch
from launcher.model.training_model import HeadLoss
from launcher.objectives.cross_entropy import chunk_rows, summed_loss


@dataclass(frozen=True)
class TargetLogProbs:
    """The log-probabilities of this rank's targets in a micro-batch. Logits are made `chunk` targets at a time."""

    hidden: Tensor
    head: nn.Linear
    targets: Tensor
    rule: LogitRule
    chunk: int
    summed: Callable[..., Tensor] = summed_loss

    @classmethod
    def of(cls, rule: LogitRule, hidden: Tensor, head: nn.Linear, batch: MicroBatch) -> "TargetLogProbs":
        hidden = hidden.flatten(0, -2)
        trains_head_on_gpu = head.weight.requires_grad and not hidden.is_cpu
        chunk = chunk_rows(len(hidden), head.in_features, head.out_features, trains_head_on_gpu)
        return cls(hidden.index_select(0, batch.target_positions), head, batch.targets, rule, chunk)

    def cross_entropy(self) -> Tensor:
        """Return the summed negative log-likelihood. This is quick: it makes each chunk's logits only once."""
        return self.summed(self.hidden, self.head, self.targets, self.rule, self.chunk)

    def per_target(self) -> Tensor:
        """Return each of them, for a loss that weighs them unequally. The backward pass makes the logits again."""
        chunks = zip(self.hidden.split(self.chunk), self.targets.split(self.chunk), strict=True)
        return torch.cat([checkpoint(self._of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def _of_chunk(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(hidden, self.head.weight, self.head.bias).float() * self.rule.scale
        logits = self.rule.cap * torch.tanh(logits / self.rule.cap) if self.rule.cap else logits
        return -functional.cross_entropy(logits, targets, reduction="none")


@dataclass(frozen=True)
class Objective(ABC):
    """What training minimises: `loss` summed over all ranks' micro-batches, over `count`. No layout changes that."""

    @abstractmethod
    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Tensor:
        """Return this rank's part of a micro-batch's summed loss, which is zero if it has no targets."""

    @abstractmethod
    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        """Count what the loss is a mean over, in a whole step."""

    def groups(self, sequence: PackedSequence) -> list[PackedSequence]:
        """Divide a sequence's documents into those that have to stay in one micro-batch."""
        return [[document] for document in sequence]

    def head_loss(self, rule: LogitRule) -> HeadLoss:
        return lambda hidden, head, batch: self.loss(TargetLogProbs.of(rule, hidden, head, batch), batch)
