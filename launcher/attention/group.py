"""The ranks that share each row, and the transfers between them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class ContextGroup:
    """Without a process group, rows are not split."""

    process_group: dist.ProcessGroup | None = None
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def size(self) -> int:
        return self.process_group.size() if self.process_group else 1

    @property
    def rank(self) -> int:
        return self.process_group.rank() if self.process_group else 0

    def connect(self, device: torch.device, trades_heads: bool) -> None:
        """Make one small transfer. NCCL takes its buffers at the first, and must do so while there is room."""
        if trades_heads:
            self.trade(torch.zeros(self.size, device=device))
        elif self.size > 1:
            self.pass_on(torch.zeros(1, device=device)).wait()

    def pass_on(self, *tensors: torch.Tensor, into: Sequence[torch.Tensor] = ()) -> "Transfer":
        """Start sending to the next rank of the ring, and receiving from the previous one, `into` these if given."""
        group, after, before = self.process_group, (self.rank + 1) % self.size, (self.rank - 1) % self.size
        received = list(into) or [torch.empty_like(tensor) for tensor in tensors]
        operations = [dist.P2POp(dist.isend, tensor, group=group, group_peer=after) for tensor in tensors]
        operations += [dist.P2POp(dist.irecv, tensor, group=group, group_peer=before) for tensor in received]
        return Transfer(self, dist.batch_isend_irecv(operations), list(tensors), received)

    def trade(self, parts: torch.Tensor) -> torch.Tensor:
        """Send part r to rank r. Part r of the result is what rank r sent here."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        with self.waiting():
            dist.all_to_all_single(received, parts, group=self.process_group)
        return received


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
