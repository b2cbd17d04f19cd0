"""Grouped matmuls for mixtures of experts: rows are sorted by expert, and each is multiplied by its expert's matrix."""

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
    """Which expert each row belongs to, for rows that are sorted by expert.

    experts: [rows], each row's expert, numbered among this rank's experts.
    ends: [experts], int32, the index just past each expert's last row.
    """

    experts: Tensor
    ends: Tensor

    @cached_property
    def bounds(self) -> list[int]:
        """The experts' row boundaries as a Python list: expert i has the rows from `bounds[i]` to `bounds[i + 1]`.

        The first access copies `ends` from the GPU, which is a host-device sync.
        """
        return [0, *self.ends.tolist()]


class GroupedMatmul(ABC):
    def can_skip(self, grouping: Grouping, first: int, count: int) -> bool:
        """Say whether the `count` experts that start at index `first` are known to have no rows to multiply."""
        return grouping.bounds[first] == grouping.bounds[first + count]

    def multiply(self, rows: Tensor, matrices: Tensor, grouping: Grouping) -> Tensor:
        """Multiply each row by its expert's matrix.

        rows: [rows, inputs]; matrices: [experts, inputs, outputs]. Returns [rows, outputs].
        """
        out = rows.new_empty(len(rows), matrices.shape[2])
        self.multiply_into(out, rows, matrices, grouping, 0)
        return out

    @abstractmethod
    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        """For a range of experts, multiply each of their rows by its expert's matrix.

        `matrices[i]` belongs to expert `first + i`. The result for `rows[j]` is written to `out[j]`.
        """

    @abstractmethod
    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        """Return `left.T @ right` over each expert's rows, which is how the matrices' gradients are computed.

        left: [rows, m]; right: [rows, n]. Returns [experts, m, n].
        """


class TritonMatmul(GroupedMatmul):
    """A grouped matmul in one Triton launch, with no host-device sync. It needs an Ampere GPU or later."""

    def can_skip(self, grouping: Grouping, first: int, count: int) -> bool:
        return False  # Never skip experts: finding out which experts have no rows would need a host-device sync.

    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        operators.grouped_matmul(out, rows, matrices, grouping.ends, first)

    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        out = left.new_empty(len(grouping.ends), left.shape[1], right.shape[1])
        operators.grouped_outer(out, left, right, grouping.ends)
        return out


class LoopedMatmul(GroupedMatmul):
    """A grouped matmul that loops over the experts, and runs one matmul for each expert that has rows.

    It works on any device. Reading the experts' row counts costs one host-device sync per layer.
    """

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
    """A grouped matmul that calls PyTorch's `grouped_mm`.

    In bf16 on an H100 or a B200, `grouped_mm` is a single kernel. With any other dtype or device, it loops over the
    experts in C++. On a GPU, that loop causes a host-device sync in every call.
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
    if not len(rows):  # `grouped_mm` raises an error on empty input.
        return rows.new_empty(0, matrices.shape[2])
    matrices = _aligned(matrices.mT).mT if matrices.stride(-1) > 1 else _aligned(matrices)
    return functional.grouped_mm(_aligned(rows), matrices, offs=ends)


def _aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, copied if need be so that its row stride is a multiple of 16 bytes, as `grouped_mm` needs."""
    width = tensor.shape[-1]
    multiple = _ALIGNMENT // tensor.element_size()
    if tensor.stride(-1) == 1 and tensor.stride(-2) >= width and tensor.stride(-2) % multiple == 0:
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], width + -width % multiple)[..., :width].copy_(tensor)
