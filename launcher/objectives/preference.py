"""Preference-tuning objectives, which train on pairs of a chosen reply and a rejected reply.

Each pair's loss is computed from the two replies' log-probabilities. A step's loss is the mean over its pairs.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from launcher.data.batches import Batch, SequenceSet
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import Loss
from launcher.objectives.base import Objective, TargetLogProbs
from launcher.objectives.reply_sums import counted_once, reply_log_probs

# The upper limit on a reply's mean log-probability when ORPO computes the odds, p / (1 - p). At a log-probability of 0,
# p is 1 and the odds would be infinite.
_HIGHEST_LOG_PROB = -1e-12


@dataclass(frozen=True)
class Scores:
    """The log-probabilities of the replies in a micro-batch's preference pairs.

    Each tensor has shape [pairs, 2], with the chosen reply first and the rejected reply second.
    """

    sums: Tensor  # Each reply's log-probability, summed over the reply's target tokens.
    counts: Tensor  # The number of target tokens in each reply.
    reference: Tensor  # Each reply's summed log-probability under the reference model.

    @classmethod
    def of(cls, micro_batch: MicroBatch, sums: Tensor) -> "Scores":
        replies = micro_batch.replies
        assert replies
        reference = sums.detach() if replies.reference is None else replies.reference
        return cls(sums.view(-1, 2), replies.counts.view(-1, 2), reference.view(-1, 2))

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts


def _chosen_minus_rejected(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


class Preference(Objective):
    """The base class of DPO, SimPO and ORPO."""

    metrics = ("reward_margin", "reward_accuracy", "chosen_logp", "rejected_logp")

    @abstractmethod
    def pair_losses(self, scores: Scores) -> Tensor:
        """Return the loss of each preference pair, as a tensor of shape [pairs]."""

    def rewards(self, scores: Scores) -> Tensor:
        """Return the implicit reward of each pair's chosen and rejected reply, as a tensor of shape [pairs, 2]."""
        return self.settings.beta * scores.means

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        """Return this rank's part of the summed loss of the micro-batch's preference pairs.

        The result's `measured` tensor holds each reply's summed log-probability, from which the metrics are computed.
        """
        replies = micro_batch.replies
        assert replies
        sums = reply_log_probs(log_probs, replies)
        total = self.pair_losses(Scores.of(micro_batch, sums)).sum()
        return Loss(counted_once(total, replies), sums.detach())

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sum(map(len, batch)) // 2

    def sum_metrics(self, measured: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        assert micro_batch.replies
        # Every context-parallel rank has the same sums, so only the group's first rank reports them.
        if micro_batch.replies.group.rank > 0:
            return None
        scores = Scores.of(micro_batch, measured)
        margins = _chosen_minus_rejected(self.rewards(scores))
        return torch.column_stack([margins, margins > 0, scores.sums]).sum(0)

    def document_losses(self, measured: Tensor, micro_batch: MicroBatch, documents: int) -> np.ndarray:
        """Give each reply half of its pair's loss. Every context-parallel rank has the whole loss, so divide it."""
        assert micro_batch.replies
        losses = self.pair_losses(Scores.of(micro_batch, measured)).tolist()
        return np.repeat(losses, 2) / (2 * micro_batch.replies.group.size)

    def remarks(self, means: dict[str, float]) -> list[str]:
        return [f"{means['reward_accuracy']:.0%} of pairs rank right"]


class DirectPreference(Preference):
    """The DPO loss: -log sigmoid(chosen reply's reward - rejected reply's reward).

    A reply's reward is beta × (its log-probability - its log-probability under the reference model).
    """

    def rewards(self, scores: Scores) -> Tensor:
        return self.settings.beta * (scores.sums - scores.reference)

    def pair_losses(self, scores: Scores) -> Tensor:
        settings = self.settings
        margin = _chosen_minus_rejected(self.rewards(scores))
        if settings.loss == "ipo":
            mean_margin = _chosen_minus_rejected((scores.sums - scores.reference) / scores.counts)
            losses = (mean_margin - 1 / (2 * settings.beta)).square()
        elif settings.loss == "hinge":
            losses = (1 - margin).relu()
        else:
            smoothing = settings.label_smoothing
            losses = -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)
        return losses - settings.sft_weight * scores.means[:, 0]


class SimplePreference(Preference):
    """The SimPO loss: -log sigmoid(chosen reply's reward - rejected reply's reward - `settings.margin`).

    A reply's reward is beta × the mean log-probability of its tokens.
    """

    def pair_losses(self, scores: Scores) -> Tensor:
        return -logsigmoid(_chosen_minus_rejected(self.rewards(scores)) - self.settings.margin)


class OddsRatioPreference(Preference):
    """The ORPO loss: the chosen reply's mean cross-entropy - beta × log sigmoid(log(chosen odds / rejected odds)).

    A reply's odds are p / (1 - p), where log p is the mean log-probability of its tokens.
    """

    def pair_losses(self, scores: Scores) -> Tensor:
        means = scores.means
        log_odds = means - (-means.clamp(max=_HIGHEST_LOG_PROB).expm1()).log()
        return -means[:, 0] - self.settings.beta * logsigmoid(_chosen_minus_rejected(log_odds))
