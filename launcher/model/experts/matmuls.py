"""Running a rank's experts as grouped matmuls. The input has a row per token-expert pair, sorted by expert."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.kernels.grouped import GroupedMatmul, Grouping
from launcher.kernels.selection import FusedKernels
from launcher.model.experts.sites import Experts, Factors, Projection
from launcher.model.weights.formats.by_expert import ByExpert


def run_experts(experts: Experts, rows: Tensor, weights: Tensor, grouping: Grouping) -> Tensor:
    """Run each row through its expert, and multiply the output by the row's router weight.

    rows: [rows, hidden_size]; weights: [rows, 1]. Returns [rows, hidden_size], in the dtype of `rows`.
    """
    kernels = experts.kernels
    down = experts.down
    inner = experts.activate(*(_project(up, rows, grouping, kernels) for up in experts.ups)).to(rows.dtype)
    if not down.bias and not experts.normalize and inner.shape[1] <= rows.shape[1]:
        # Apply the router weights before the down projection instead of after it. The result is the same, because the
        # projection is linear. This order is cheaper: the projection's input is no wider than its output, and autograd
        # need not save the output.
        return _project(down, inner * weights, grouping, kernels)
    out = _project(down, inner, grouping, kernels)
    if experts.normalize:
        out = experts.normalize(out, grouping.experts + experts.group.rank * experts.local_count).to(rows.dtype)
    return out * weights


def _project(projection: Projection, rows: Tensor, grouping: Grouping, kernels: FusedKernels) -> Tensor:
    """Project each row with its own expert's weight, bias and LoRA update: [rows, inputs] to [rows, outputs]."""
    weight = getattr(projection.owner, projection.attribute)
    matmul = kernels.grouped_matmul
    update = _low_rank(projection, projection.factors, rows, grouping, matmul) if projection.factors else None
    if projection.weight_format:
        settings = projection.weight_format, grouping, kernels
        out = _QuantizedMatmul.apply(_SaveEarly.apply(rows, weight), weight, settings, projection.is_transposed)
    else:
        out = _matmul(rows, weight, grouping, matmul, projection.is_transposed)
    if projection.bias:
        bias = getattr(projection.owner, projection.bias)
        # Convert a trained bias to fp32 before the lookup. Its gradient is a sum over many rows, which would be too
        # imprecise in 16 bits.
        out += functional.embedding(grouping.experts, bias.float() if bias.requires_grad else bias)
    return out if update is None else out.add_(update)


def _low_rank(
    projection: Projection, factors: Factors, rows: Tensor, grouping: Grouping, matmul: GroupedMatmul
) -> Tensor:
    """Return the LoRA update, [rows, outputs], computed as two matmuls with a [rows, LoRA rank] intermediate."""
    a, b = (getattr(holder, projection.attribute) for holder in (projection.owner.lora_A, projection.owner.lora_B))
    b_is_first = factors.is_transposed != projection.is_transposed

    def multiply_by(factor: Tensor, inputs: Tensor) -> Tensor:
        if factor is a and factors.shares_a:
            return inputs @ (a if b_is_first else a.T).to(inputs.dtype)
        return _matmul(inputs, factor, grouping, matmul, b_is_first)

    first, second = (b, a) if b_is_first else (a, b)
    return multiply_by(second, multiply_by(first, rows) * factors.scaling)


def _matmul(rows: Tensor, weight: Tensor, grouping: Grouping, matmul: GroupedMatmul, is_transposed: bool) -> Tensor:
    matrices = weight.to(rows.dtype).view(len(grouping.ends), -1, weight.shape[-1])
    rows = _SaveEarly.apply(rows, matrices, rows.detach() if matrices.requires_grad else None)
    return _Matmul.apply(rows, matrices, grouping, matmul, is_transposed)


class _SaveEarly(torch.autograd.Function):
    """Saves the tensors that a matmul's backward pass needs, before that matmul runs. Returns `rows` unchanged.

    Activation checkpointing stops recomputing a layer as soon as the layer has saved its last tensor for backward. If a
    matmul saved its own tensors, autograd would record them only after the matmul had run. Saving them beforehand lets
    the recomputation stop before the experts' last matmul. The matmul's backward pass finds the saved tensors through
    `rows.grad_fn`.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, *saved: Tensor | None) -> Tensor:
        ctx.save_for_backward(*saved)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Matmul(torch.autograd.Function):
    """A grouped matmul. matrices: [experts, outputs, inputs], or [experts, inputs, outputs] if `is_transposed`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, matrices: Tensor, grouping: Grouping, matmul: GroupedMatmul, is_transposed: bool
    ) -> Tensor:
        # `rows` came from `_SaveEarly`, whose autograd node holds the tensors that `backward` needs.
        ctx.saver = rows.grad_fn
        ctx.settings = grouping, matmul, is_transposed
        return matmul.multiply(rows, matrices if is_transposed else matrices.mT, grouping)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices, rows = ctx.saver.saved_tensors
        grouping, matmul, is_transposed = ctx.settings
        matrices_grad = None
        if rows is not None:
            matrices_grad = matmul.outer(rows, grad, grouping) if is_transposed else matmul.outer(grad, rows, grouping)
        rows_grad = matmul.multiply(grad, matrices.mT if is_transposed else matrices, grouping)
        return rows_grad, matrices_grad, None, None, None


class _QuantizedMatmul(torch.autograd.Function):
    """A grouped matmul with frozen, quantized matrices. Forward and backward dequantize a few experts at a time."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, joined: Tensor, settings: tuple[ByExpert, Grouping, FusedKernels], is_transposed: bool
    ) -> Tensor:
        # `rows` came from `_SaveEarly`, whose autograd node holds the weight that `backward` needs.
        ctx.saver = rows.grad_fn
        ctx.settings = settings
        ctx.is_transposed = is_transposed
        return _matmul_in_chunks(rows, joined, *settings, is_transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (joined,) = ctx.saver.saved_tensors
        weight_format, grouping, kernels = ctx.settings
        rows_grad = _matmul_in_chunks(grad, joined, weight_format, grouping, kernels, not ctx.is_transposed)
        return rows_grad, None, None, None


def _matmul_in_chunks(
    rows: Tensor,
    joined: Tensor,
    weight_format: ByExpert,
    grouping: Grouping,
    kernels: FusedKernels,
    is_transposed: bool,
) -> Tensor:
    """Multiply each row by its expert's matrix, dequantizing `weight_format.at_once` experts at a time."""
    bytes_by_expert = joined.detach().view(len(grouping.ends), -1)
    at_once = weight_format.at_once
    out = rows.new_empty(len(rows), weight_format.matrix_shape[1 if is_transposed else 0])
    for first in range(0, len(bytes_by_expert), at_once):
        chunk = bytes_by_expert[first : first + at_once]
        if kernels.grouped_matmul.can_skip(grouping, first, len(chunk)):
            continue
        matrices = weight_format.matrices(chunk, kernels.dequantizes_in_one_pass).to(rows.dtype)
        kernels.grouped_matmul.multiply_into(out, rows, matrices if is_transposed else matrices.mT, grouping, first)
        del matrices
    return out
