"""Length-dependent rotary scaling, taken from the whole sequence and from nothing else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.wrapping import Forward, wrap_forward


def scale_by_whole_sequence(model: nn.Module, last_position: Callable[[], int]) -> None:
    for module in model.modules():
        if hasattr(module, "rope_type") and any(True for _ in module.buffers(recurse=False)):
            wrap_forward(module, partial(_scaled, last_position))


def _scaled(
    last_position: Callable[[], int], forward: Forward, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # transformers remembers the longest sequence so far, until a short one resets it.
    forward(x, position_ids[..., :1] * 0, *args, **kwargs)
    # And it scales by the largest position that it is given, which may lie with another rank.
    widened = torch.cat([position_ids, torch.full_like(position_ids[..., :1], last_position())], dim=-1)
    result = forward(x, widened, *args, **kwargs)
    return result[..., :-1, :] if isinstance(result, Tensor) else tuple(part[..., :-1, :] for part in result)
