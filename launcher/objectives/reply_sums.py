"""Helpers for a loss that is computed from each reply's summed log-probability, such as DPO's or KTO's.

Under context parallelism a rank holds only some of a reply's tokens. The ranks all-reduce their partial sums, so every
rank computes the whole loss of each reply. On each rank, the loss's gradient flows only to that rank's own tokens.
"""

from torch import Tensor

from launcher.model.forward.micro_batch import Replies
from launcher.objectives.base import TargetLogProbs


def reply_log_probs(log_probs: TargetLogProbs, replies: Replies) -> Tensor:
    """Return each reply's log-probability, summed over its targets on all context-parallel ranks, as [replies]."""
    # Sum in fp64, since the loss depends on small differences between sums of up to a million terms.
    per_target = log_probs.per_target().double()
    local_sums = per_target.new_zeros(len(replies.counts)).index_add(0, replies.of_targets, per_target)
    return replies.group.all_reduce(local_sums) if len(local_sums) else local_sums


def counted_once(total: Tensor, replies: Replies) -> Tensor:
    """Return this rank's part of the loss `total`, which every context-parallel rank has computed in full.

    The ranks' losses are added up later, so the value is divided by the number of ranks. The gradient is not divided:
    each rank backpropagates only to its own tokens, so nothing is counted twice.
    """
    # The term `total - total.detach()` equals zero, but has the undivided gradient.
    return (total.detach() / replies.group.size + (total - total.detach())).float()
