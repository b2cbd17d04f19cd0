"""The ranks that share each sequence under context parallelism, and the transfers between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from launcher.parallel.rank_group import RankGroup

# Tells the watchdog that a rank which is stuck here is waiting for another.
WAITS_FOR_OTHER_RANKS = True


@dataclass(frozen=True)
class ContextGroup(RankGroup):
    """The ranks that split each sequence among them. Without a process group, sequences are not split."""

    def connect(self, device: torch.device, trades: bool, circulates: bool) -> None:
        """Make a small transfer of each kind in use. NCCL takes its buffers at the first, which needs room."""
        if self.process_group and trades:
            self.all_to_all(torch.zeros(self.size, device=device))
        if self.process_group and circulates:
            connect_neighbours(self.process_group, device)

    def send_to_next(self, *tensors: torch.Tensor, into: Sequence[torch.Tensor] = ()) -> "Transfer":
        """Start sending to the next rank of the ring, and receiving from the previous one, `into` these if given."""
        received = list(into) or [torch.empty_like(tensor) for tensor in tensors]
        return Transfer(self, _shift(self.process_group, tensors, received), list(tensors), received)

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Send part r to rank r. Part r of the result is what rank r sent here."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        with self.waiting():
            dist.all_to_all_single(received, parts, group=self.process_group)
        return received

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Sum some values over the ranks. Each rank's own part gets the gradient of the sum."""
        if not self.process_group:
            return values
        total = values.detach().clone()
        with self.waiting():
            dist.all_reduce(total, group=self.process_group)
        return total + (values - values.detach())

    def all_to_all_with_grad(self, parts: torch.Tensor) -> torch.Tensor:
        """Do as `all_to_all` does, with gradients."""
        return _AllToAll.apply(parts, self)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, group: ContextGroup) -> torch.Tensor:
        ctx.group = group
        return group.all_to_all(parts)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.group.all_to_all(grad), None


@dataclass
class Transfer:
    group: ContextGroup
    requests: list[dist.Work]
    sent: list[torch.Tensor]
    received: list[torch.Tensor]

    def wait(self) -> list[torch.Tensor]:
        with self.group.waiting():
            for request in self.requests:
                request.wait()
        # The requests hold on to what was sent.
        received, self.requests, self.sent, self.received = self.received, [], [], []
        return received


def connect_neighbours(group: dist.ProcessGroup, device: torch.device) -> None:
    """Send one number to the next rank, so that NCCL takes its buffers for that while there is room."""
    sent, received = torch.zeros(2, 1, device=device)
    for request in _shift(group, [sent], [received]) if group.size() > 1 else []:
        request.wait()


def _shift(group: Any, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> list[dist.Work]:
    after, before = (group.rank() + 1) % group.size(), (group.rank() - 1) % group.size()
    operations = [dist.P2POp(dist.isend, tensor, group=group, group_peer=after) for tensor in sent]
    operations += [dist.P2POp(dist.irecv, tensor, group=group, group_peer=before) for tensor in received]
    return dist.batch_isend_irecv(operations)
