"""The interface of a quantized weight format.

A quantized weight has several "parts": its packed values, and one or more tensors of scales. We concatenate the parts
into one flat uint8 parameter called `joined`, with each part aligned to 16 bytes. Every training engine, such as FSDP
or DeepSpeed, can then shard, gather and offload `joined` like any other parameter, and the scales always travel with
their values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

_ALIGNMENT = 16


@dataclass(frozen=True)
class WeightFormat(ABC):
    """The byte layout of one frozen, quantized weight of shape `shape`. Matmuls dequantize the weight to `dtype`."""

    # The `quant_method` in the config of checkpoints that are stored in this format.
    stored_as: ClassVar[str]

    shape: torch.Size
    dtype: torch.dtype
    # Whether the checkpoint stores the weight as [inputs, outputs], as Conv1D does. Once quantized, a linear module's
    # weight is always [outputs, inputs].
    transposed: bool = False

    @property
    @abstractmethod
    def part_bytes(self) -> list[int]:
        """The size in bytes of the weight's packed values, followed by the size of each of its tensors of scales."""

    @property
    def nbytes(self) -> int:
        return sum(map(_aligned, self.part_bytes))

    def parts(self, joined: Tensor) -> list[Tensor]:
        """Split the flat parameter `joined` into uint8 views: first the packed values, then each tensor of scales."""
        padded = joined.detach().split([_aligned(size) for size in self.part_bytes])
        return [part[:size] for part, size in zip(padded, self.part_bytes, strict=True)]

    def join(self, *parts: Tensor) -> Tensor:
        """Concatenate a weight's packed values and scales into one flat uint8 tensor of length `nbytes`."""
        joined = torch.zeros(self.nbytes, dtype=torch.uint8, device=parts[0].device)
        for target, part in zip(self.parts(joined), parts, strict=True):
            target.copy_(part.contiguous().view(-1).view(torch.uint8))
        return joined

    @abstractmethod
    def adopt(self, name: str, stored: Any) -> Tensor:
        """Concatenate the packed values and scales of an already quantized weight into one flat uint8 tensor.

        `stored` holds the values and scales, as `PublishedWeights.read_quantized` read them from the checkpoint.
        """

    @abstractmethod
    def dequantize_parts(self, *parts: Tensor) -> Tensor: ...

    def dequantize(self, joined: Tensor, in_one_pass: bool = False) -> Tensor:
        """Return the dequantized weight.

        `in_one_pass` asks for the work to be done by a single Triton kernel. Only the FP8 subclass uses this flag. The
        4-bit subclass ignores it, because bitsandbytes already dequantizes with a single kernel.
        """
        return self.dequantize_parts(*self.parts(joined))

    def divides_among(self, experts: int) -> bool:
        """Return whether this weight, which holds the matrices of `experts` experts, can be split by expert.

        It can be split only if no two experts share a scale.
        """
        one_expert = replace(self, shape=torch.Size([self.shape[0] // experts, *self.shape[1:]]))
        return [experts * size for size in one_expert.part_bytes] == self.part_bytes

    def bytes_per_expert(self, experts: int) -> list[int]:
        return [size // experts for size in self.part_bytes]

    def parts_by_expert(self, joined: Tensor, experts: int) -> list[Tensor]:
        """Split the quantized weight of an MoE layer's fused experts into its packed values and its scales.

        `joined` is the flat uint8 tensor that holds both. Each returned tensor has shape [experts, bytes per expert].
        """
        return [part.view(experts, -1) for part in self.parts(joined)]

    def dequantize_experts(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Dequantize some of the experts into a tensor of this `shape`.

        `parts` is the list that `parts_by_expert` returns, with each tensor sliced to the rows of the wanted experts.
        """
        return replace(self, shape=shape).dequantize_parts(*(part.flatten() for part in parts))

    @abstractmethod
    def dequantize_experts_in_one_pass(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the same as `dequantize_experts`, using a single Triton kernel."""

    def multiply(self, inputs: Tensor, joined: Tensor, in_one_pass: bool = False) -> Tensor:
        """Return `inputs @ weight.T` for the quantized weight: [..., in_features] to [..., out_features]."""
        return inputs @ self.dequantize(joined, in_one_pass).T

    def check_size(self, what: str) -> None:  # noqa: B027
        """Raise a `Refusal` error if the weight is too large for this format. `what` is the weight's name."""


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Quantization:
    """Which of a model's weights are quantized on the device, and in which format."""

    # The names of the linear modules whose weights are quantized.
    linears: tuple[str, ...]
    # The names of the fused experts' parameters that are quantized.
    experts: tuple[str, ...]
    # Makes the `WeightFormat` of one weight, from its `shape`, `dtype` and `transposed`.
    make_format: Callable[..., WeightFormat]
    # True if the format is QLoRA's NF4 or FP4. False if it is FP8 or MXFP4, which shardfit uses only for weights that
    # the checkpoint already stores in that format.
    is_qlora: bool = True
