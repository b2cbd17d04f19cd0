"""Our attention, as transformers calls it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from launcher.hardware.devices import compute_dtype
from launcher.kernels.attention.backends.base import Kernel, Scoring

IMPLEMENTATION = "shardfit"
# Set on an attention module whose mask is a sliding window. Not every model passes that on as an argument.
WINDOW_ATTRIBUTE = "shardfit_window"
# Set on one that takes another kernel than most of the model does.
KERNEL_ATTRIBUTE = "shardfit_kernel"

Attention = Callable[[Tensor, Tensor, Tensor, Scoring, int | None, Tensor | None, Kernel | None], Tensor]
# That of the micro-batch which is running. Not every model hands keyword arguments down to its attention.
running_attention: ContextVar[Attention | None] = ContextVar("attention", default=None)


def padded_head_dim(query: Tensor, value: Tensor) -> int:
    """Give the head width for fused kernels, which need one for queries and values, and a multiple of 8."""
    return -(-max(query.shape[-1], value.shape[-1]) // 8) * 8


@torch.compiler.disable  # Its blocks differ from one micro-batch to the next.
def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and gives (1, tokens, heads, width)."""
    attention = running_attention.get()
    assert attention, "this model runs only inside `Mixing.running`"
    dtype, width = compute_dtype(value), padded_head_dim(query, value)

    def by_token(tensor: Tensor) -> Tensor:
        tensor = tensor.squeeze(0).transpose(0, 1).to(dtype)
        if tensor.shape[-1] < width:
            tensor = pad(tensor, (0, width - tensor.shape[-1]))
        is_aligned = tensor.stride(2) == 1 and not any(n % 8 for n in (*tensor.stride()[:2], tensor.storage_offset()))
        return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)

    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    window, kernel = getattr(module, WINDOW_ATTRIBUTE, None), getattr(module, KERNEL_ATTRIBUTE, None)
    out = attention(by_token(query), by_token(key), by_token(value), scoring, window, s_aux, kernel)
    out = out if value.shape[-1] == width else out[..., : value.shape[-1]]
    return out.contiguous().unsqueeze(0), None  # Some models take a view of it.
