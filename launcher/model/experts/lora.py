"""LoRA on fused experts. PEFT decides which parameters are adapted, and we store the A and B factors in our own layout.

PEFT stores B as [outputs, LoRA rank × experts], with the experts' columns interleaved. We store B as
[experts × outputs, LoRA rank]. Under expert parallelism, each GPU's experts are then one contiguous range of rows.
"""

from dataclasses import dataclass

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.errors import Refusal
from launcher.model.experts.sites import Experts, Factors, Projection, experts_in, named_projections


def adopt_factors(model: PreTrainedModel, all_experts: list[Experts]) -> None:
    """Replace PEFT's LoRA wrappers on the experts with plain A and B parameters, on the meta device.

    The new parameters keep each expert's rows contiguous, so that expert parallelism can split them.
    """
    projections = {
        (projection.owner, projection.attribute): projection
        for experts in all_experts
        for projection in experts.projections
    }
    wrappers = {name: module for name, module in model.named_modules() if isinstance(module, ParamWrapper)}
    for name, wrapper in reversed(wrappers.items()):
        owner = wrapper.get_base_layer()
        attribute = wrapper.parameter_name
        if (owner, attribute) not in projections:
            message = f"target_parameters can name only the matrices of fused experts, and not {name}.{attribute}."
            raise Refusal("unsupported", message)
        rank = wrapper.r["default"]
        shares_a = getattr(owner, attribute).ndim == 2
        is_transposed = not shares_a and getattr(owner, "is_transposed", False)
        projections[owner, attribute].factors = Factors(
            peft_name=name,
            rank=rank,
            scaling=wrapper.scaling["default"],
            is_transposed=is_transposed,
            shares_a=shares_a,
        )
        a, b = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
        for half, shape in (("lora_A", a.shape), ("lora_B", (b.numel() // rank, rank))):
            if not hasattr(owner, half):
                owner.add_module(half, nn.Module())
            getattr(owner, half).register_parameter(attribute, nn.Parameter(torch.empty(shape, device="meta")))
        model.set_submodule(name, owner)


@dataclass(frozen=True)
class FactorInPeft:
    """How PEFT's files store one LoRA matrix (A or B) of the fused experts: its key and its layout."""

    module: str
    half: str  # "lora_A" or "lora_B".
    # PEFT joins the experts' B matrices into one by interleaving their columns: with 8 experts, column j of expert e
    # becomes column 8 × j + e. This field is then the number of experts. It is 1 if PEFT's layout is the same as ours.
    interleaved: int = 1

    @property
    def name(self) -> str:
        return f"{self.module}.{self.half}.weight"

    def shape(self, ours: torch.Size) -> tuple[int, int]:
        """Return this LoRA matrix's shape in PEFT's files, given the shape in which we store it."""
        return ours[0] // self.interleaved, ours[1] * self.interleaved

    def to_peft(self, ours: Tensor) -> Tensor:
        return ours.unflatten(0, (self.interleaved, -1)).permute(1, 2, 0).flatten(1)

    def from_peft(self, theirs: Tensor) -> Tensor:
        return theirs.unflatten(1, (-1, self.interleaved)).permute(2, 0, 1).flatten(0, 1)


def adapted_projections(model: nn.Module) -> dict[str, tuple[Experts, Projection]]:
    """Return the experts' projections that have LoRA, keyed by their weight's name in the transformers model."""
    named = named_projections(model, experts_in(model))
    return {name: (experts, projection) for name, (experts, projection) in named.items() if projection.factors}


def factor_name(weight: str, half: str) -> str:
    """Return the parameter name of LoRA's A or B matrix for the experts' weight that is named `weight`.

    `half` selects the matrix, and is "lora_A" or "lora_B".
    """
    owner, _, attribute = weight.rpartition(".")
    return f"{owner}.{half}.{attribute}"


def factors_in_peft(model: nn.Module) -> dict[str, FactorInPeft]:
    """Map the name of each LoRA matrix on the fused experts to that matrix's key and layout in PEFT's files."""
    stored = {}
    for weight, (experts, projection) in adapted_projections(model).items():
        factors = projection.factors
        assert factors
        for half, interleaved in (("lora_A", 1), ("lora_B", 1 if factors.shares_a else experts.count)):
            stored[factor_name(weight, half)] = FactorInPeft(factors.peft_name, half, interleaved)
    return stored


def merged_weight(weight: Tensor, a: Tensor, b: Tensor, factors: Factors) -> Tensor:
    """Return the experts' weight with the LoRA update `scaling × B A` added, in fp32."""
    if factors.shares_a:
        return torch.addmm(weight.float(), b, a, alpha=factors.scaling)
    a, b = (factor.unflatten(0, (len(weight), -1)) for factor in (a, b))
    return torch.baddbmm(weight.float(), *((a.mT, b.mT) if factors.is_transposed else (b, a)), alpha=factors.scaling)
