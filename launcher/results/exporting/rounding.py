"""Rounding weights to 16 bits without bias.

A published model's weights lie exactly on the grid of their 16-bit type. Rounding to the nearest would put back every
weight that training moved by less than half a step, which after preference tuning is most of them. So each weight goes
to one of its two neighbours at random, with the chances that make its mean the exact value.
"""

import zlib

import torch
from torch import Tensor

_BAND_ELEMENTS = 2**20


def rounded_stochastically(name: str, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a tensor on the CPU. The draws are seeded by its name, so every export gives the same bits."""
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
