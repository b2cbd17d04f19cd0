"""Small collectives among all ranks, on the host."""

from collections.abc import Sequence
from typing import TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")


def sum_over_ranks(values: Sequence[float]) -> list[float]:
    total = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(total)
    return total.tolist()


def gather_from_ranks(own: T) -> list[T]:
    everyones = [own] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones


def from_first_rank(own: T | None) -> T:
    holder = [own]
    dist.broadcast_object_list(holder, 0, device=torch.device("cpu"))
    return cast(T, holder[0])


def barrier() -> None:
    """Wait for every rank. Unlike `dist.barrier`, this never touches a GPU."""
    sum_over_ranks([0])
