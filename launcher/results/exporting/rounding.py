"""Stochastic rounding of weights to 16 bits.

A published model's weights are exactly representable in their 16-bit dtype. Rounding a trained weight to the nearest
16-bit value would therefore undo any update smaller than half the gap between two such values. After preference tuning,
most updates are that small. So each weight is rounded up or down at random, with probabilities that make its expected
value equal to the exact value.
"""

import zlib

import torch
from torch import Tensor

# A tensor is rounded this many elements at a time, to keep the temporary tensors small.
_BAND_ELEMENTS = 2**20


def rounded_stochastically(name: str, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a CPU tensor stochastically. The random draws are seeded by `name`, so every export gives the same bits."""
    if dtype.itemsize >= exact.dtype.itemsize:
        return exact.to(dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rounded = exact.to(dtype).contiguous()
    for values, nearest in zip(
        exact.flatten().split(_BAND_ELEMENTS), rounded.view(-1).split(_BAND_ELEMENTS), strict=True
    ):
        error = values - nearest.float()
        other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
        chance = error / (other.float() - nearest.float())
        nearest.copy_(torch.where(torch.rand(len(values), generator=generator) < chance, other, nearest))
    return rounded
