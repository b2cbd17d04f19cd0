"""Making autograd save a substitute object instead of a tensor. The backward pass asks that object for the tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor


class Retrievable(Protocol):
    def take(self) -> Tensor: ...


@contextmanager
def saved_as(tensor: Tensor, stand_in: Retrievable) -> Iterator[None]:
    """Within this block, autograd saves `stand_in` in place of `tensor`. Unpacking calls `stand_in.take()`."""
    # Autograd keeps the pack and unpack hooks until the backward pass ends, so they must not keep `tensor` or
    # `stand_in` alive. The hooks know `tensor` only by its id. They reach `stand_in` only through this dict, which is
    # cleared on exit.
    stand_ins = {id(tensor): stand_in}

    def pack(saved: Tensor) -> Tensor | Retrievable:
        return stand_ins.get(id(saved)) or saved.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield
    finally:
        stand_ins.clear()


def _unpack(saved: Tensor | Retrievable) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.take()
