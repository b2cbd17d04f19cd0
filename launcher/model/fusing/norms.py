"""Finding and fusing RMS norms."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.kernels import OFFSET_NORM
from launcher.kernels.gates import WIDEST_ROW
from launcher.kernels.norms import plain_norm
from launcher.kernels.selection import FusedKernels
from launcher.model.fusing.base import (
    Fusion,
    forward_with_overrides,
    matches,
    replace_one_input_forward,
    seeded_randn,
    takes_one_tensor,
)


def as_norm(module: nn.Module) -> Fusion | None:
    """If `module` is an RMS norm, return a `Fusion` that can replace its forward pass with a fused kernel.

    The norm must scale by `weight`, or by `1 + weight` as Gemma's does.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or not takes_one_tensor(module):
        return None
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or parameters["weight"].ndim != 1 or len(parameters["weight"]) > WIDEST_ROW:
        return None
    width = len(parameters["weight"])
    weight = seeded_randn(width)
    hidden = seeded_randn(1, 3, width) + 1
    # Make one token of the test input tiny, so that eps affects the output. If `module` uses eps differently from our
    # kernel, for example outside the square root, the two outputs then differ and `module` is not fused.
    hidden[0, 0] *= eps**0.5
    stock = forward_with_overrides(module, weight=nn.Parameter(weight))
    for offset in (0.0, 1.0):
        if matches(stock, hidden, plain_norm(hidden, weight, eps, offset)):
            return Fusion(OFFSET_NORM if offset else None, partial(_fuse, module, eps, offset))
    return None


def _fuse(module: Any, eps: float, offset: float, kernels: FusedKernels) -> None:
    norm = kernels.offset_norm if offset else kernels.norm

    def forward(hidden: Tensor) -> Tensor:
        return norm(hidden, module.weight, eps, offset)

    replace_one_input_forward(module, forward)
