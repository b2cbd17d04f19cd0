"""Liger's fused kernels, in place of the norms and gated feed-forward blocks that are found to compute the same."""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.model.forwards import replace_forward
from launcher.model.skeleton import decoder_layers

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Liger holds a whole row in one block.
_WIDEST = 65536


@dataclass(frozen=True)
class FusedKernels:
    """A norm that takes what `plain_norm` does, and gates that each give an activation of one tensor times another."""

    norm: Callable[[Tensor, Tensor, float, float], Tensor]
    gates: dict[str, Callable[[Tensor, Tensor], Tensor]]


def liger_kernels() -> FusedKernels:
    from liger_kernel.transformers.functional import liger_geglu, liger_rms_norm, liger_swiglu

    # Gemma's mode is fp32 throughout. In place, the backward pass would overwrite a gradient that a residual shares.
    norm = partial(liger_rms_norm, casting_mode="gemma", in_place=False)
    return FusedKernels(norm, {"silu": liger_swiglu, "gelu": liger_geglu})


def plain_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps) * (weight + offset)


def fuse(model: Any, kernels: FusedKernels) -> None:
    for module, forward in list(fusable(model)):
        replace_forward(module, partial(forward, kernels, module))


def fusable(model: Any) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """Yield each module that can be fused, with what would replace its forward pass. The model needs no weights."""
    for module in decoder_layers(model)[1].modules():
        takes_one_tensor = len(inspect.signature(type(module).forward).parameters) == 2
        if takes_one_tensor and (forward := _as_norm(module) or _as_gated(module)):
            yield module, forward


def _as_norm(module: nn.Module) -> Callable[..., Tensor] | None:
    own = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if list(own) != ["weight"] or own["weight"].ndim != 1 or len(own["weight"]) > _WIDEST or not isinstance(eps, float):
        return None
    weight, hidden = _noise(len(own["weight"])), _noise(1, 3, len(own["weight"])) + 1
    hidden[0, 0] *= eps**0.5  # Where it matters how eps comes in.
    twin = _twin(module, weight=nn.Parameter(weight))
    offsets = (offset for offset in (0.0, 1.0) if _gives(twin, hidden, plain_norm(hidden, weight, eps, offset)))
    return next((partial(_fused_norm, eps, offset) for offset in offsets), None)


def _as_gated(module: nn.Module) -> Callable[..., Tensor] | None:
    projections = [getattr(module, name, None) for name in _PROJECTIONS]
    if not all(getattr(one, "out_features", _WIDEST + 1) <= _WIDEST for one in projections):
        return None
    if any(not name.startswith(_PROJECTIONS) for name, _ in module.named_parameters()):
        return None
    matrices = _noise(3, 64, 64) / 8
    gate, up, down = stand_ins = [partial(functional.linear, weight=matrix) for matrix in matrices]
    twin = _twin(module, **dict(zip(_PROJECTIONS, stand_ins, strict=True)))
    hidden = _noise(1, 3, 64) * torch.tensor([[0.1], [1], [30]])  # Large enough to meet any clamp.
    names = (name for name, act in ACTIVATIONS.items() if _gives(twin, hidden, down(act(gate(hidden)) * up(hidden))))
    return next((partial(_fused_gate, name) for name in names), None)


def _fused_norm(eps: float, offset: float, kernels: FusedKernels, module: Any, hidden: Tensor) -> Tensor:
    return kernels.norm(hidden, module.weight, eps, offset)


def _fused_gate(activation: str, kernels: FusedKernels, module: Any, hidden: Tensor) -> Tensor:
    return module.down_proj(kernels.gates[activation](module.gate_proj(hidden), module.up_proj(hidden)))


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _twin(module: nn.Module, **attributes: Any) -> nn.Module:
    """Copy a module with other attributes, which are found before its parameters and children."""
    twin = copy.copy(module)
    vars(twin).update(attributes, training=True)
    return twin


def _gives(twin: nn.Module, hidden: Tensor, expected: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            found = type(twin).forward(twin, hidden.clone())
            return bool(((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
    except (TypeError, RuntimeError):  # It takes other shapes, or gives more than a tensor.
        return False
