"""Grouped matmuls: rows that are sorted by expert, each times its own expert's matrix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from launcher.kernels import GROUPED_MM, TRITON, operators
from launcher.parallel.plans import PLAIN

_ALIGNMENT = 16


@dataclass
class Grouping:
    """experts: [rows], each row's expert among this rank's. ends: [experts], int32, where each one's rows end."""

    experts: Tensor
    ends: Tensor

    @cached_property
    def bounds(self) -> list[int]:
        """Where each expert's rows begin, and the last one's end, on the host. It waits for the device."""
        return [0, *self.ends.tolist()]


class GroupedMatmul(ABC):
    def can_skip(self, grouping: Grouping, first: int, count: int) -> bool:
        """Say whether `count` experts, from number `first` on, are known to have no rows."""
        return grouping.bounds[first] == grouping.bounds[first + count]

    def multiply(self, rows: Tensor, matrices: Tensor, grouping: Grouping) -> Tensor:
        """rows: [rows, inputs]; matrices: [experts, inputs, outputs]. Returns [rows, outputs]."""
        out = rows.new_empty(len(rows), matrices.shape[2])
        self.multiply_into(out, rows, matrices, grouping, 0)
        return out

    @abstractmethod
    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        """Do the same for the rows of some experts only: `matrices` are theirs, from number `first` on."""

    @abstractmethod
    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        """Give each expert `left.T @ right` over its own rows, as [experts, left's columns, right's columns]."""


class TritonMatmul(GroupedMatmul):
    """One launch and no wait, on Ampere and later."""

    def can_skip(self, grouping: Grouping, first: int, count: int) -> bool:
        return False  # Asking would wait for the device.

    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        operators.grouped_matmul(out, rows, matrices, grouping.ends, first)

    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        out = left.new_empty(len(grouping.ends), left.shape[1], right.shape[1])
        operators.grouped_outer(out, left, right, grouping.ends)
        return out


class LoopedMatmul(GroupedMatmul):
    """A launch for each expert that has rows, on any card. The host waits once a layer, to learn the bounds."""

    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        for expert, matrix in enumerate(matrices, first):
            start, stop = grouping.bounds[expert : expert + 2]
            if start < stop:
                torch.mm(rows[start:stop], matrix, out=out[start:stop])

    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        out = left.new_zeros(len(grouping.ends), left.shape[1], right.shape[1])
        for expert, matrix in enumerate(out):
            start, stop = grouping.bounds[expert : expert + 2]
            if start < stop:
                torch.mm(left[start:stop].T, right[start:stop], out=matrix)
        return out


class TorchGroupedMm(GroupedMatmul):
    """PyTorch's operator: one kernel in bf16 on an H100 or a B200, and a loop in C++ on the CPU.

    On other cards it loops too, and waits for the device at every call.
    """

    def multiply(self, rows: Tensor, matrices: Tensor, grouping: Grouping) -> Tensor:
        return _grouped_mm(rows, matrices, grouping.ends)

    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        start, stop = grouping.bounds[first], grouping.bounds[first + len(matrices)]
        ends = grouping.ends[first : first + len(matrices)] - start
        out[start:stop] = _grouped_mm(rows[start:stop], matrices, ends)

    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        if not len(left):
            return left.new_zeros(len(grouping.ends), left.shape[1], right.shape[1])
        return functional.grouped_mm(_aligned(left).T, _aligned(right), offs=grouping.ends)


GROUPED_MATMULS: dict[str, GroupedMatmul] = {
    GROUPED_MM: TorchGroupedMm(),
    TRITON: TritonMatmul(),
    PLAIN: LoopedMatmul(),
}


def _grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not len(rows):  # The operator refuses that.
        return rows.new_empty(0, matrices.shape[2])
    matrices = _aligned(matrices.mT).mT if matrices.stride(-1) > 1 else _aligned(matrices)
    return functional.grouped_mm(_aligned(rows), matrices, offs=ends)


def _aligned(tensor: Tensor) -> Tensor:
    """Lay a tensor out with each row at a multiple of 16 bytes, as the operator needs. Most already are."""
    width, multiple = tensor.shape[-1], _ALIGNMENT // tensor.element_size()
    if tensor.stride(-1) == 1 and tensor.stride(-2) >= width and tensor.stride(-2) % multiple == 0:
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], width + -width % multiple)[..., :width].copy_(tensor)
