"""RMS norms. A zero-centred one, as in Gemma and Qwen3.5, multiplies by 1 + weight, and so has an `offset` of 1."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.kernels import operators

# Up to torch 2.12, the CUDA kernel's offsets are 32-bit, and it silently writes zeros past them.
_MOST_ELEMENTS = 2**31 - 1
# A trained weight's gradient is first summed in so many parts, which is enough programs to fill any card.
_PARTIAL_SUMS = 256


def plain_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps) * (weight + offset)


def torch_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Normalize on PyTorch's fused operator, which computes in fp32. The result has the type of `hidden`."""
    if hidden.numel() > _MOST_ELEMENTS:
        parts = hidden.flatten(0, -2).split(_MOST_ELEMENTS // len(weight))
        return torch.cat([torch_norm(part, weight, eps, offset) for part in parts]).view(hidden.shape)
    # Autocast would first copy the input to fp32, and the operator is fused only where both types agree.
    with torch.autocast(hidden.device.type, enabled=False):
        weight = weight.to(hidden.dtype)
        if not offset:
            return functional.rms_norm(hidden, weight.shape, weight, eps)
        normalized = functional.rms_norm(hidden, weight.shape, None, eps)
        return torch.addcmul(normalized, normalized, weight)  # In 16 bits, 1 + weight would round a small one away.


def triton_offset_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Normalize on a Triton kernel, whose offset is always 1."""
    return _OffsetNorm.apply(hidden.reshape(-1, len(weight)).contiguous(), weight, eps).view(hidden.shape)


class _OffsetNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, inverse_rms = torch.empty_like(hidden), hidden.new_empty(len(hidden), dtype=torch.float32)
        operators.offset_norm(out, inverse_rms, hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        hidden_grad, is_trained = torch.empty_like(hidden), ctx.needs_input_grad[1]
        sums = hidden.new_empty(_PARTIAL_SUMS, len(weight), dtype=torch.float32) if is_trained else None
        operators.offset_norm_backward(hidden_grad, sums, grad.contiguous(), hidden, weight, inverse_rms)
        return hidden_grad, None if sums is None else sums.sum(0).to(weight.dtype), None
