"""The MXFP4 format, in which GPT-OSS checkpoints store their experts' weights.

Each value is a 4-bit float (e2m1). Each block of 32 consecutive values along the input dimension shares a power-of-two
scale. A weight is stored as two tensors:

    blocks     [experts, outputs, inputs / 32, 16] uint8, two values per byte, low nibble first
    exponents  [experts, outputs, inputs / 32] uint8, biased by 127

The model expects each expert's matrix transposed, so the dequantized weight is [experts, inputs, outputs].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.errors import BadInput
from launcher.kernels import operators
from launcher.model.weights.formats.base import WeightFormat

BLOCK = 32
_BAND_BLOCKS = 2**22  # The number of blocks to dequantize at a time. That many take 200 MiB of temporary memory.


class PackedBlocks(NamedTuple):
    """An MXFP4 weight as a checkpoint stores it: the packed 4-bit values, and a biased exponent for each block."""

    blocks: Tensor
    exponents: Tensor

    def rows(self, experts: slice) -> "PackedBlocks":
        return PackedBlocks(self.blocks[experts], self.exponents[experts])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the weight as [experts, inputs, outputs]."""
        pairs = self.blocks.reshape(-1, BLOCK // 2)
        exponents = self.exponents.reshape(-1, 1)
        weight = pairs.new_empty(len(pairs), BLOCK, dtype=dtype)
        bands = (tensor.split(_BAND_BLOCKS) for tensor in (weight, pairs, exponents))
        for band, byte, powers in zip(*bands, strict=True):
            # Move each 4-bit value's sign (s), exponent (ee) and mantissa (m) into a byte with the bits s00eem00. Read
            # as FP8 e4m3, that byte equals the value divided by 64. The code below adds 6 to the block's exponent,
            # which multiplies the value by 64 again.
            bits = torch.stack([byte << 4, byte], -1).view(torch.int8).bitwise_right_shift_(2).bitwise_and_(~0b01100011)
            band.copy_(bits.view(torch.float8_e4m3fn).flatten(1))
            band.mul_(powers.float().sub_(127 - 6).exp2_())
        return weight.view(*self.exponents.shape[:-1], self.exponents.shape[-1] * BLOCK).mT


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """Fused experts in MXFP4. `shape` is the dequantized weight's shape in the model: [experts, inputs, outputs]."""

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
