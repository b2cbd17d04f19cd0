"""A frozen linear module and its LoRA update as one operation: `x W.T + bias + scaling * (x A.T) B.T`.

With separate modules, the LoRA update and the frozen matmul's result would each be written to memory and then added.
Here the update is written first, and the frozen matmul accumulates into that buffer, so the addition takes no extra
time. The backward pass does the same for the input's gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class FrozenLinear:
    """A frozen linear module's parameters.

    `weight` may be quantized. The field `matrix` is a function that takes `weight` and returns it dequantized, with the
    shape [out_features, in_features].
    """

    weight: Tensor
    bias: Tensor | None
    matrix: Callable[[Tensor], Tensor]


def lora_linear(
    inputs: Tensor, dropped: Tensor | None, frozen: FrozenLinear, a: Tensor, b: Tensor, scaling: float
) -> Tensor:
    """Apply a frozen linear module plus its LoRA update, in the dtype of `inputs`.

    inputs: [..., in_features].
    dropped: [..., in_features], the inputs after LoRA's dropout, or None without dropout.
    a: [rank, in_features]; b: [out_features, rank].
    """
    with torch.autocast(inputs.device.type, enabled=False):
        out = _Update.apply(inputs, dropped, a, b, frozen, scaling)
        # Add the frozen matmul without autograd, since `_Update.backward` already computes its gradient.
        #
        # The matmul deliberately runs after `_Update` has saved its tensors. Activation checkpointing stops recomputing
        # a block once the last saved tensor is restored. So if this module ends a checkpointed block, the recomputation
        # stops before this large matmul, which saves time.
        with torch.no_grad():
            _rows(out).addmm_(_rows(inputs), frozen.matrix(frozen.weight).to(inputs.dtype).T)
    return out


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])


class _Update(torch.autograd.Function):
    """The autograd function of `lora_linear`.

    The forward pass computes only the bias plus the LoRA update, and the caller adds the frozen matmul to that result.
    The backward pass computes the gradients of the whole sum, including the frozen matmul.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, a: Tensor, b: Tensor, frozen: FrozenLinear, scaling: float
    ) -> Tensor:
        lora_input = inputs if dropped is None else dropped
        ctx.matrix = frozen.matrix
        ctx.scaling = scaling
        ctx.has_dropout = dropped is not None
        ctx.grad_dtype = a.dtype
        a, b = a.to(inputs.dtype), b.to(inputs.dtype)
        low_rank = _scaled_matmul(_rows(lora_input), a.T, scaling)  # [tokens, rank]
        out = inputs.new_empty(*inputs.shape[:-1], len(b))
        if frozen.bias is None:
            torch.mm(low_rank, b.T, out=_rows(out))
        else:
            torch.addmm(frozen.bias.to(out.dtype), low_rank, b.T, out=_rows(out))
        ctx.save_for_backward(lora_input, low_rank, a, b, frozen.weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lora_input, low_rank, a, b, weight = ctx.saved_tensors
        grad = _rows(grad)
        with torch.autocast(grad.device.type, enabled=False):
            low_rank_grad = _scaled_matmul(grad, b, ctx.scaling)
            a_grad = _matmul_as(ctx.grad_dtype, low_rank_grad.T, _rows(lora_input))
            b_grad = _matmul_as(ctx.grad_dtype, grad.T, low_rank)
            if not ctx.needs_input_grad[0]:
                return None, None, a_grad, b_grad, None, None
            lora_input_grad = lora_input.new_empty(lora_input.shape)
            torch.mm(low_rank_grad, a, out=_rows(lora_input_grad))
            matrix = ctx.matrix(weight).to(grad.dtype)
            if ctx.has_dropout:
                return (grad @ matrix).view(lora_input.shape), lora_input_grad, a_grad, b_grad, None, None
            _rows(lora_input_grad).addmm_(grad, matrix)
        return lora_input_grad, None, a_grad, b_grad, None, None


def _scaled_matmul(left: Tensor, right: Tensor, scaling: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scaling)


def _matmul_as(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in `dtype`. cuBLAS can write fp32 directly from 16-bit inputs; the CPU needs a cast."""
    if dtype == left.dtype or left.is_cpu:
        return (left @ right).to(dtype)
    return torch.mm(left, right, out_dtype=dtype)
