"""Fused experts in any weight format, laid out so that each expert's values and scales lie together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from launcher.model.weights.formats.base import WeightFormat

# A layer's experts are dequantized a run at a time. More runs save memory, and cost launches.
_FEWEST_RUNS, _MOST_RUNS = 4, 16
_WEIGHTS_PER_RUN = 2**26


@dataclass(frozen=True)
class ByExpert:
    """The same values as `whole` holds, as `count` equal runs of bytes."""

    whole: WeightFormat
    count: int

    transposed = False

    @property
    def shape(self) -> torch.Size:
        return self.whole.shape

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.shape[:-1].numel() // self.count, self.shape[-1]

    @property
    def at_once(self) -> int:
        fitting = _WEIGHTS_PER_RUN * self.count // self.shape.numel()
        return max(1, self.count // _MOST_RUNS, min(fitting, self.count // _FEWEST_RUNS))

    @property
    def nbytes(self) -> int:
        return self.count * sum(self._widths)

    @property
    def _widths(self) -> list[int]:
        """Each part's bytes for one expert. Scales are read as fp32, and so begin at multiples of four."""
        return [size + -size % 4 for size in self.whole.bytes_per_expert(self.count)]

    def regrouped(self, joined: Tensor) -> Tensor:
        """Turn the bytes of `whole` into these."""
        each = joined.new_zeros(self.count, sum(self._widths))
        for target, part in zip(self._parts(each), self.whole.parts_by_expert(joined, self.count), strict=True):
            target.copy_(part)
        return each.view(-1)

    def matrices(self, some: Tensor, in_one_pass: bool = False) -> Tensor:
        """Dequantize the experts whose bytes are the rows of `some`."""
        shape = torch.Size([len(some) * self.shape[0] // self.count, *self.shape[1:]])
        dequantize = self.whole.dequantize_experts_in_one_pass if in_one_pass else self.whole.dequantize_experts
        return dequantize(self._parts(some), shape).view(len(some), *self.matrix_shape)

    def dequantize(self, joined: Tensor) -> Tensor:
        return self.matrices(joined.view(self.count, -1)).view(self.shape)

    def _parts(self, each: Tensor) -> list[Tensor]:
        sizes = self.whole.bytes_per_expert(self.count)
        return [part[:, :size] for part, size in zip(each.split(self._widths, 1), sizes, strict=True)]
