"""What the context-parallel and expert-parallel groups have in common."""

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

    `waiting` makes a context that is entered around each wait for the other ranks, so that the wait is not timed as
    computing.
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
    """An all-to-all with autograd. `send` moves the tensor, and `send_back` returns its gradient by the same routes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, send: Collective, send_back: Collective) -> Tensor:
        ctx.send_back = send_back
        return send(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.send_back(grad), None, None
