"""Quantized fused experts, laid out so that each expert's values and scales are contiguous.

A `WeightFormat` stores all values and then all scales. Here the same bytes are regrouped as [experts, bytes per
expert]. Expert parallelism can then give each rank one contiguous range, and a matmul can dequantize a few experts at
a time.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from launcher.model.weights.formats.base import WeightFormat

# A layer's experts are dequantized in chunks of a few experts. A chunk holds about `_WEIGHTS_PER_CHUNK` values, unless
# that would make fewer than `_MIN_CHUNKS` or more than about `_MAX_CHUNKS` chunks. More chunks need less memory, but
# more kernel launches.
_MIN_CHUNKS = 4
_MAX_CHUNKS = 16
_WEIGHTS_PER_CHUNK = 2**26


@dataclass(frozen=True)
class ByExpert:
    """The byte layout of a quantized weight that holds `count` experts, with each expert's bytes kept together.

    The bytes are [count, bytes per expert], flattened. `whole` is the weight's ordinary format, in which all experts'
    values come before all experts' scales.
    """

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
        """The number of experts to dequantize at a time."""
        fitting = _WEIGHTS_PER_CHUNK * self.count // self.shape.numel()
        return max(1, self.count // _MAX_CHUNKS, min(fitting, self.count // _MIN_CHUNKS))

    @property
    def nbytes(self) -> int:
        return self.count * sum(self._widths)

    @property
    def _widths(self) -> list[int]:
        """The size in bytes of one expert's packed values, and of each of its tensors of scales.

        Each size is rounded up to a multiple of 4, so that the scales can be viewed as fp32.
        """
        return [size + -size % 4 for size in self.whole.bytes_per_expert(self.count)]

    def regrouped(self, joined: Tensor) -> Tensor:
        """Reorder a quantized weight's flat bytes so that each expert's values and scales are next to each other.

        In `joined`, all experts' values come first, followed by all experts' scales.
        """
        by_expert = joined.new_zeros(self.count, sum(self._widths))
        for target, part in zip(self._parts(by_expert), self.whole.parts_by_expert(joined, self.count), strict=True):
            target.copy_(part)
        return by_expert.view(-1)

    def matrices(self, chunk: Tensor, in_one_pass: bool = False) -> Tensor:
        """Dequantize a chunk of experts: [experts, bytes per expert] to [experts, *matrix_shape]."""
        shape = torch.Size([len(chunk) * self.shape[0] // self.count, *self.shape[1:]])
        dequantize = self.whole.dequantize_experts_in_one_pass if in_one_pass else self.whole.dequantize_experts
        return dequantize(self._parts(chunk), shape).view(len(chunk), *self.matrix_shape)

    def dequantize(self, joined: Tensor) -> Tensor:
        return self.matrices(joined.view(self.count, -1)).view(self.shape)

    def _parts(self, by_expert: Tensor) -> list[Tensor]:
        sizes = self.whole.bytes_per_expert(self.count)
        return [part[:, :size] for part, size in zip(by_expert.split(self._widths, 1), sizes, strict=True)]
