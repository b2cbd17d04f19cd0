"""Block-scaled FP8, as DeepSeek and Qwen publish it.

Each value is one e4m3 byte, and each block of the matrix, usually 128 × 128, shares a scale. The parts are:

    values  [..., rows, columns] float8_e4m3fn
    scales  [..., rows / block rows, columns / block columns] fp32, with both sizes rounded up
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.errors import BadInput
from launcher.kernels import operators
from launcher.model.weights.formats.base import WeightFormat

Block = tuple[int, int]
# The number of FP8 values to dequantize at a time. This limits memory: on the CPU, scaling makes two fp32 copies.
_BAND_ELEMENTS = 2**26


def blocks_of(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Return the shape of the scales for a weight of this `shape`: one scale per block, counting partial blocks."""
    return *shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True))


class ScaledRows(NamedTuple):
    """FP8 values with their scales repeated for every row, so that rows can be sliced and concatenated freely."""

    values: Tensor  # [..., rows, width]
    scales: Tensor  # fp32, one scale for every `columns` values in a row: [..., rows, ceil(width / columns)].
    columns: int  # How many consecutive values in a row share a scale.

    @classmethod
    def of(cls, values: Tensor, scales: Tensor, block: Block | None) -> "ScaledRows":
        """Make `ScaledRows` from a checkpoint's values and scales, repeating the scales so that each row has its own.

        The stored scales may be per block, per row or per matrix. A uint8 scale `e` stands for 2 ** (e - 127).
        """
        *matrices, rows, columns = values.shape
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        if block and scales.shape == blocks_of(values.shape, block):
            return cls(values, scales.repeat_interleave(block[0], -2)[..., :rows, :], block[1])
        width = block[1] if block else columns
        return cls(values, scales.reshape(*matrices, -1, 1).expand(*matrices, rows, -(-columns // width)), width)

    def rows(self, rows: slice) -> "ScaledRows":
        return ScaledRows(self.values[rows], self.scales[rows], self.columns)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the dequantized weight in `dtype`: the stored FP8 values multiplied by their scales.

        Even if `dtype` has 16 bits, only the final product is rounded. Casting the FP8 values to 16 bits is exact, and
        PyTorch multiplies them by the scales in fp32.
        """
        weight = self.values.to(dtype, memory_format=torch.contiguous_format)
        full_blocks = weight.shape[-1] // self.columns
        band = max(1, _BAND_ELEMENTS // weight.shape[-1])
        for rows, scales in zip(*(tensor.flatten(0, -2).split(band) for tensor in (weight, self.scales)), strict=True):
            in_full_blocks = full_blocks * self.columns
            rows[:, :in_full_blocks].unflatten(1, (full_blocks, self.columns)).mul_(scales[:, :full_blocks, None])
            if full_blocks < scales.shape[1]:
                rows[:, in_full_blocks:].mul_(scales[:, full_blocks:])
        return weight


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """A weight in FP8 e4m3, with an fp32 scale for each `block`, or for each row if `block` is None."""

    stored_as = "fp8"

    block: Block | None = (128, 128)

    @property
    def _block(self) -> Block:
        if not self.block:
            return 1, self.shape[-1]
        # In a fused experts' weight, the first half of each expert's rows may be `gate_proj` and the second half
        # `up_proj`. The checkpoint scales the two projections separately, so a block must not cross from one half into
        # the other. Choose a block height that divides half the number of rows.
        halves = self.shape[-2] // 2 if len(self.shape) > 2 and self.shape[-2] % 2 == 0 else 0
        return math.gcd(self.block[0], halves), self.block[1]

    @property
    def _scales_shape(self) -> tuple[int, ...]:
        return blocks_of(self.shape, self._block)

    @property
    def part_bytes(self) -> list[int]:
        return [self.shape.numel(), 4 * math.prod(self._scales_shape)]

    def adopt(self, name: str, stored: ScaledRows) -> Tensor:
        scales = stored.scales[..., :: self._block[0], :]
        fits = (stored.values.shape, stored.columns) == (self.shape, self._block[1])
        if not fits or not torch.equal(self._by_row(scales), stored.scales):
            raise BadInput(f"{name} is not stored in the FP8 form that the model's config.json describes.")
        return self.join(stored.values, scales)

    def dequantize_parts(self, *parts: Tensor) -> Tensor:
        values, scales = parts
        by_row = self._by_row(scales.view(torch.float32).view(self._scales_shape))
        scaled = ScaledRows(values.view(torch.float8_e4m3fn).view(self.shape), by_row, self._block[1])
        return scaled.dequantize(self.dtype)

    def dequantize(self, joined: Tensor, in_one_pass: bool = False) -> Tensor:
        if not in_one_pass:
            return super().dequantize(joined)
        return self.dequantize_experts_in_one_pass(self.parts_by_expert(joined, self.shape[:-2].numel()), self.shape)

    def dequantize_experts_in_one_pass(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        values, scales = parts
        out = values.new_empty(shape, dtype=self.dtype)
        by_expert = out.view(len(values), -1, shape[-1])
        operators.dequantize_fp8(by_expert, values, scales.view(torch.float32), list(self._block))
        return out

    def _by_row(self, scales: Tensor) -> Tensor:
        return scales.repeat_interleave(self._block[0], -2)[..., : self.shape[-2], :]
