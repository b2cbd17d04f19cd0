"""Matmuls for many experts in one launch.

The rows are sorted by expert, and `ends` says where each expert's rows end. The kernels read `ends` on the GPU, so
there is no host-device sync.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

# Large tiles are used only on GPUs with more than this many bytes of shared memory per block. The kernel keeps three
# tiles of each input in shared memory at once, so large tiles would use up the smaller shared memory of GeForce and
# workstation GPUs.
_ROOM_FOR_LARGE_TILES = 128 * 1024


@cache
def _tile_rows(device: torch.device) -> int:
    if device.type != "cuda":
        return 16  # Without a GPU, Triton's interpreter runs the kernel, and only for tiny models, so use a small tile.
    card = torch.cuda.get_device_properties(device)
    return 128 if card.shared_memory_per_block_optin > _ROOM_FOR_LARGE_TILES else 64  # type: ignore[attr-defined]


def _block(size: int, largest: int) -> int:
    return max(16, min(largest, triton.next_power_of_2(size)))


def grouped_matmul(out: Tensor, rows: Tensor, matrices: Tensor, ends: Tensor, first: int) -> None:
    """Multiply each expert's rows by that expert's matrix, where `matrices[i]` belongs to expert `first + i`.

    `rows` is sorted by expert, and `ends` says where each expert's rows end. The results are written to the same rows
    of `out`. For an expert with no matrix in `matrices`, the rows of `out` are left unchanged.

    This is a tiled matmul in which each program computes one tile of the output. Each expert's rows start a new tile,
    so a tile needs only one matrix. A program finds its expert from the cumulative sum of the experts' tile counts.

    out: [rows, outputs], contiguous; rows: [rows, inputs]; matrices: [some experts, inputs, outputs]; ends: [experts].
    """
    experts, inputs, outputs = matrices.shape
    block_rows = _tile_rows(rows.device)
    block_outputs = _block(outputs, 128)
    # The CPU does not know each expert's row count, so launch enough programs for the worst case. A program that has no
    # tile to compute returns at once.
    most_row_tiles = len(rows) // block_rows + experts
    _grouped_matmul[(most_row_tiles * triton.cdiv(outputs, block_outputs),)](
        out,
        rows,
        matrices,
        ends,
        first,
        experts,
        *rows.stride(),
        *matrices.stride(),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_EXPERTS=triton.next_power_of_2(len(ends)),
        BLOCK_ROWS=block_rows,
        BLOCK_INPUTS=_block(inputs, 128 // rows.itemsize),
        BLOCK_OUTPUTS=block_outputs,
        num_warps=8 if block_rows == block_outputs == 128 else 4,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["first", "experts"])
def _grouped_matmul(
    out,
    rows,
    matrices,
    ends,
    first,
    experts,
    row_stride,
    row_input_stride,
    expert_stride,
    input_stride,
    output_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
):
    # Order the programs so that consecutive ones read the same input rows and the same expert's matrix, which are then
    # still in the L2 cache.
    output_tiles = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    row_tile = tl.program_id(0) // output_tiles
    output = tl.program_id(0) % output_tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)

    # Each expert's rows begin a new tile. Find the expert that this tile belongs to.
    candidate = tl.arange(0, BLOCK_EXPERTS)
    stops = tl.load(ends + first + candidate, candidate < experts, 0)
    starts = tl.load(ends + first + candidate - 1, (candidate < experts) & (first + candidate > 0), 0)
    tiles = (stops - starts + BLOCK_ROWS - 1) // BLOCK_ROWS
    tile_stops = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_stops <= row_tile).to(tl.int32))
    if expert >= experts:
        return
    first_row = tl.sum(tl.where(candidate == expert, starts + (row_tile - tile_stops + tiles) * BLOCK_ROWS, 0))
    row = first_row.to(tl.int64) + tl.arange(0, BLOCK_ROWS)
    is_row = (row < tl.sum(tl.where(candidate == expert, stops, 0)))[:, None]
    is_output = (output < OUTPUTS)[None, :]

    step = tl.arange(0, BLOCK_INPUTS)
    left = rows + row[:, None] * row_stride + step[None, :] * row_input_stride
    right = matrices + expert.to(tl.int64) * expert_stride + step[:, None] * input_stride
    right += output[None, :] * output_stride
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        is_input = start + step < INPUTS
        row_block = tl.load(left, is_row & is_input[None, :], 0.0)
        weight_block = tl.load(right, is_input[:, None] & is_output, 0.0)
        total = tl.dot(row_block, weight_block, total, input_precision="ieee")
        left += BLOCK_INPUTS * row_input_stride
        right += BLOCK_INPUTS * input_stride
    tl.store(out + row[:, None] * OUTPUTS + output[None, :], total, is_row & is_output)


def grouped_outer(out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """For each expert, compute `left.T @ right` over its rows. The result is the gradient of the expert's weights.

    The rows are sorted by expert, and `ends` says where each expert's rows end. An expert with no rows gets zeros.

    Each program computes one tile of one expert's result, by looping over that expert's rows. No atomic adds are
    needed.

    out: [experts, height, width], contiguous; left: [rows, height]; right: [rows, width]; ends: [experts].
    """
    experts, height, width = out.shape
    block_height = _block(height, _tile_rows(out.device))
    block_width = _block(width, 128)
    _grouped_outer[triton.cdiv(width, block_width), triton.cdiv(height, block_height), experts](
        out,
        left,
        right,
        ends,
        *left.stride(),
        *right.stride(),
        HEIGHT=height,
        WIDTH=width,
        BLOCK_HEIGHT=block_height,
        BLOCK_WIDTH=block_width,
        BLOCK_ROWS=128 // left.itemsize,
        num_warps=8 if block_height == block_width == 128 else 4,
        num_stages=3,
    )


@triton.jit
def _grouped_outer(
    out,
    left,
    right,
    ends,
    left_row_stride,
    left_stride,
    right_row_stride,
    right_stride,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    across = (tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH))[None, :]
    down = (tl.program_id(1) * BLOCK_HEIGHT + tl.arange(0, BLOCK_HEIGHT))[:, None]
    expert = tl.program_id(2)
    first_row = tl.load(ends + expert - 1, expert > 0, 0)
    stop = tl.load(ends + expert)

    total = tl.zeros((BLOCK_HEIGHT, BLOCK_WIDTH), tl.float32)
    for start in range(first_row, stop, BLOCK_ROWS):
        row = (start + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
        lefts = left + row[None, :] * left_row_stride + down * left_stride
        rights = right + row[:, None] * right_row_stride + across * right_stride
        left_block = tl.load(lefts, (row < stop)[None, :] & (down < HEIGHT), 0.0)
        right_block = tl.load(rights, (row < stop)[:, None] & (across < WIDTH), 0.0)
        total = tl.dot(left_block, right_block, total, input_precision="ieee")
    tl.store(out + (expert.to(tl.int64) * HEIGHT + down) * WIDTH + across, total, (down < HEIGHT) & (across < WIDTH))
