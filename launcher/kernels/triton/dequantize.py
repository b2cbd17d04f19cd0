"""Kernels that dequantize weights in a single pass, with no intermediate tensors.

In each format, a block of weights shares a scale. A program loads some blocks' packed bytes, decodes each code to its
value, multiplies by the block's scale, and stores the result. `model/weights/formats/` describes the layouts.

The kernels handle several experts of a mixture of experts at once. The packed weights and the scales have one row per
expert, and may be strided views. An ordinary linear module's weight counts as one expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCKS_PER_PROGRAM = 64
_FP8_TILE = (16, 256)


def dequantize_4bit(out: Tensor, parts: list[Tensor], levels: Tensor, scale_levels: Tensor) -> None:
    """Dequantize bitsandbytes' NF4 or FP4 weights, by looking each 4-bit code up in `levels`.

    One call handles a stack of matrices, such as the experts of a mixture. An ordinary linear module is a stack of one.

    out: [matrices, elements], each matrix flattened.
    parts: [matrices, bytes] each, from `FourBit.parts_by_expert`: the packed codes and the block scales. With double
        quantization, each group of 256 block scales shares one second-level scale, and three more tensors follow:
        1. The second-level scales.
        2. The index (0 to 255) of each matrix's first block scale within its group. A group may span two matrices.
        3. The offset that is added to every block scale.
    levels: [16], the value of each 4-bit code.
    scale_levels: [256], the value of each 8-bit code of a quantized scale.
    """
    packed, scales, *nested = parts
    if nested:
        second_scales, start, offset = nested
        others = [second_scales.view(torch.float32), start.view(torch.int32), offset.view(torch.float32)]
    else:
        scales = scales.view(torch.float32)
        others = [None] * 3  # type: ignore[list-item]
    blocks = scales.shape[1]
    _dequantize_4bit[triton.cdiv(blocks, _BLOCKS_PER_PROGRAM), len(out)](
        out, packed, scales, *others, levels, scale_levels, packed.stride(0), blocks, BLOCKS=_BLOCKS_PER_PROGRAM
    )


@triton.jit(do_not_specialize_on_alignment=["scales", "second_scales", "start", "offset"])
def _dequantize_4bit(
    out, packed, scales, second_scales, start, offset, levels, scale_levels, expert_bytes, blocks, BLOCKS: tl.constexpr
):
    expert = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < blocks
    # The offset of this expert's data, counted in bytes (`in_bytes`) and in 4-byte elements (`in_words`).
    in_bytes = expert * expert_bytes
    in_words = expert * (expert_bytes // 4)
    if second_scales is None:
        scale = tl.load(scales + in_words + block, inside, 0.0)
    else:  # Double quantization: each scale is an 8-bit code, and every 256 scales share a second scale.
        level = tl.load(scale_levels + tl.load(scales + in_bytes + block, inside, 0).to(tl.int32))
        second = tl.load(second_scales + in_words + (tl.load(start + in_words) + block) // 256, inside, 0.0)
        scale = level * second + tl.load(offset + in_words)

    # A quantization block has 64 weights. Each byte packs two weights, with the first in the high 4 bits.
    pairs = tl.load(packed + in_bytes + block[:, None] * 32 + tl.arange(0, 32), inside[:, None], 0).to(tl.int32)
    weights = tl.interleave(tl.load(levels + (pairs >> 4)), tl.load(levels + (pairs & 15))) * scale[:, None]
    tl.store(out + (expert * blocks + block[:, None]) * 64 + tl.arange(0, 64), weights, inside[:, None])


def dequantize_mxfp4(out: Tensor, packed: Tensor, exponents: Tensor) -> None:
    """Dequantize MXFP4, in which every 32 four-bit floats share a power-of-two scale.

    out: [experts, weights]; packed: [experts, weights / 2]; exponents: [experts, weights / 32].
    """
    blocks = exponents.shape[1]
    _dequantize_mxfp4[triton.cdiv(blocks, _BLOCKS_PER_PROGRAM), len(out)](
        out, packed, exponents, packed.stride(0), exponents.stride(0), blocks, BLOCKS=_BLOCKS_PER_PROGRAM
    )


@triton.jit(do_not_specialize_on_alignment=["exponents"])
def _dequantize_mxfp4(out, packed, exponents, packed_stride, exponent_stride, blocks, BLOCKS: tl.constexpr):
    expert = tl.program_id(1).to(tl.int64)
    block = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    inside = block < blocks
    # A quantization block has 32 weights. Each byte packs two weights, with the first in the low 4 bits.
    pairs = tl.load(packed + expert * packed_stride + block * 16 + tl.arange(0, 16), inside, 0).to(tl.int32)
    codes = tl.interleave(pairs & 15, pairs >> 4)
    # Decode each 4-bit float by moving its sign, exponent and mantissa bits into an fp16 number. The result is 2**-14
    # times the true value, which is corrected when the weights are stored.
    values = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    # A block's exponent has the same bias as an fp32 exponent, so shifting it into fp32's exponent bits gives the
    # scale. An exponent of 0 means 2**-127, which is subnormal in fp32 and so needs its own bit pattern.
    exponent = tl.load(exponents + expert * exponent_stride + block, inside, 0).to(tl.int32)
    scale = tl.where(exponent == 0, 1 << 22, exponent << 23).to(tl.float32, bitcast=True)
    tl.store(out + (expert * blocks + block) * 32 + tl.arange(0, 32), values * 16384.0 * scale, inside)


def dequantize_fp8(out: Tensor, values: Tensor, scales: Tensor, block: list[int]) -> None:
    """Dequantize FP8 (E4M3) weights, in which each `block[0]` × `block[1]` rectangle of a matrix shares a scale.

    out: [experts, rows, columns]; values: [experts, rows * columns], as bytes; scales: [experts, blocks].
    """
    experts, rows, columns = out.shape
    _dequantize_fp8[triton.cdiv(rows, _FP8_TILE[0]), triton.cdiv(columns, _FP8_TILE[1]), experts](
        out, values, scales, values.stride(0), scales.stride(0), rows, columns, *block, *_FP8_TILE
    )


@triton.jit(do_not_specialize_on_alignment=["scales"])
def _dequantize_fp8(
    out,
    values,
    scales,
    value_stride,
    scale_stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    expert = tl.program_id(2).to(tl.int64)
    inside = (row < ROWS) & (column < COLUMNS)
    bits = tl.load(values + expert * value_stride + row * COLUMNS + column, inside, 0).to(tl.int32)
    # Ampere has no FP8 type, so decode by moving the sign, exponent and mantissa bits into an fp16 number. The result
    # is 2**-8 times the true value, which the next line corrects.
    value = (((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    value = tl.where((bits & 127) == 127, float("nan"), value * 256.0)
    block = row // BLOCK_ROWS * ((COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS) + column // BLOCK_COLUMNS
    scale = tl.load(scales + expert * scale_stride + block, inside, 0.0)
    tl.store(out + (expert * ROWS + row) * COLUMNS + column, value * scale, inside)
