"""The rotary embedding of Llama and most models since, which rotates channel i with channel i + width / 2."""

from typing import Any

import torch
from torch import Tensor

from launcher.kernels import operators


def plain_rotary(heads: Tensor, cos: Tensor, sin: Tensor, width: int) -> Tensor:
    """Rotate the first `width` channels of each head.

    heads: [batch, num_heads, tokens, head_dim].
    cos, sin: [batch or 1, tokens, width]; or half as wide, if both halves of a head use the same values.
    """
    first, second, rest = heads.split([width // 2, width // 2, heads.shape[-1] - width], -1)
    cos, sin = (table[:, None].tile(width // table.shape[-1]) for table in (cos, sin))
    return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def fused_rotary(heads: Tensor, cos: Tensor, sin: Tensor, width: int) -> Tensor:
    """Do the same in one pass. The result has the type of `heads`, and the tables get no gradient."""
    cos, sin = (table.expand(len(heads), -1, -1).contiguous() for table in (cos, sin))
    return _Rotary.apply(heads.transpose(1, 2), cos, sin, width).transpose(1, 2)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, width: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.width = width
        return _rotated(heads, cos, sin, width, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, ctx.width, backward=True), None, None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, width: int, backward: bool) -> Tensor:
    out = heads.new_empty(heads.shape)
    operators.rotate(out, heads if heads.stride(-1) == 1 else heads.contiguous(), cos, sin, width, backward)
    return out
