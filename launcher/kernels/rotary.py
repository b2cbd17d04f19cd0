"""The rotary embedding that Llama and most later models use. Channel i is paired with channel i + rotary_dim / 2."""

from typing import Any

import torch
from torch import Tensor

from launcher.kernels import operators


def plain_rotary(heads: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int) -> Tensor:
    """Rotate the first `rotary_dim` channels of each head.

    heads: [batch, num_heads, tokens, head_dim].
    cos, sin: [batch or 1, tokens, rotary_dim]. The last dimension may instead be rotary_dim / 2, and the values are
        then repeated for the second half of the rotated channels.
    """
    first, second, rest = heads.split([rotary_dim // 2, rotary_dim // 2, heads.shape[-1] - rotary_dim], -1)
    cos, sin = (table[:, None].tile(rotary_dim // table.shape[-1]) for table in (cos, sin))
    return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def fused_rotary(heads: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int) -> Tensor:
    """Compute `plain_rotary` in one Triton kernel, in the dtype of `heads`. `cos` and `sin` get no gradient."""
    cos, sin = (table.expand(len(heads), -1, -1).contiguous() for table in (cos, sin))
    return _Rotary.apply(heads.transpose(1, 2), cos, sin, rotary_dim).transpose(1, 2)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotary_dim = rotary_dim
        return _rotated(heads, cos, sin, rotary_dim, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, ctx.rotary_dim, backward=True), None, None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int, backward: bool) -> Tensor:
    out = heads.new_empty(heads.shape)
    operators.rotate(out, heads if heads.stride(-1) == 1 else heads.contiguous(), cos, sin, rotary_dim, backward)
    return out
