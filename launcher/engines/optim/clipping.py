"""The norm of gradients that are spread over ranks, and clipping by it without waiting for the device."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

# Tells the watchdog that a rank which is stuck here is waiting for another.
WAITS_FOR_OTHER_RANKS = True


def global_norm(gradients: dict[str, Tensor], copies: Callable[[str], int], losses: Tensor) -> Tensor:
    """Compute the norm of all ranks' gradients, each held by `copies` ranks. It is NaN if a loss is not finite."""
    by_copies: dict[int, list[Tensor]] = {}
    for name, gradient in gradients.items():
        is_coarse = gradient.dtype != torch.float32
        part = torch.linalg.vector_norm(gradient, dtype=torch.float32) if is_coarse else gradient
        by_copies.setdefault(copies(name), []).append(part)
    squares = (losses.double() * 0).sum()
    for count, some in by_copies.items():
        squares += nn.utils.get_total_norm(some).double() ** 2 / count
    dist.all_reduce(squares)
    return squares.sqrt()


def clipping_divisor(norm: Tensor, clip: float | None) -> Tensor:
    """Return what to divide the gradients by. It is not finite if their norm is not."""
    return ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.where(norm.isfinite(), 1, norm)
