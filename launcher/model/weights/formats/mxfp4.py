"""Frozen experts in MXFP4, as GPT-OSS publishes them: 4-bit floats, and a power of two for every 32."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.errors import BadInput
from launcher.kernels import operators
from launcher.model.weights.formats.base import WeightFormat

BLOCK = 32
_BAND_BLOCKS = 2**22  # Dequantized at once, which takes 200 MiB beside the result.


class PackedBlocks(NamedTuple):
    """Two values in each byte of `blocks`, the low half first, and each block's biased exponent.

    They are stored as (experts, outputs, blocks of inputs), and the model takes (experts, inputs, outputs).
    """

    blocks: Tensor
    exponents: Tensor

    def rows(self, experts: slice) -> "PackedBlocks":
        return PackedBlocks(self.blocks[experts], self.exponents[experts])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        pairs, exponents = self.blocks.reshape(-1, BLOCK // 2), self.exponents.reshape(-1, 1)
        weight = pairs.new_empty(len(pairs), BLOCK, dtype=dtype)
        for band, some, powers in zip(*(one.split(_BAND_BLOCKS) for one in (weight, pairs, exponents)), strict=True):
            # Its sign, exponent and mantissa, placed as s00eem00, are the FP8 number that is a 64th of the value.
            bits = torch.stack([some << 4, some], -1).view(torch.int8).bitwise_right_shift_(2).bitwise_and_(~0b01100011)
            band.copy_(bits.view(torch.float8_e4m3fn).flatten(1))
            band.mul_(powers.float().sub_(127 - 6).exp2_())
        return weight.view(*self.exponents.shape[:-1], self.exponents.shape[-1] * BLOCK).mT


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    stored_as = "mxfp4"

    @property
    def _exponents_shape(self) -> tuple[int, ...]:
        return *self.shape[:-2], self.shape[-1], self.shape[-2] // BLOCK

    @property
    def part_bytes(self) -> list[int]:
        return [self.shape.numel() // 2, self.shape.numel() // BLOCK]

    def adopt(self, name: str, stored: PackedBlocks) -> Tensor:
        if stored.exponents.shape != self._exponents_shape:
            raise BadInput(f"{name} is not stored in the MXFP4 form that the model's config.json describes.")
        return self.join(*stored)

    def dequantize_parts(self, *parts: Tensor) -> Tensor:
        blocks, exponents = parts
        return PackedBlocks(blocks, exponents.view(self._exponents_shape)).dequantize(self.dtype)

    def dequantize_experts_in_one_pass(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        out = parts[0].new_empty(*shape[:-2], shape[-1], shape[-2], dtype=self.dtype)
        operators.dequantize_mxfp4(out.view(len(parts[0]), -1), *parts)
        return out.mT
