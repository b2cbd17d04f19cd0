"""A frozen linear module and its LoRA update as one operation: `x W.T + bias + scaling * (x A.T) B.T`.

Run as modules, the update and the frozen product are each written to memory and then added, and so are their
gradients. Here the update is written first, and the frozen matmul accumulates into it, which costs that matmul no
time. The backward pass does the same for the input's gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class FrozenLinear:
    """A frozen module's parameters. `matrix` turns the stored `weight` into [outputs, inputs], and may dequantize."""

    weight: Tensor
    bias: Tensor | None
    matrix: Callable[[Tensor], Tensor]


def lora_linear(
    inputs: Tensor, dropped: Tensor | None, frozen: FrozenLinear, a: Tensor, b: Tensor, scaling: float
) -> Tensor:
    """Compute in the type of `inputs`. `dropped` is the inputs after LoRA's dropout, if it has any.

    inputs, dropped: [..., inputs]; a: [rank, inputs]; b: [outputs, rank].
    """
    with torch.autocast(inputs.device.type, enabled=False):
        out = _Update.apply(inputs, dropped, a, b, frozen, scaling)
        # `_Update` gives this product's gradient too. It runs last and unrecorded, because activation checkpointing
        # stops as soon as it has all saved tensors again, and so skips the largest matmul at the end of a block.
        with torch.no_grad():
            _rows(out).addmm_(_rows(inputs), frozen.matrix(frozen.weight).to(inputs.dtype).T)
    return out


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, a: Tensor, b: Tensor, frozen: FrozenLinear, scaling: float
    ) -> Tensor:
        adapted = inputs if dropped is None else dropped
        ctx.matrix, ctx.scaling, ctx.has_dropout, ctx.grad_dtype = frozen.matrix, scaling, dropped is not None, a.dtype
        a, b = a.to(inputs.dtype), b.to(inputs.dtype)
        narrow = _scaled_matmul(_rows(adapted), a.T, scaling)  # [tokens, rank]
        out = inputs.new_empty(*inputs.shape[:-1], len(b))
        if frozen.bias is None:
            torch.mm(narrow, b.T, out=_rows(out))
        else:
            torch.addmm(frozen.bias.to(out.dtype), narrow, b.T, out=_rows(out))
        ctx.save_for_backward(adapted, narrow, a, b, frozen.weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adapted, narrow, a, b, weight = ctx.saved_tensors
        grad = _rows(grad)
        with torch.autocast(grad.device.type, enabled=False):
            narrow_grad = _scaled_matmul(grad, b, ctx.scaling)
            a_grad = _matmul_as(ctx.grad_dtype, narrow_grad.T, _rows(adapted))
            b_grad = _matmul_as(ctx.grad_dtype, grad.T, narrow)
            if not ctx.needs_input_grad[0]:
                return None, None, a_grad, b_grad, None, None
            adapted_grad = adapted.new_empty(adapted.shape)
            torch.mm(narrow_grad, a, out=_rows(adapted_grad))
            matrix = ctx.matrix(weight).to(grad.dtype)
            if ctx.has_dropout:
                return (grad @ matrix).view(adapted.shape), adapted_grad, a_grad, b_grad, None, None
            _rows(adapted_grad).addmm_(grad, matrix)
        return adapted_grad, None, a_grad, b_grad, None, None


def _scaled_matmul(left: Tensor, right: Tensor, scaling: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scaling)


def _matmul_as(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    """Multiply, with a result of that type. cuBLAS writes fp32 from 16-bit inputs itself, and the CPU cannot."""
    if dtype == left.dtype or left.is_cpu:
        return (left @ right).to(dtype)
    return torch.mm(left, right, out_dtype=dtype)
