"""The interface of a training objective, which the trainer and the planner use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from launcher.data.batches import Batch, PackedSequence, SequenceSet
from launcher.data.corpus import Corpus
from launcher.model.forward.logits import LogitRule
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import HeadLoss, Loss
from launcher.objectives.cross_entropy import chunk_rows, summed_loss
from launcher.objectives.head import Head, in_compute_type
from launcher.objectives.log_probs import target_log_probs
from launcher.recipe.objectives import Needs
from launcher.recipe.schema import ObjectiveSection


@dataclass(frozen=True)
class TargetLogProbs:
    """The log-probabilities of this rank's target tokens in a micro-batch, computed on demand.

    The logits of all targets, [targets, vocabulary], are never held at once. The logits are computed for `chunk`
    targets at a time.
    """

    hidden: Tensor  # [targets, hidden_size]: the head's input at each position that predicts a target.
    head: nn.Linear
    targets: Tensor  # [targets]: token ids.
    rule: LogitRule
    chunk: int
    # Whether one Triton kernel computes the cross-entropy and its gradient.
    is_fused: bool = False
    # The function that computes the summed cross-entropy. To predict a step's costs, shardfit traces the step on fake
    # tensors, and sets this field to `chunked_loss`, which works on fake tensors.
    summed: Callable[..., Tensor] = summed_loss

    @classmethod
    def of(
        cls, rule: LogitRule, hidden: Tensor, head: nn.Linear, batch: MicroBatch, is_fused: bool
    ) -> "TargetLogProbs":
        """Build a `TargetLogProbs` from the hidden states at the positions that predict a target token.

        `hidden` is the output head's input, of shape [rows, tokens, hidden_size].
        """
        hidden = hidden.flatten(0, -2)
        trains_head_on_gpu = head.weight.requires_grad and not hidden.is_cpu
        chunk = chunk_rows(len(hidden), head.in_features, head.out_features, trains_head_on_gpu)
        return cls(hidden.index_select(0, batch.target_positions), head, batch.targets, rule, chunk, is_fused)

    def cross_entropy(self) -> Tensor:
        """Return the targets' summed negative log-likelihood.

        This is faster than summing `per_target()`, which may have to recompute the logits in the backward pass.
        """
        return self.summed(self.hidden, self.head, self.targets, self.rule, self.chunk, self.is_fused)

    def logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each chunk's fp32 logits ([chunk, vocabulary]) and its targets. Call this only under `no_grad`."""
        hidden, weight, bias = in_compute_type(self.hidden, self.head)
        head = Head(weight, bias, self.rule)
        for rows, targets in zip(hidden.split(self.chunk), self.targets.split(self.chunk), strict=True):
            yield self.rule.apply(head.outputs(rows).float()), targets

    def per_target(self) -> Tensor:
        """Return each target's log-probability, [targets], for a loss that weighs its targets unequally."""
        return target_log_probs(self.hidden, self.head, self.targets, self.rule, self.chunk, self.is_fused)


@dataclass(frozen=True)
class Objective(ABC):
    """A training objective: the loss that training minimises.

    A step's loss is the sum of `loss()` over every rank's micro-batches, divided by `count()`. The division is done
    once for the whole step, so the result does not depend on how sequences are assigned to ranks and micro-batches.
    """

    settings: ObjectiveSection

    # The names of the metrics that this objective reports beside the loss. Like the loss, each metric is summed over
    # the step and divided by `count()`.
    metrics: ClassVar[tuple[str, ...]] = ()

    @property
    def needs(self) -> Needs:
        return self.settings.needs

    @property
    def other_head(self) -> Head | None:
        """Another model's output head that the loss holds on the device, such as a teacher's. The planner counts it.

        The loss then computes both models' logits only for the tokens that this head has rows for.
        """
        return None

    def prefetch(self, corpus: Corpus, micro_batch: MicroBatch) -> None:  # noqa: B027
        """Begin reading whatever else `loss()` needs for a micro-batch of the corpus, without waiting for it."""

    @abstractmethod
    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        """Return this rank's part of a micro-batch's summed loss, which is zero if the rank has no targets."""

    @abstractmethod
    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        """Return the number that a whole step's summed loss is divided by, such as the number of target tokens."""

    def sum_metrics(self, measured: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        """Return one micro-batch's sum for each metric named in `metrics`.

        `measured` is `loss(...).measured`. It holds detached values, such as a count of correctly predicted tokens. If
        several context-parallel ranks have the same sums, only one rank may return the sums, so that they are counted
        once. The other ranks must return None.
        """
        return measured

    def mean_metrics(self, totals: dict[str, float], count: int) -> dict[str, float]:
        """Turn the sums of a step or an evaluation into the figures that are reported. `count` is from `count()`."""
        return {name: total / count for name, total in totals.items()}

    def document_losses(self, measured: Tensor, micro_batch: MicroBatch, documents: int) -> np.ndarray:
        """Return this rank's part of the summed loss of each of a micro-batch's `documents`, as [documents].

        `shardfit evaluate` tests with these whether a model's loss is really below its base's. The default is zeros,
        with which the test shows no difference.
        """
        return np.zeros(documents)

    def remarks(self, means: dict[str, float]) -> list[str]:
        """Return short phrases to print after the evaluation loss, such as "75% of pairs rank right".

        `means` maps each metric's name to its mean over the evaluation.
        """
        return []

    def for_evaluation(self) -> "Objective":
        """Return the objective that `shardfit evaluate` runs.

        It may add metrics that are too costly during training.
        """
        return self

    def groups(self, sequence: PackedSequence) -> list[PackedSequence]:
        """Split a packed sequence into its training examples.

        An example is usually one document. In preference tuning it is two: one with the chosen reply, and one with the
        rejected reply.
        """
        size = self.needs.examples.group_size
        return [sequence[start : start + size] for start in range(0, len(sequence), size)]

    def head_loss(self, rule: LogitRule, is_fused: bool = False) -> HeadLoss:
        """Return a function that computes this objective's loss from the final hidden states.

        The model calls that function in place of its output head's forward pass, so it never builds the full logits.
        """

        def loss_from_hidden_states(hidden: Tensor, head: nn.Linear, micro_batch: MicroBatch) -> Loss:
            return self.loss(TargetLogProbs.of(rule, hidden, head, micro_batch, is_fused), micro_batch)

        return loss_from_hidden_states
