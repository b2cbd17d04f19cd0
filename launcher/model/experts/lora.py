"""LoRA on fused experts. PEFT says what is adapted and how; the factors are then held expert by expert.

PEFT's B has each expert's columns scattered. Here it is (experts × outputs, rank), so an owner's part is one range.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from launcher.errors import Refusal
from launcher.model.experts.sites import Experts, Factors, Projection, experts_in, named_projections


def adopt_factors(model: Any, found: list[Experts]) -> None:
    """Replace the wrappers that PEFT has put on the experts' parameters by empty factors of our own."""
    projections = {(one.owner, one.attribute): one for experts in found for one in experts.projections}
    wrappers: dict[str, Any] = {name: one for name, one in model.named_modules() if isinstance(one, ParamWrapper)}
    for name, wrapper in reversed(wrappers.items()):
        owner, attribute = wrapper.get_base_layer(), wrapper.parameter_name
        if (owner, attribute) not in projections:
            message = f"target_parameters can name only the matrices of fused experts, and not {name}.{attribute}."
            raise Refusal("unsupported", message)
        rank, shares_a = wrapper.r["default"], getattr(owner, attribute).ndim == 2
        is_transposed = not shares_a and getattr(owner, "is_transposed", False)
        projections[owner, attribute].factors = Factors(name, rank, wrapper.scaling["default"], is_transposed, shares_a)
        a, b = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
        for half, shape in (("lora_A", a.shape), ("lora_B", (b.numel() // rank, rank))):
            if not hasattr(owner, half):
                owner.add_module(half, nn.Module())
            getattr(owner, half).register_parameter(attribute, nn.Parameter(torch.empty(shape, device="meta")))
        model.set_submodule(name, owner)


@dataclass(frozen=True)
class FactorInPeft:
    """Where and how PEFT's files have one of our factors."""

    module: str
    half: str
    # The experts whose columns are interleaved there.
    interleaved: int = 1

    @property
    def name(self) -> str:
        return f"{self.module}.{self.half}.weight"

    def shape(self, ours: torch.Size) -> tuple[int, int]:
        return ours[0] // self.interleaved, ours[1] * self.interleaved

    def to_peft(self, ours: Tensor) -> Tensor:
        return ours.unflatten(0, (self.interleaved, -1)).permute(1, 2, 0).flatten(1)

    def from_peft(self, theirs: Tensor) -> Tensor:
        return theirs.unflatten(1, (-1, self.interleaved)).permute(2, 0, 1).flatten(0, 1)


def adapted_projections(model: nn.Module) -> dict[str, tuple[Experts, Projection]]:
    """List the projections that have factors, by the name of their weight in the stock model."""
    named = named_projections(model, experts_in(model))
    return {name: (experts, one) for name, (experts, one) in named.items() if one.factors}


def factor_name(weight: str, half: str) -> str:
    owner, _, attribute = weight.rpartition(".")
    return f"{owner}.{half}.{attribute}"


def factors_in_peft(model: nn.Module) -> dict[str, FactorInPeft]:
    """Say how PEFT stores each factor, by our name for it."""
    stored = {}
    for weight, (experts, projection) in adapted_projections(model).items():
        factors = projection.factors
        assert factors
        for half, interleaved in (("lora_A", 1), ("lora_B", 1 if factors.shares_a else experts.count)):
            stored[factor_name(weight, half)] = FactorInPeft(factors.peft_name, half, interleaved)
    return stored


def merged_weight(weight: Tensor, a: Tensor, b: Tensor, factors: Factors) -> Tensor:
    """Add the update to the experts' matrices, in fp32."""
    if factors.shares_a:
        return torch.addmm(weight.float(), b, a, alpha=factors.scaling)
    a, b = (factor.unflatten(0, (len(weight), -1)) for factor in (a, b))
    return torch.baddbmm(weight.float(), *((a.mT, b.mT) if factors.is_transposed else (b, a)), alpha=factors.scaling)
