"""The context-parallel group: the ranks that each hold a shard of the same sequences, and their collectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from launcher.parallel.rank_group import AllToAll, RankGroup

# When a job hangs, `launch/watchdog.py` reads each rank's stack to find the rank that caused the hang. This flag tells
# it that a rank stuck in this module is only waiting for another rank.
WAITS_FOR_OTHER_RANKS = True


@dataclass(frozen=True)
class ContextGroup(RankGroup):
    """The group of ranks that each hold a part of the same sequences.

    If `process_group` is None, this rank holds whole sequences.
    """

    def connect(self, device: torch.device, uses_all_to_all: bool, uses_ring: bool) -> None:
        """Run a tiny all-to-all if `uses_all_to_all`, and a tiny send to the next rank if `uses_ring`.

        NCCL allocates its buffers on first use. These tiny transfers make NCCL allocate the buffers now, before
        training fills the GPU's memory.
        """
        if self.process_group and uses_all_to_all:
            self.all_to_all(torch.zeros(self.size, device=device))
        if self.process_group and uses_ring:
            connect_neighbours(self.process_group, device)

    def send_to_next(self, *tensors: torch.Tensor, into: Sequence[torch.Tensor] = ()) -> "Transfer":
        """Start sending `tensors` to the next rank of the ring, and receiving the previous rank's tensors.

        The tensors are received into the buffers `into`. If `into` is empty, new buffers are allocated.
        """
        received = list(into) or [torch.empty_like(tensor) for tensor in tensors]
        return Transfer(self, _shift(self.process_group, tensors, received), list(tensors), received)

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Send `parts[r]` to rank r, and return a tensor whose row r is what rank r sent to this rank.

        `parts` and the result both have shape [ranks, ...].
        """
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        with self.waiting():
            dist.all_to_all_single(received, parts, group=self.process_group)
        return received

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Sum `values` over the group, with autograd.

        The backward pass does not communicate. It passes the result's gradient unchanged to this rank's `values`.
        """
        if not self.process_group:
            return values
        total = values.detach().clone()
        with self.waiting():
            dist.all_reduce(total, group=self.process_group)
        return total + (values - values.detach())

    def all_to_all_with_grad(self, parts: torch.Tensor) -> torch.Tensor:
        """Run `all_to_all` with autograd: the backward pass is the same all-to-all on the gradients."""
        return AllToAll.apply(parts, self.all_to_all, self.all_to_all)


@dataclass
class Transfer:
    """A step of ring communication in progress: a send to the next rank and a receive from the previous rank."""

    group: ContextGroup
    requests: list[dist.Work]
    sent: list[torch.Tensor]
    received: list[torch.Tensor]

    def wait(self) -> list[torch.Tensor]:
        """Wait for the transfer to finish, and return the received tensors."""
        with self.group.waiting():
            for request in self.requests:
                request.wait()
        received = self.received
        # Drop every reference to the buffers, so that they can be freed. The requests are dropped too, because they
        # hold references to the sent tensors.
        self.requests = []
        self.sent = []
        self.received = []
        return received


def connect_neighbours(group: dist.ProcessGroup, device: torch.device) -> None:
    """Send a number to the next rank, so that NCCL allocates its point-to-point buffers while memory is still free."""
    sent, received = torch.zeros(2, 1, device=device)
    if group.size() > 1:
        for request in _shift(group, [sent], [received]):
            request.wait()


def _shift(group: Any, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> list[dist.Work]:
    next_rank = (group.rank() + 1) % group.size()
    previous_rank = (group.rank() - 1) % group.size()
    operations = [dist.P2POp(dist.isend, tensor, group=group, group_peer=next_rank) for tensor in sent]
    operations += [dist.P2POp(dist.irecv, tensor, group=group, group_peer=previous_rank) for tensor in received]
    return dist.batch_isend_irecv(operations)
