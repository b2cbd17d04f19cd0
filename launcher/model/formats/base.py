"""What a weight format provides. A weight and its scales are one flat parameter of bytes, for any engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightFormat(ABC):
    """How one frozen weight of this shape is held as bytes. `dtype` is the type that it is computed in."""

    shape: torch.Size
    dtype: torch.dtype
    # Conv1D stores (inputs, outputs), and is held as the Linear that it stands for.
    transposed: bool = False

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def quantize(self, weight: Tensor, device: torch.device) -> Tensor:
        """Turn a weight that is stored in floating point into bytes."""

    @abstractmethod
    def adopt(self, name: str, stored: Any) -> Tensor:
        """Turn a weight that is stored in this format, as `PublishedWeights.read_quantized` gives it, into bytes."""

    @abstractmethod
    def dequantize(self, joined: Tensor) -> Tensor: ...

    def multiply(self, inputs: Tensor, joined: Tensor) -> Tensor:
        return inputs @ self.dequantize(joined).T

    def check_size(self, what: str) -> None:  # noqa: B027
        """Raise a refusal if the weight is too large for this format."""


@dataclass(frozen=True)
class Quantization:
    """Which linear modules of a model are held in which format. Experts always are."""

    linears: tuple[str, ...]
    # Takes a `WeightFormat`'s fields.
    make_format: Callable[..., WeightFormat]
