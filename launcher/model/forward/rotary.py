"""Setting the sequence length for dynamic and longrope RoPE scaling, whose frequencies depend on that length.

Every rank must use the whole sequence's length, even if it holds only a shard of that sequence. The lengths of earlier
micro-batches must have no effect."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.wrapping import Forward, wrap_forward


def scale_by_whole_sequence(model: nn.Module, last_position: Callable[[], int]) -> None:
    """Make the model's RoPE modules compute their frequencies for a sequence that ends at `last_position()`.

    Dynamic and longrope scaling would otherwise use the largest position among this rank's tokens, which may be only
    part of the sequence.
    """
    for module in model.modules():
        if hasattr(module, "rope_type") and any(True for _ in module.buffers(recurse=False)):
            wrap_forward(module, partial(_scaled, last_position))


def _scaled(
    last_position: Callable[[], int], forward: Forward, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # transformers' RoPE module caches the frequencies for the longest sequence that it has seen. Calling the module
    # with only position 0 resets that cache, so that earlier micro-batches have no effect.
    forward(x, position_ids[..., :1] * 0, *args, **kwargs)
    # transformers scales RoPE by the largest position that it is given. Under context parallelism, the sequence's last
    # position may be on another rank. So append that position to the input, and drop it from the result.
    widened = torch.cat([position_ids, torch.full_like(position_ids[..., :1], last_position())], dim=-1)
    result = forward(x, widened, *args, **kwargs)
    return result[..., :-1, :] if isinstance(result, Tensor) else tuple(part[..., :-1, :] for part in result)
