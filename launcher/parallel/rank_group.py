"""Code that context and expert parallelism share: a process group wrapper, and an all-to-all with autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class RankGroup:
    """A process group, or this rank alone if `process_group` is None.

    Every wait for the other ranks runs inside `with self.waiting():`. That context manager pauses the timer that
    measures this rank's compute time.
    """

    process_group: dist.ProcessGroup | None = None
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def size(self) -> int:
        return self.process_group.size() if self.process_group else 1

    @property
    def rank(self) -> int:
        return self.process_group.rank() if self.process_group else 0


class AllToAll(torch.autograd.Function):
    """An all-to-all with autograd.

    The forward pass calls `send` on the tensor. The backward pass calls `send_back` on the gradient, which returns each
    row's gradient to the rank that sent the row.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, send: Collective, send_back: Collective) -> Tensor:
        ctx.send_back = send_back
        return send(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.send_back(grad), None, None
