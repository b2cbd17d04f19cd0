"""What the trainer and the planner ask of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from launcher.data.batches import Batch, PackedSequence, SequenceSet
from launcher.model.forward.logits import LogitRule
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import HeadLoss
from launcher.objectives.cross_entropy import chunk_rows, summed_loss
from launcher.objectives.head import Head, in_compute_type
from launcher.objectives.log_probs import target_log_probs


@dataclass(frozen=True)
class TargetLogProbs:
    """The log-probabilities of this rank's targets in a micro-batch. Logits are made `chunk` targets at a time."""

    hidden: Tensor
    head: nn.Linear
    targets: Tensor
    rule: LogitRule
    chunk: int
    # Whether the loss and its gradient come from one Triton kernel.
    is_fused: bool = False
    summed: Callable[..., Tensor] = summed_loss

    @classmethod
    def of(
        cls, rule: LogitRule, hidden: Tensor, head: nn.Linear, batch: MicroBatch, is_fused: bool
    ) -> "TargetLogProbs":
        hidden = hidden.flatten(0, -2)
        trains_head_on_gpu = head.weight.requires_grad and not hidden.is_cpu
        chunk = chunk_rows(len(hidden), head.in_features, head.out_features, trains_head_on_gpu)
        return cls(hidden.index_select(0, batch.target_positions), head, batch.targets, rule, chunk, is_fused)

    def cross_entropy(self) -> Tensor:
        """Return the summed negative log-likelihood. This is quick: it makes each chunk's logits only once."""
        return self.summed(self.hidden, self.head, self.targets, self.rule, self.chunk, self.is_fused)

    def logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each chunk's logits and targets, for a caller that has turned gradients off."""
        hidden, weight, bias = in_compute_type(self.hidden, self.head)
        head = Head(weight, bias, self.rule)
        for rows, targets in zip(hidden.split(self.chunk), self.targets.split(self.chunk), strict=True):
            yield self.rule.apply(head.outputs(rows).float()), targets

    def per_target(self) -> Tensor:
        """Return each of them, for a loss that weighs them unequally."""
        return target_log_probs(self.hidden, self.head, self.targets, self.rule, self.chunk, self.is_fused)


@dataclass(frozen=True)
class Objective(ABC):
    """What training minimises: `loss` summed over all ranks' micro-batches, over `count`. No layout changes that."""

    # The documents that make one example, and that have to stay in one micro-batch.
    group_size: ClassVar[int] = 1
    # Whether the loss needs each document's log-probability under a reference model.
    has_reference: ClassVar[bool] = False
    # What it reports beside the loss, each a mean over `count`.
    metrics: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Tensor:
        """Return this rank's part of a micro-batch's summed loss, which is zero if it has no targets."""

    @abstractmethod
    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        """Count what the loss is a mean over, in a whole step."""

    def tally(self, micro_batch: MicroBatch) -> Tensor | None:
        """Sum each of `metrics` over a micro-batch that has run, on the one rank that answers for it."""
        return None

    def groups(self, sequence: PackedSequence) -> list[PackedSequence]:
        return [sequence[start : start + self.group_size] for start in range(0, len(sequence), self.group_size)]

    def head_loss(self, rule: LogitRule, is_fused: bool = False) -> HeadLoss:
        return lambda hidden, head, batch: self.loss(TargetLogProbs.of(rule, hidden, head, batch, is_fused), batch)
