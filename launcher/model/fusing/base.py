"""Testing whether a module computes the same function as a fused kernel.

A class name is not enough: `RMSNorm` subtracts the mean in one model family and adds 1 to its weight in another. So we
run a copy of the module on random inputs with random weights, and fuse it only if it matches the kernel's formula.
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
    """A way to replace one module's computation with a fused kernel. `apply` installs the kernel."""

    # The name of the fused operation, such as "gated activation". The planner chooses a kernel for each such name. None
    # if the fusion needs only PyTorch's built-in operators.
    operation: str | None
    apply: Callable[[FusedKernels], None]


def seeded_randn(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def replace_one_input_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
    """Replace a `forward` that takes one tensor. The model may pass that tensor by position or by any keyword."""
    replace_forward(module, lambda *args, **kwargs: forward(*args, *kwargs.values()))


def takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def forward_with_overrides(module: nn.Module, **attributes: Any) -> Callable[[Tensor], Tensor]:
    """Return a function that runs the stock `forward` on a shallow copy of `module`.

    In the copy, `attributes` replace the parameters and child modules of the same names.
    """
    twin = copy.copy(module)
    vars(twin).update(attributes, training=True)
    return lambda hidden: type(twin).forward(twin, hidden.clone())


def matches(function: Callable[[Tensor], Any], hidden: Tensor, expected: Tensor) -> bool:
    """Return whether `function(hidden)` runs and equals `expected` in every row, up to fp32 rounding."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            actual = function(hidden)
            is_close = (actual - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)
            return actual.shape == expected.shape and bool(is_close.all())
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        # If the module under test raises an error, it does not match the fused kernel. For example, it may expect other
        # shapes, return a tuple, or read `gate_proj.weight` after the test has replaced `gate_proj` with a function.
        return False
