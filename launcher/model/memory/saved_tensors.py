"""Giving autograd something to save in place of a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor


class Retrievable(Protocol):
    def take(self) -> Tensor: ...


@contextmanager
def saved_as(tensor: Tensor, stand_in: Retrievable) -> Iterator[None]:
    # Autograd keeps its hooks for the whole pass, so they must not hold either of the two.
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
