"""Making RoPE scaling that depends on the sequence length (dynamic, longrope) use the right length.

All ranks must use the length of the whole sequence, and earlier micro-batches must not affect that length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.wrapping import Forward, wrap_forward


def scale_by_whole_sequence(model: nn.Module, last_position: Callable[[], int]) -> None:
    """Make length-dependent RoPE scaling use `last_position()` as the largest position, whichever tokens a rank has."""
    for module in model.modules():
        if hasattr(module, "rope_type") and any(True for _ in module.buffers(recurse=False)):
            wrap_forward(module, partial(_scaled, last_position))


def _scaled(
    last_position: Callable[[], int], forward: Forward, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # transformers keeps the frequencies for the longest sequence that it has seen. Call it with only position 0 to
    # reset them, so that earlier micro-batches have no effect.
    forward(x, position_ids[..., :1] * 0, *args, **kwargs)
    # transformers scales RoPE by the largest position that it is given. Under context parallelism, the sequence's last
    # position may be on another rank. So append that position to the input, and drop it from the result.
    widened = torch.cat([position_ids, torch.full_like(position_ids[..., :1], last_position())], dim=-1)
    result = forward(x, widened, *args, **kwargs)
    return result[..., :-1, :] if isinstance(result, Tensor) else tuple(part[..., :-1, :] for part in result)
