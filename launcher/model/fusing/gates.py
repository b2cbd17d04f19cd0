"""Finding and fusing gated activations such as SwiGLU, in feed-forward blocks and in experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from launcher.kernels import GATE
from launcher.kernels.gates import ACTIVATIONS, WIDEST_ROW, plain_gate, plain_packed_gate
from launcher.kernels.selection import FusedKernels
from launcher.model.experts.sites import Experts, experts_in, find_experts
from launcher.model.fusing.base import (
    Fusion,
    forward_with_overrides,
    matches,
    replace_one_input_forward,
    seeded_randn,
    takes_one_tensor,
)

# The names of a gated feed-forward block's child modules. In `_SEPARATE`, the gate and up projections are two modules.
# In `_PACKED`, they are one.
_SEPARATE = ("gate_proj", "up_proj", "down_proj")
_PACKED = ("gate_up_proj", "down_proj")
_WIDTH = 64


def _trial_input(width: int) -> Tensor:
    # This input tests whether a module matches the fused kernel's formula. The last token's values are large, so that a
    # module that clamps its activations fails the test.
    return seeded_randn(1, 3, width) * torch.tensor([[0.1], [1], [30]])


def as_gate(module: nn.Module) -> Fusion | None:
    """Return a `Fusion` that can replace a feed-forward block's gated activation, such as SwiGLU, with a fused kernel.

    Return None unless `module` is a gated feed-forward block with an activation that our kernels support.
    """
    if not hasattr(module, "down_proj") or not takes_one_tensor(module):
        return None
    hidden = _trial_input(_WIDTH)
    matrices = seeded_randn(3, _WIDTH, _WIDTH) / 8
    gate, up, down = (partial(functional.linear, weight=matrix) for matrix in matrices)
    if _has_only(module, _SEPARATE):
        stock = forward_with_overrides(module, gate_proj=gate, up_proj=up, down_proj=down)
        for activation in ACTIVATIONS:
            if matches(stock, hidden, down(plain_gate(activation, gate(hidden), up(hidden)))):
                return Fusion(GATE, partial(_fuse_separate, module, activation))
    elif _has_only(module, _PACKED):
        gate_and_up = partial(functional.linear, weight=matrices[:2].flatten(0, 1))
        stock = forward_with_overrides(module, gate_up_proj=gate_and_up, down_proj=down)
        if matches(stock, hidden, down(plain_packed_gate(gate_and_up(hidden)))):
            return Fusion(GATE, partial(_fuse_packed, module))
    return None


def _has_only(module: nn.Module, projections: tuple[str, ...]) -> bool:
    """Return whether the child modules named in `projections` hold all of `module`'s parameters.

    Also return False if any of those children has more output features than the fused kernel supports.
    """
    widths = (getattr(getattr(module, name, None), "out_features", WIDEST_ROW + 1) for name in projections)
    return max(widths) <= WIDEST_ROW and all(name.startswith(projections) for name, _ in module.named_parameters())


def _fuse_separate(module: Any, activation: str, kernels: FusedKernels) -> None:
    if gate := kernels.gate:
        replace_one_input_forward(
            module, lambda x: module.down_proj(gate(activation, module.gate_proj(x), module.up_proj(x)))
        )


def _fuse_packed(module: Any, kernels: FusedKernels) -> None:
    if gate := kernels.packed_gate:
        replace_one_input_forward(module, lambda hidden: module.down_proj(gate(module.gate_up_proj(hidden))))


def expert_gates(model: PreTrainedModel) -> Iterator[tuple[nn.Module, Fusion]]:
    """Yield each module of MoE experts that uses SwiGLU, with a `Fusion` that can replace SwiGLU with a fused kernel.

    The module's gate and up projections may be two separate weights or one combined weight.
    """
    gate_and_up = _trial_input(2 * _WIDTH)[0]
    for experts in experts_in(model) or find_experts(model):

        def stock(both: Tensor, experts: Experts = experts) -> Tensor:
            return experts.activate(*both.clone().chunk(len(experts.ups), -1))

        if matches(stock, gate_and_up, plain_packed_gate(gate_and_up)):
            yield experts.module, Fusion(GATE, partial(_fuse_experts, experts))


def _fuse_experts(experts: Experts, kernels: FusedKernels) -> None:
    if kernels.gate and kernels.packed_gate:
        experts.activate = kernels.packed_gate if len(experts.ups) == 1 else partial(kernels.gate, "silu")
