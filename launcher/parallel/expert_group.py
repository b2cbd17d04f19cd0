"""The expert-parallel group, whose ranks each hold some of a model's experts, and the collectives that route tokens."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.parallel.rank_group import AllToAll, RankGroup

# Routing is uneven, so a rank may receive more tokens than it sends. shardfit's memory estimate leaves room for a rank
# to receive IMBALANCE × N routed tokens at once, where N is the largest number that any rank sends. If a rank would
# receive more, the all-to-all is split into several smaller ones.
IMBALANCE = 1.25
# When a job hangs, `launch/watchdog.py` reads each rank's stack to find the rank that caused the hang. This flag tells
# it that a rank stuck in this module is only waiting for another rank.
WAITS_FOR_OTHER_RANKS = True


@dataclass(frozen=True)
class ExpertGroup(RankGroup):
    """The expert-parallel group. Rank r holds the r-th contiguous slice of each layer's experts.

    If `process_group` is None, this rank holds all the experts.
    """

    def connect(self, device: torch.device) -> None:
        """Run a small all-to-all, so that NCCL allocates its buffers while there is still free memory."""
        self.all_to_all(torch.zeros(self.size, device=device), [1] * self.size, [1] * self.size)

    def all_gather(self, local: Tensor) -> Tensor:
        """Concatenate every rank's tensor along the first dimension."""
        gathered = local.new_empty(self.size * len(local), *local.shape[1:])
        with self.waiting():
            dist.all_gather(list(gathered.chunk(self.size)), local.contiguous(), self.process_group)
        return gathered

    def exchange_counts(self, rows: Tensor, goes_to: Tensor) -> tuple[Tensor, Tensor]:
        """All-gather every rank's routing counts and copy them to the CPU, which is a host-device sync.

        rows: [experts], how many of this rank's tokens chose each expert.
        goes_to: [ranks, tokens], whether each of this rank's tokens is sent to each rank.

        Returns two tensors of counts. The first, [senders, experts], is how many of each rank's tokens chose each
        expert. The second, [senders, receivers], is how many tokens each rank sends to each rank.
        """
        counts = self.all_gather(torch.cat([rows, goes_to.sum(1)])[None]).cpu()
        return counts[:, : len(rows)].contiguous(), counts[:, len(rows) :]

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` rows to rank r, and receive `received[r]` rows from it."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        with self.waiting():
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.process_group)
        return arrived

    def all_to_all_with_grad(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Run `all_to_all` with autograd: the backward pass sends each row's gradient back to the row's sender."""

        def send(tensor: Tensor) -> Tensor:
            return self.all_to_all(tensor, sent, received)

        def send_back(grad: Tensor) -> Tensor:
            return self.all_to_all(grad, received, sent)

        return AllToAll.apply(rows, send, send_back)
