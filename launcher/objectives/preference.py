"""Preference tuning: the mean over a step's pairs of a loss on their two replies' log-probabilities."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from launcher.data.batches import Batch, SequenceSet
from launcher.model.forward.micro_batch import MicroBatch
from launcher.objectives.base import Objective, TargetLogProbs

# The odds of a reply that is certain would be infinite.
_MOST_LIKELY = -1e-12


@dataclass(frozen=True)
class Scores:
    """Some pairs' replies, a row for each pair with the chosen first: summed log-probabilities, and targets."""

    sums: Tensor
    counts: Tensor
    reference: Tensor

    @classmethod
    def of(cls, micro_batch: MicroBatch, sums: Tensor) -> "Scores":
        replies = micro_batch.replies
        assert replies
        reference = sums.detach() if replies.reference is None else replies.reference
        return cls(sums.view(-1, 2), replies.counts.view(-1, 2), reference.view(-1, 2))

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts


def _margin(sides: Tensor) -> Tensor:
    return sides[:, 0] - sides[:, 1]


@dataclass(frozen=True)
class Preference(Objective):
    beta: float

    group_size = 2
    metrics = ("reward_margin", "reward_accuracy", "chosen_logp", "rejected_logp")

    @abstractmethod
    def pair_losses(self, scores: Scores) -> Tensor: ...

    def rewards(self, scores: Scores) -> Tensor:
        return self.beta * scores.means

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Tensor:
        replies = micro_batch.replies
        assert replies
        # In fp64, since the loss turns on small differences between sums of up to a million terms.
        each = log_probs.per_target().double()
        own = each.new_zeros(len(replies.counts)).index_add(0, replies.of_targets, each)
        sums = replies.group.all_reduce(own) if len(own) else own
        replies.log_probs = sums.detach()
        total = self.pair_losses(Scores.of(micro_batch, sums)).sum()
        # Every rank of a context group has the whole loss, and the gradient for its own targets.
        return (total.detach() / replies.group.size + (total - total.detach())).float()

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sum(map(len, batch)) // 2

    def tally(self, micro_batch: MicroBatch) -> Tensor | None:
        replies = micro_batch.replies
        if not replies or replies.log_probs is None or replies.group.rank > 0:
            return None
        scores = Scores.of(micro_batch, replies.log_probs)
        margins = _margin(self.rewards(scores))
        return torch.column_stack([margins, margins > 0, scores.sums]).sum(0)


@dataclass(frozen=True)
class DirectPreference(Preference):
    kind: str
    label_smoothing: float
    sft_weight: float

    has_reference = True

    def rewards(self, scores: Scores) -> Tensor:
        return self.beta * (scores.sums - scores.reference)

    def pair_losses(self, scores: Scores) -> Tensor:
        margin, doubt = _margin(self.rewards(scores)), self.label_smoothing
        if self.kind == "ipo":
            losses = (_margin((scores.sums - scores.reference) / scores.counts) - 1 / (2 * self.beta)).square()
        elif self.kind == "hinge":
            losses = (1 - margin).relu()
        else:
            losses = -(1 - doubt) * logsigmoid(margin) - doubt * logsigmoid(-margin)
        return losses - self.sft_weight * scores.means[:, 0]


@dataclass(frozen=True)
class SimplePreference(Preference):
    margin: float

    def pair_losses(self, scores: Scores) -> Tensor:
        return -logsigmoid(_margin(self.rewards(scores)) - self.margin)


@dataclass(frozen=True)
class OddsRatioPreference(Preference):
    def pair_losses(self, scores: Scores) -> Tensor:
        means = scores.means
        log_odds = means - (-means.clamp(max=_MOST_LIKELY).expm1()).log()
        return -means[:, 0] - self.beta * logsigmoid(_margin(log_odds))
