"""Small collectives over all ranks, on CPU tensors and Python objects."""

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from launcher.parallel.signing import signed, verified

T = TypeVar("T")


def sum_over_ranks(values: Sequence[float]) -> list[float]:
    total = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(total)
    return total.tolist()


def gather_from_ranks(value: T) -> list[T]:
    """All-gather a Python object, as `dist.all_gather_object` does.

    Unpickling can run code. So each pickle is signed with a secret key that only this job's processes have, and the
    signature is checked before unpickling.
    """
    message = _as_tensor(signed(value))
    lengths = [0] * dist.get_world_size()
    lengths[dist.get_rank()] = len(message)
    lengths = list(map(int, sum_over_ranks(lengths)))
    padded = [torch.empty(max(lengths), dtype=torch.uint8) for _ in lengths]
    dist.all_gather(padded, torch.nn.functional.pad(message, (0, max(lengths) - len(message))))
    return [verified(buffer[:length].numpy().tobytes()) for buffer, length in zip(padded, lengths, strict=True)]


def from_first_rank(value: T | None) -> T:
    """Broadcast a Python object from rank 0. The other ranks' `value` is ignored.

    The pickle is signed with a secret key that only this job's processes have, and is verified before it is unpickled.
    """
    message = _as_tensor(signed(value))
    length = torch.tensor([len(message)])
    dist.broadcast(length, 0)
    if dist.get_rank() > 0:
        message = torch.empty(int(length), dtype=torch.uint8)
    dist.broadcast(message, 0)
    return verified(message.numpy().tobytes())


def _as_tensor(message: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)


def barrier() -> None:
    """Wait for every rank. Unlike `dist.barrier`, this never touches a GPU."""
    sum_over_ranks([0])
