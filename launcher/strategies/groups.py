"""Process groups, made once: each has threads and buffers, and a program may train many runs in turn."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_made: dict[tuple[Any, Hashable], Any] = {}


def made_once(key: Hashable, make: Callable[[], T]) -> T:
    """Every rank asks for the same keys in the same order."""
    if (dist.group.WORLD, key) not in _made:
        _made[dist.group.WORLD, key] = make()
    return _made[dist.group.WORLD, key]


def neighbours(purpose: str, size: int, device: torch.device) -> dist.ProcessGroup:
    """The group of `size` neighbouring ranks that this one is in, started."""
    return started(made_once((purpose, size), lambda: dist.new_subgroups(size)[0]), device)


def started(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """Use a group once, before any weights are loaded.

    NCCL sets it up at its first use, which needs all its ranks at once, and memory that torch's cache may later hold.
    """
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    return group
