"""The global norm of sharded gradients, and clipping by that norm without a host-device sync."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

# When training hangs, the watchdog inspects each rank's stack to find the rank at fault. This flag tells the watchdog
# that a rank which is blocked in this file's code is only waiting for another rank.
WAITS_FOR_OTHER_RANKS = True


def global_norm(gradients: dict[str, Tensor], copies: Callable[[str], int], losses: Tensor) -> Tensor:
    """Return the L2 norm of all ranks' gradients, or NaN if any rank's `losses` are not finite.

    `copies(name)` is the number of ranks that hold a copy of the gradient `name`. Each squared norm is divided by that
    number, so that a replicated gradient counts only once.
    """
    by_copies: dict[int, list[Tensor]] = {}
    for name, gradient in gradients.items():
        is_16_bit = gradient.dtype != torch.float32
        part = torch.linalg.vector_norm(gradient, dtype=torch.float32) if is_16_bit else gradient
        by_copies.setdefault(copies(name), []).append(part)
    squares = (losses.double() * 0).sum()  # Start the sum of squares at zero, or at NaN if any loss is not finite.
    for count, parts in by_copies.items():
        squares += nn.utils.get_total_norm(parts).double() ** 2 / count
    dist.all_reduce(squares)
    return squares.sqrt()


def clipping_divisor(norm: Tensor, clip: float | None) -> Tensor:
    """Return the number by which to divide the gradients so that their norm is at most `clip`.

    The result is not finite if `norm` is not finite.
    """
    return ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.where(norm.isfinite(), 1, norm)
