"""RMS norms, which scale by `weight + offset`. The offset is 1 in a zero-centred norm, as in Gemma and Qwen3.5."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.kernels import operators

# Up to torch 2.12, the CUDA `rms_norm` kernel uses 32-bit indices, and silently writes zeros past this many elements.
_MOST_ELEMENTS = 2**31 - 1
# The norm weight's gradient is computed as this many partial sums, one per Triton program. That is enough programs to
# keep any GPU busy.
_PARTIAL_SUMS = 256


def plain_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps) * (weight + offset)


def torch_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Apply PyTorch's fused `rms_norm`, which computes in fp32. The result has the dtype of `hidden`."""
    if hidden.numel() > _MOST_ELEMENTS:
        parts = hidden.flatten(0, -2).split(_MOST_ELEMENTS // len(weight))
        return torch.cat([torch_norm(part, weight, eps, offset) for part in parts]).view(hidden.shape)
    # Turn autocast off, because it would copy the input to fp32. Cast the weight to the input's dtype, because
    # `rms_norm` uses its fused kernel only if the two dtypes match.
    with torch.autocast(hidden.device.type, enabled=False):
        weight = weight.to(hidden.dtype)
        if not offset:
            return functional.rms_norm(hidden, weight.shape, weight, eps)
        normalized = functional.rms_norm(hidden, weight.shape, None, eps)
        # This computes `normalized * (1 + weight)` without forming `1 + weight`, which in 16 bits would round a small
        # weight away.
        return torch.addcmul(normalized, normalized, weight)


def triton_offset_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Apply the zero-centred RMS norm on a Triton kernel. `offset` is ignored, and always taken to be 1."""
    return _OffsetNorm.apply(hidden.reshape(-1, len(weight)).contiguous(), weight, eps).view(hidden.shape)


class _OffsetNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(hidden)
        inverse_rms = hidden.new_empty(len(hidden), dtype=torch.float32)
        operators.offset_norm(out, inverse_rms, hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        is_trained = ctx.needs_input_grad[1]
        sums = hidden.new_empty(_PARTIAL_SUMS, len(weight), dtype=torch.float32) if is_trained else None
        operators.offset_norm_backward(hidden_grad, sums, grad.contiguous(), hidden, weight, inverse_rms)
        return hidden_grad, None if sums is None else sums.sum(0).to(weight.dtype), None
