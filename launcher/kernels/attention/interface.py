"""The attention function that shardfit registers with transformers' `AttentionInterface`."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from launcher.hardware.devices import compute_dtype
from launcher.kernels.attention.backends.base import Kernel, Scoring

IMPLEMENTATION = "shardfit"
# The name of the attribute in which shardfit stores an attention module's sliding-window size. It is stored on the
# module because not every model passes its window to the attention function.
WINDOW_ATTRIBUTE = "shardfit_window"
# The name of the attribute that holds an attention module's own kernel. It is set only on modules that use a different
# kernel from the rest of the model.
KERNEL_ATTRIBUTE = "shardfit_kernel"

# An attention function, such as a `RingAttention`. Its arguments are q, k, v, a `Scoring`, the sliding window's size,
# the attention sinks' logits and the kernel.
Attention = Callable[[Tensor, Tensor, Tensor, Scoring, int | None, Tensor | None, Kernel | None], Tensor]
# The attention function for the micro-batch that is now running. It is passed in a context variable because not every
# model forwards keyword arguments to its attention function.
running_attention: ContextVar[Attention | None] = ContextVar("attention", default=None)


def padded_head_dim(query: Tensor, value: Tensor) -> int:
    """Return the head_dim to pad to. Fused kernels need a multiple of 8 that is the same for queries and values."""
    return -(-max(query.shape[-1], value.shape[-1]) // 8) * 8


# Not compiled: the document lengths differ between micro-batches, so torch would recompile this for each one.
@torch.compiler.disable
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
    """Reshape q, k and v to [tokens, heads, head_dim], and call the attention function in `running_attention`.

    query: [1, heads, tokens, head_dim]; key, value: [1, num_kv_heads, tokens, head_dim].
    s_aux: [heads], the logits of the attention sinks, if the model has any.

    Returns the output as [1, tokens, heads, head_dim], and None for the attention weights.
    """
    attention = running_attention.get()
    assert attention, "this model runs only inside `TokenMixer.running`"
    dtype = compute_dtype(value)
    head_dim = padded_head_dim(query, value)

    def kernel_layout(tensor: Tensor) -> Tensor:
        tensor = tensor.squeeze(0).transpose(0, 1).to(dtype)
        if tensor.shape[-1] < head_dim:
            tensor = pad(tensor, (0, head_dim - tensor.shape[-1]))
        is_aligned = tensor.stride(2) == 1 and not any(n % 8 for n in (*tensor.stride()[:2], tensor.storage_offset()))
        return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)

    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    window = getattr(module, WINDOW_ATTRIBUTE, None)
    kernel = getattr(module, KERNEL_ATTRIBUTE, None)
    out = attention(kernel_layout(query), kernel_layout(key), kernel_layout(value), scoring, window, s_aux, kernel)
    out = out if value.shape[-1] == head_dim else out[..., : value.shape[-1]]
    return out.contiguous().unsqueeze(0), None  # Some models call `view` on the output, so it must be contiguous.
