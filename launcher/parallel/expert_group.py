"""The ranks that divide a mixture's experts among them, and the tokens' travel between those ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.parallel.rank_group import RankGroup

# The most routed tokens that a rank takes at once, over the most that a rank sends. The planner prices this much.
IMBALANCE = 1.25


@dataclass(frozen=True)
class ExpertGroup(RankGroup):
    """Rank r owns the r-th run of each layer's experts. Without a process group, this rank has them all."""

    def connect(self, device: torch.device) -> None:
        """Make a small transfer. NCCL takes its buffers at the first, which needs room."""
        self.all_to_all(torch.zeros(self.size, device=device), [1] * self.size, [1] * self.size)

    def all_gather(self, own: Tensor) -> Tensor:
        """Join every rank's tensor along the first dimension."""
        everyones = own.new_empty(self.size * len(own), *own.shape[1:])
        with self.waiting():
            dist.all_gather(list(everyones.chunk(self.size)), own.contiguous(), self.process_group)
        return everyones

    def exchange_counts(self, rows: Tensor, goes_to: Tensor) -> tuple[Tensor, Tensor]:
        """Bring every rank's counts to the host, which waits for the device.

        rows: [experts], how often this rank's tokens chose each; goes_to: [ranks, tokens], where each token goes.
        Returns the rows as [senders, experts], and the tokens as [senders, receivers].
        """
        everyones = self.all_gather(torch.cat([rows, goes_to.sum(1)])[None]).cpu()
        return everyones[:, : len(rows)].contiguous(), everyones[:, len(rows) :]

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` rows to rank r, and take `received[r]` from it."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        with self.waiting():
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.process_group)
        return arrived

    def all_to_all_with_grad(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Do as `all_to_all` does, with gradients."""
        return _AllToAll.apply(rows, self, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ExpertGroup, sent: list[int], received: list[int]) -> Tensor:
        ctx.group, ctx.sizes = group, (received, sent)
        return group.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.group.all_to_all(grad, *ctx.sizes), None, None, None
