"""The zero-centred RMS norm, `x / rms(x) * (1 + weight)`, in one pass each way and in fp32 throughout.

PyTorch's operator takes no offset. Liger's kernel does, and is compiled again whenever the count of rows changes its
divisibility.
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
    """out, hidden: [rows, width], contiguous; inverse_rms: [rows], in fp32; weight: [width]."""
    rows, tiling = len(hidden), _tiling(len(weight))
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
    place, inside = row[:, None] * WIDTH + column, (row < rows)[:, None] & (column < WIDTH)
    values = tl.load(hidden + place, inside, 0.0).to(tl.float32)
    inverse = 1 / tl.sqrt(tl.sum(values * values, 1) / WIDTH + EPS)
    scale = 1 + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(inverse_rms + row, inverse, row < rows)
    tl.store(out + place, values * inverse[:, None] * scale, inside)


def offset_norm_backward(
    hidden_grad: Tensor, weight_grads: Tensor | None, grad: Tensor, hidden: Tensor, weight: Tensor, inverse_rms: Tensor
) -> None:
    """weight_grads: [programs, width], in fp32, if the weight is trained. Each program sums its own rows into one."""
    rows, tiling = len(hidden), _tiling(len(weight))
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
        place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        inverse = tl.load(inverse_rms + row, row < rows, 0.0)
        normalized = tl.load(hidden + place, inside, 0.0).to(tl.float32) * inverse
        out_grad = tl.load(grad + place, inside, 0.0).to(tl.float32)
        normalized_grad = out_grad * scale
        along = tl.sum(normalized_grad * normalized, 1)[:, None] / WIDTH  # The part that would only change the length.
        tl.store(hidden_grad + place, (normalized_grad - normalized * along) * inverse, inside)
        if weight_grads is not None:
            weight_grad += tl.sum(out_grad * normalized, 0)[None, :]
    if weight_grads is not None:
        tl.store(weight_grads + tl.program_id(0) * WIDTH + column, weight_grad, column < WIDTH)
