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
from launcher.model.forward.wrapping import replace_forward


@dataclass(frozen=True)
class Fusion:
    """`operation` is the name under which a plan chooses its kernel, or None if PyTorch's own operators do."""

    operation: str | None
    apply: Callable[[FusedKernels], None]


def seeded_randn(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def replace_one_input_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
    """Replace a forward pass of one tensor, which a model may pass by whatever name its own code gave that."""
    replace_forward(module, lambda *args, **kwargs: forward(*args, *kwargs.values()))


def takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def forward_with_overrides(module: nn.Module, **attributes: Any) -> Callable[[Tensor], Tensor]:
    """Give the stock forward pass of a copy of a module, in which these attributes hide its parameters and children."""
    twin = copy.copy(module)
    vars(twin).update(attributes, training=True)
    return lambda hidden: type(twin).forward(twin, hidden.clone())


def matches(function: Callable[[Tensor], Any], hidden: Tensor, expected: Tensor) -> bool:
    """Say whether `function(hidden)` runs, and equals `expected` in every row up to fp32's rounding."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            found = function(hidden)
            is_close = (found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)
            return found.shape == expected.shape and bool(is_close.all())
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        # It reads its children's weights, takes other shapes, or gives more than a tensor.
        return False
