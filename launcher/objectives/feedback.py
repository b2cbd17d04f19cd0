"""KTO (Kahneman-Tversky optimization), which trains on single replies that are rated desirable or undesirable."""

import numpy as np
import torch
from torch import Tensor

from launcher.data.batches import Batch, SequenceSet
from launcher.model.forward.micro_batch import MicroBatch, Replies
from launcher.model.forward.training_model import Loss
from launcher.objectives.base import Objective, TargetLogProbs
from launcher.objectives.reply_sums import counted_once, reply_log_probs

_LABELS = ("desirable", "undesirable")


class KahnemanTversky(Objective):
    """The KTO loss. A step's loss is the mean over its rows.

    A reply's *log-ratio* r is its log-probability less its log-probability under the reference model. A row's loss is

        desirable_weight × sigmoid(beta × (baseline - r))      if its reply is desirable,
        undesirable_weight × sigmoid(beta × (r - baseline))    if not.

    The baseline estimates how far the model has moved from the reference. It is one number for the whole step, and has
    no gradient. `training/feedback.py` measures it.
    """

    metrics = (
        "kl_baseline",
        "desirable_share",
        "desirable_reward",
        "desirable_logp",
        "undesirable_reward",
        "undesirable_logp",
    )

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        """Return this rank's part of the rows' summed loss. `measured` holds each reply's summed log-probability."""
        replies = micro_batch.replies
        assert replies
        sums = reply_log_probs(log_probs, replies)
        return Loss(counted_once(self._row_losses(sums, replies).sum(), replies), sums.detach())

    def _row_losses(self, sums: Tensor, replies: Replies) -> Tensor:
        """Return each row's loss, [rows]. `sums` holds each reply's summed log-probability, [rows]."""
        assert replies.desirable is not None
        settings = self.settings
        gains = settings.beta * (_log_ratios(sums, replies) - replies.baseline)
        if_desirable = settings.desirable_weight * torch.sigmoid(-gains)
        if_undesirable = settings.undesirable_weight * torch.sigmoid(gains)
        return torch.where(replies.desirable, if_desirable, if_undesirable)

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        return sum(map(len, batch))

    def sum_metrics(self, measured: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        replies = micro_batch.replies
        assert replies and replies.desirable is not None
        # Every context-parallel rank has the same sums, so only the group's first rank reports them.
        if replies.group.rank > 0:
            return None
        rewards = self.settings.beta * _log_ratios(measured, replies)
        columns = [torch.full_like(measured, replies.baseline), replies.desirable]
        for has_label in (replies.desirable, ~replies.desirable):
            columns += [rewards * has_label, measured * has_label]
        return torch.column_stack(columns).sum(0)

    def mean_metrics(self, totals: dict[str, float], count: int) -> dict[str, float]:
        """Average each label's metrics over the rows with that label, and leave them out if there is no such row."""
        means = super().mean_metrics(totals, count)
        desirable_rows = round(totals["desirable_share"])
        for label, rows in zip(_LABELS, (desirable_rows, count - desirable_rows), strict=True):
            for name in (f"{label}_reward", f"{label}_logp"):
                del means[name]
                if rows:
                    means[name] = totals[name] / rows
        if 0 < desirable_rows < count:
            means["reward_margin"] = means["desirable_reward"] - means["undesirable_reward"]
        return means

    def document_losses(self, measured: Tensor, micro_batch: MicroBatch, documents: int) -> np.ndarray:
        """Every context-parallel rank has each row's whole loss, so divide it among them."""
        assert micro_batch.replies
        return np.array(self._row_losses(measured, micro_batch.replies).tolist()) / micro_batch.replies.group.size

    def remarks(self, means: dict[str, float]) -> list[str]:
        labels = [label for label in _LABELS if f"{label}_reward" in means]
        return [f"{label} replies' reward {means[f'{label}_reward']:+.3f}" for label in labels]


def _log_ratios(sums: Tensor, replies: Replies) -> Tensor:
    return sums - (sums.detach() if replies.reference is None else replies.reference)
