"""What a weight format provides. A weight and its scales are one flat parameter of bytes, for any engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

_ALIGNMENT = 16


@dataclass(frozen=True)
class WeightFormat(ABC):
    """How one frozen weight of this shape is held as bytes. `dtype` is the type that it is computed in."""

    # The `quant_method` of the checkpoints that are stored in it.
    stored_as: ClassVar[str]

    shape: torch.Size
    dtype: torch.dtype
    # Conv1D stores (inputs, outputs), and is held as the Linear that it stands for.
    transposed: bool = False

    @property
    @abstractmethod
    def part_bytes(self) -> list[int]:
        """The sizes of the packed values, and of each tensor of scales after them."""

    @property
    def nbytes(self) -> int:
        return sum(map(_aligned, self.part_bytes))

    def parts(self, joined: Tensor) -> list[Tensor]:
        padded = joined.detach().split([_aligned(size) for size in self.part_bytes])
        return [part[:size] for part, size in zip(padded, self.part_bytes, strict=True)]

    def join(self, *parts: Tensor) -> Tensor:
        joined = torch.zeros(self.nbytes, dtype=torch.uint8, device=parts[0].device)
        for target, part in zip(self.parts(joined), parts, strict=True):
            target.copy_(part.contiguous().view(-1).view(torch.uint8))
        return joined

    @abstractmethod
    def adopt(self, name: str, stored: Any) -> Tensor:
        """Turn a weight that is stored in this format, as `PublishedWeights.read_quantized` gives it, into bytes."""

    @abstractmethod
    def dequantize_parts(self, *parts: Tensor) -> Tensor: ...

    def dequantize(self, joined: Tensor, in_one_pass: bool = False) -> Tensor:
        """Give the weight. `in_one_pass` asks for a Triton kernel, unless the format's own library has a kernel."""
        return self.dequantize_parts(*self.parts(joined))

    def divides_among(self, experts: int) -> bool:
        """Say whether no block of values with one scale reaches from one expert into the next."""
        one = replace(self, shape=torch.Size([self.shape[0] // experts, *self.shape[1:]]))
        return [experts * size for size in one.part_bytes] == self.part_bytes

    def bytes_per_expert(self, experts: int) -> list[int]:
        return [size // experts for size in self.part_bytes]

    def parts_by_expert(self, joined: Tensor, experts: int) -> list[Tensor]:
        """Give each part a row for every expert."""
        return [part.view(experts, -1) for part in self.parts(joined)]

    def dequantize_experts(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Dequantize some rows of `parts_by_expert`, which together have this shape."""
        return replace(self, shape=shape).dequantize_parts(*(part.flatten() for part in parts))

    @abstractmethod
    def dequantize_experts_in_one_pass(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Do as `dequantize_experts` does, in one Triton kernel."""

    def multiply(self, inputs: Tensor, joined: Tensor, in_one_pass: bool = False) -> Tensor:
        return inputs @ self.dequantize(joined, in_one_pass).T

    def check_size(self, what: str) -> None:  # noqa: B027
        """Raise a refusal if the weight is too large for this format."""


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Quantization:
    """Which weights of a model are held in which format."""

    linears: tuple[str, ...]
    # The names of fused experts' parameters.
    experts: tuple[str, ...]
    # Takes a `WeightFormat`'s fields.
    make_format: Callable[..., WeightFormat]
    # Whether that is QLoRA's 4 bits, and not a format that only comes with a checkpoint.
    is_qlora: bool = True
