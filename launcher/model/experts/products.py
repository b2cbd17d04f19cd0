"""A rank's experts, run on rows that are sorted by expert."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.kernels.grouped import GroupedMatmul, Grouping
from launcher.kernels.selection import FusedKernels
from launcher.model.experts.sites import Experts, Factors, Projection
from launcher.model.weights.formats.by_expert import ByExpert


def run_experts(experts: Experts, rows: Tensor, weights: Tensor, grouping: Grouping) -> Tensor:
    """Run each row through its expert, and multiply the result by its router's weight, in the rows' type.

    rows: [rows, hidden_size]; weights: [rows, 1].
    """
    kernels, down = experts.kernels, experts.down
    inner = experts.activate(*(_project(up, rows, grouping, kernels) for up in experts.ups)).to(rows.dtype)
    if not down.bias and not experts.normalize and inner.shape[1] <= rows.shape[1]:
        # The last projection is linear, so the weights can go on its narrower input, and its output is never saved.
        return _project(down, inner * weights, grouping, kernels)
    out = _project(down, inner, grouping, kernels)
    if experts.normalize:
        out = experts.normalize(out, grouping.experts + experts.group.rank * experts.own_count).to(rows.dtype)
    return out * weights


def _project(projection: Projection, rows: Tensor, grouping: Grouping, kernels: FusedKernels) -> Tensor:
    weight, matmul = getattr(projection.owner, projection.attribute), kernels.grouped_matmul
    update = _low_rank(projection, projection.factors, rows, grouping, matmul) if projection.factors else None
    if projection.weight_format:
        settings = projection.weight_format, grouping, kernels
        out = _QuantizedProduct.apply(_SaveEarly.apply(rows, weight), weight, settings, projection.is_transposed)
    else:
        out = _product(rows, weight, grouping, matmul, projection.is_transposed)
    if projection.bias:
        bias = getattr(projection.owner, projection.bias)
        # A trained one's gradient is a sum over many rows, for which 16 bits are too coarse.
        out += functional.embedding(grouping.experts, bias.float() if bias.requires_grad else bias)
    return out if update is None else out.add_(update)


def _low_rank(
    projection: Projection, factors: Factors, rows: Tensor, grouping: Grouping, matmul: GroupedMatmul
) -> Tensor:
    a, b = (getattr(holder, projection.attribute) for holder in (projection.owner.lora_A, projection.owner.lora_B))
    b_is_first = factors.is_transposed != projection.is_transposed

    def by(factor: Tensor, inputs: Tensor) -> Tensor:
        if factor is a and factors.shares_a:
            return inputs @ (a if b_is_first else a.T).to(inputs.dtype)
        return _product(inputs, factor, grouping, matmul, b_is_first)

    first, second = (b, a) if b_is_first else (a, b)
    return by(second, by(first, rows) * factors.scaling)


def _product(rows: Tensor, weight: Tensor, grouping: Grouping, matmul: GroupedMatmul, is_transposed: bool) -> Tensor:
    matrices = weight.to(rows.dtype).view(len(grouping.ends), -1, weight.shape[-1])
    rows = _SaveEarly.apply(rows, matrices, rows.detach() if matrices.requires_grad else None)
    return _Product.apply(rows, matrices, grouping, matmul, is_transposed)


class _SaveEarly(torch.autograd.Function):
    """Passes `rows` on, and saves tensors for the matmul that takes them. That reads them from `rows.grad_fn`.

    A function's own tensors are saved only after it has run. Activation checkpointing stops as soon as it has all saved
    tensors again, so saving them beforehand spares it the experts' last matmul.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, *saved: Tensor | None) -> Tensor:
        ctx.save_for_backward(*saved)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Product(torch.autograd.Function):
    """A grouped matmul. matrices: [experts, outputs, inputs], or [experts, inputs, outputs] if `is_transposed`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, matrices: Tensor, grouping: Grouping, matmul: GroupedMatmul, is_transposed: bool
    ) -> Tensor:
        ctx.saving, ctx.settings = rows.grad_fn, (grouping, matmul, is_transposed)
        return matmul.multiply(rows, matrices if is_transposed else matrices.mT, grouping)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices, rows = ctx.saving.saved_tensors
        grouping, matmul, is_transposed = ctx.settings
        matrices_grad = None
        if rows is not None:
            matrices_grad = matmul.outer(rows, grad, grouping) if is_transposed else matmul.outer(grad, rows, grouping)
        rows_grad = matmul.multiply(grad, matrices.mT if is_transposed else matrices, grouping)
        return rows_grad, matrices_grad, None, None, None


class _QuantizedProduct(torch.autograd.Function):
    """The same with frozen matrices in a weight format, of which each pass dequantizes a few at a time."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, joined: Tensor, settings: tuple[ByExpert, Grouping, FusedKernels], is_transposed: bool
    ) -> Tensor:
        ctx.saving, ctx.settings, ctx.is_transposed = rows.grad_fn, settings, is_transposed
        return _in_runs(rows, joined, *settings, is_transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (joined,) = ctx.saving.saved_tensors
        weight_format, grouping, kernels = ctx.settings
        return _in_runs(grad, joined, weight_format, grouping, kernels, not ctx.is_transposed), None, None, None


def _in_runs(
    rows: Tensor,
    joined: Tensor,
    weight_format: ByExpert,
    grouping: Grouping,
    kernels: FusedKernels,
    is_transposed: bool,
) -> Tensor:
    each, at_once = joined.detach().view(len(grouping.ends), -1), weight_format.at_once
    out = rows.new_empty(len(rows), weight_format.matrix_shape[1 if is_transposed else 0])
    for first in range(0, len(each), at_once):
        some = each[first : first + at_once]
        if kernels.grouped_matmul.can_skip(grouping, first, len(some)):
            continue
        matrices = weight_format.matrices(some, kernels.dequantizes_in_one_pass).to(rows.dtype)
        kernels.grouped_matmul.multiply_into(out, rows, matrices if is_transposed else matrices.mT, grouping, first)
        del matrices
    return out
