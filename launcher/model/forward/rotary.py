"""Making length-dependent RoPE scaling (dynamic, longrope) agree between ranks and ignore earlier micro-batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.wrapping import Forward, wrap_forward


def scale_by_whole_sequence(model: nn.Module, last_position: Callable[[], int]) -> None:
    """Make the model's RoPE modules scale as if their largest position were `last_position()`."""
    for module in model.modules():
        if hasattr(module, "rope_type") and any(True for _ in module.buffers(recurse=False)):
            wrap_forward(module, partial(_scaled, last_position))


def _scaled(
    last_position: Callable[[], int], forward: Forward, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # transformers remembers the longest sequence that it has seen. A call with only position 0 resets that.
    forward(x, position_ids[..., :1] * 0, *args, **kwargs)
    # transformers scales by the largest position that it is given, which under context parallelism may be on another
    # rank. So append that position, and drop it from the result.
    widened = torch.cat([position_ids, torch.full_like(position_ids[..., :1], last_position())], dim=-1)
    result = forward(x, widened, *args, **kwargs)
    return result[..., :-1, :] if isinstance(result, Tensor) else tuple(part[..., :-1, :] for part in result)
