"""The zero-centred RMS norm, `x / rms(x) * (1 + weight)`, as one forward and one backward kernel, computing in fp32.

A program loads a tile of whole rows, so each row is read once. The forward kernel saves each row's 1 / rms. With `n`
the normalized row and `g = grad * (1 + weight)`, the input's gradient is `(g - n * mean(g * n)) / rms`.

We have our own kernels because PyTorch's `rms_norm` cannot add the 1 to the weight. Liger's kernel can, but Triton
compiles it twice: once for row counts that are multiples of 16, and again for other row counts.
"""

import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_TILE = 4096


def _tiling(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    rows = max(1, _ELEMENTS_PER_TILE // block)
    return {"WIDTH": width, "BLOCK": block, "BLOCK_ROWS": rows, "num_warps": min(16, rows * block // 1024)}


def offset_norm(out: Tensor, inverse_rms: Tensor, hidden: Tensor, weight: Tensor, eps: float) -> None:
    """Normalize `hidden` into `out`, and write each row's 1 / rms to `inverse_rms`.

    out, hidden: [rows, hidden_size], contiguous; inverse_rms: [rows], in fp32; weight: [hidden_size].
    """
    rows = len(hidden)
    tiling = _tiling(len(weight))
    _offset_norm[(triton.cdiv(rows, tiling["BLOCK_ROWS"]),)](out, inverse_rms, hidden, weight, rows, eps, **tiling)


@triton.jit(do_not_specialize=["rows"])
def _offset_norm(
    out,
    inverse_rms,
    hidden,
    weight,
    rows,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    index = row[:, None] * WIDTH + column
    inside = (row < rows)[:, None] & (column < WIDTH)
    values = tl.load(hidden + index, inside, 0.0).to(tl.float32)
    inverse = 1 / tl.sqrt(tl.sum(values * values, 1) / WIDTH + EPS)
    scale = 1 + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(inverse_rms + row, inverse, row < rows)
    tl.store(out + index, values * inverse[:, None] * scale, inside)


def offset_norm_backward(
    hidden_grad: Tensor, weight_grads: Tensor | None, grad: Tensor, hidden: Tensor, weight: Tensor, inverse_rms: Tensor
) -> None:
    """Write the input's gradient to `hidden_grad`, and partial sums of the weight's gradient to `weight_grads`.

    hidden_grad, grad, hidden: [rows, hidden_size], contiguous; inverse_rms: [rows]; weight: [hidden_size].
    weight_grads: [programs, hidden_size], in fp32, or None if the weight is frozen. Each program writes the sum over
        the rows that it handled, and the caller adds these up.
    """
    rows = len(hidden)
    tiling = _tiling(len(weight))
    programs = triton.cdiv(rows, tiling["BLOCK_ROWS"]) if weight_grads is None else len(weight_grads)
    _offset_norm_backward[(programs,)](hidden_grad, weight_grads, grad, hidden, weight, inverse_rms, rows, **tiling)


@triton.jit(do_not_specialize=["rows"])
def _offset_norm_backward(
    hidden_grad,
    weight_grads,
    grad,
    hidden,
    weight,
    inverse_rms,
    rows,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    column = tl.arange(0, BLOCK)[None, :]
    scale = 1 + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_grad = tl.zeros((1, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        index = row * WIDTH + column
        inside = (row < rows) & (column < WIDTH)
        inverse = tl.load(inverse_rms + row, row < rows, 0.0)
        normalized = tl.load(hidden + index, inside, 0.0).to(tl.float32) * inverse
        out_grad = tl.load(grad + index, inside, 0.0).to(tl.float32)
        normalized_grad = out_grad * scale
        # The component of the gradient that is parallel to the normalized row. It is subtracted below, because
        # rescaling a row does not change the norm's output.
        along = tl.sum(normalized_grad * normalized, 1)[:, None] / WIDTH
        tl.store(hidden_grad + index, (normalized_grad - normalized * along) * inverse, inside)
        if weight_grads is not None:
            weight_grad += tl.sum(out_grad * normalized, 0)[None, :]
    if weight_grads is not None:
        tl.store(weight_grads + tl.program_id(0) * WIDTH + column, weight_grad, column < WIDTH)
