"""How a module is tried against a kernel's formula.

Names say little: `RMSNorm` subtracts the mean in one family and adds 1 to its weight in another. So a copy of the
module is run on noise, with noise for weights, and is fused only if it gives what the formula does.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.kernels.selection import FusedKernels


@dataclass(frozen=True)
class Fusion:
    """`operation` is the name under which a plan chooses its kernel, or None if PyTorch's own operators do."""

    operation: str | None
    apply: Callable[[FusedKernels], None]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def twin_forward(module: nn.Module, **attributes: Any) -> Callable[[Tensor], Tensor]:
    """Give the stock forward pass of a copy of a module, in which these attributes hide its parameters and children."""
    twin = copy.copy(module)
    vars(twin).update(attributes, training=True)
    return lambda hidden: type(twin).forward(twin, hidden.clone())


def gives(function: Callable[[Tensor], Any], hidden: Tensor, expected: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            found = function(hidden)
            is_close = (found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)
            return found.shape == expected.shape and bool(is_close.all())
    except (TypeError, ValueError, IndexError, RuntimeError):  # It takes other shapes, or gives more than a tensor.
        return False
