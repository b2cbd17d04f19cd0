"""Grouped matrix products: rows that are sorted by expert, each times its own expert's matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.model.experts.sites import Experts, Factors, Projection
from launcher.model.formats.by_expert import ByExpert

_ALIGNMENT = 16


@dataclass
class Grouping:
    """Each row's expert among those of this rank, and where each expert's rows end."""

    experts: Tensor
    ends: Tensor

    @cached_property
    def bounds(self) -> list[int]:
        """Where each expert's rows begin, and the last one's end, on the host. It waits for the device."""
        return [0, *self.ends.tolist()]


def run_experts(experts: Experts, rows: Tensor, grouping: Grouping) -> Tensor:
    """Run sorted rows through this rank's experts, in the rows' type."""
    inner = experts.activate(*(_project(up, rows, grouping) for up in experts.ups)).to(rows.dtype)
    out = _project(experts.down, inner, grouping)
    if experts.normalize:
        return experts.normalize(out, grouping.experts + experts.group.rank * experts.own_count).to(rows.dtype)
    return out


def _project(projection: Projection, rows: Tensor, grouping: Grouping) -> Tensor:
    weight = getattr(projection.owner, projection.attribute)
    update = _low_rank(projection, projection.factors, rows, grouping) if projection.factors else None
    if projection.weight_format:
        out = _QuantizedProduct.apply(rows, weight, projection.weight_format, grouping, projection.is_transposed)
    else:
        out = _product(rows, weight, grouping, projection.is_transposed)
    if projection.bias:
        bias = getattr(projection.owner, projection.bias)
        # A trained one's gradient is a sum over many rows, for which 16 bits are too coarse.
        out += functional.embedding(grouping.experts, bias.float() if bias.requires_grad else bias)
    return out if update is None else out.add_(update)


def _low_rank(projection: Projection, factors: Factors, rows: Tensor, grouping: Grouping) -> Tensor:
    a, b = (getattr(holder, projection.attribute) for holder in (projection.owner.lora_A, projection.owner.lora_B))
    b_is_first = factors.is_transposed != projection.is_transposed

    def by(factor: Tensor, inputs: Tensor) -> Tensor:
        if factor is a and factors.shares_a:
            return inputs @ (a if b_is_first else a.T).to(inputs.dtype)
        return _product(inputs, factor, grouping, b_is_first)

    first, second = (b, a) if b_is_first else (a, b)
    return by(second, by(first, rows) * factors.scaling)


def _product(rows: Tensor, weight: Tensor, grouping: Grouping, is_transposed: bool) -> Tensor:
    matrices = weight.to(rows.dtype).view(len(grouping.ends), -1, weight.shape[-1])
    return _Product.apply(rows, matrices, grouping.ends, is_transposed)


class _Product(torch.autograd.Function):
    """PyTorch's grouped product, for any width and for no rows at all, which its own backward pass refuses."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, matrices)
        ctx.ends, ctx.is_transposed = ends, is_transposed
        return _grouped(rows, matrices, ends, is_transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrices = ctx.saved_tensors
        grad, matrices_grad = _aligned(grad), None
        if rows is not None:
            left, right = (_aligned(rows), grad) if ctx.is_transposed else (grad, _aligned(rows))
            matrices_grad = (
                functional.grouped_mm(left.T, right, offs=ctx.ends) if len(rows) else torch.zeros_like(matrices)
            )
        return _grouped(grad, matrices, ctx.ends, not ctx.is_transposed), matrices_grad, None, None


class _QuantizedProduct(torch.autograd.Function):
    """The same with frozen matrices in a weight format, of which each pass dequantizes a few at a time."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, joined: Tensor, weight_format: ByExpert, grouping: Grouping, is_transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(joined)
        ctx.settings = weight_format, grouping, not is_transposed
        return _in_runs(rows, joined, weight_format, grouping, is_transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (joined,) = ctx.saved_tensors
        return _in_runs(grad, joined, *ctx.settings), None, None, None, None


def _in_runs(rows: Tensor, joined: Tensor, weight_format: ByExpert, grouping: Grouping, is_transposed: bool) -> Tensor:
    bounds, each = grouping.bounds, joined.detach().view(len(grouping.ends), -1)
    out = rows.new_empty(len(rows), weight_format.matrix_shape[1 if is_transposed else 0])
    for first in range(0, len(each), weight_format.at_once):
        stop = min(first + weight_format.at_once, len(each))
        if (span := slice(bounds[first], bounds[stop])).start < span.stop:
            matrices = weight_format.matrices(each[first:stop]).to(rows.dtype)
            out[span] = _grouped(rows[span], matrices, grouping.ends[first:stop] - span.start, is_transposed)
            del matrices
    return out


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2 if is_transposed else 1])
    matrices = _aligned(matrices.mT).mT if matrices.stride(-1) > 1 else _aligned(matrices)
    return functional.grouped_mm(_aligned(rows), matrices if is_transposed else matrices.mT, offs=ends)


def _aligned(tensor: Tensor) -> Tensor:
    """Lay a tensor out with each row at a multiple of 16 bytes, as the kernel needs. Most already are."""
    width, multiple = tensor.shape[-1], _ALIGNMENT // tensor.element_size()
    if tensor.stride(-1) == 1 and tensor.stride(-2) >= width and tensor.stride(-2) % multiple == 0:
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], width + -width % multiple)[..., :width].copy_(tensor)
