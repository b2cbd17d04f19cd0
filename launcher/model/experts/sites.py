"""The fused experts of a model, each described in one form however its family stores them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from launcher.kernels.selection import FusedKernels
from launcher.model.skeleton import decoder_layers, replace_parameter
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.parallel.expert_group import ExpertGroup

ATTRIBUTE = "shardfit_experts"


@dataclass(frozen=True)
class Factors:
    """LoRA's two factors on a projection. Its owner has them as `lora_A.<attribute>` and `lora_B.<attribute>`."""

    # The module that has them in PEFT's files.
    peft_name: str
    rank: int
    scaling: float
    # Whether the update of a stored matrix is (B A) transposed.
    is_transposed: bool
    # Whether all experts have the same A, as they do where their matrices are stored as one.
    shares_a: bool


@dataclass(eq=False)
class Projection:
    """A matrix for each expert, in one parameter of `owner`, expert after expert along its first dimension."""

    owner: Any
    attribute: str
    # Whether each is (inputs, outputs), and not the other way round as a linear module's is.
    is_transposed: bool
    bias: str | None = None
    weight_format: ByExpert | None = None
    factors: Factors | None = None

    def places(self) -> list[tuple[nn.Module, str]]:
        """List the module and the name of each parameter of which every expert has its own part."""
        places = [(self.owner, name) for name in (self.attribute, self.bias) if name]
        if self.factors:
            places += [] if self.factors.shares_a else [(self.owner.lora_A, self.attribute)]
            places.append((self.owner.lora_B, self.attribute))
        return places


@dataclass(eq=False)
class Experts:
    module: Any
    count: int
    # `activate` takes what these give, and `down` takes what that gives.
    ups: tuple[Projection, ...]
    activate: Callable[..., Tensor]
    down: Projection
    # Takes the output, and each row's expert.
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None
    group: ExpertGroup = field(default_factory=ExpertGroup)
    kernels: FusedKernels = field(default_factory=FusedKernels)
    # Told at each call the experts that this rank's tokens chose, and how many rows this rank computed.
    observe: Callable[[Tensor, int], None] | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.ups, self.down

    @property
    def own_count(self) -> int:
        return self.count // self.group.size

    def places(self) -> list[tuple[nn.Module, str]]:
        return [place for projection in self.projections for place in projection.places()]

    def divide_among(self, group: ExpertGroup) -> None:
        """Keep room for only this rank's experts. They have no values yet."""
        self.group = group
        for owner, name in self.places():
            whole = getattr(owner, name)
            replace_parameter(
                owner, [name], whole.new_empty(len(whole) // group.size, *whole.shape[1:]), whole.requires_grad
            )


def find_experts(model: Any) -> list[Experts]:
    """Describe the fused experts in the layers of a stock model."""
    return [experts for module in decoder_layers(model)[1].modules() if (experts := _described(module))]


def experts_in(module: nn.Module) -> list[Experts]:
    """List the experts that we run, in a model that is built or in a part of one."""
    return [vars(one)[ATTRIBUTE] for one in module.modules() if ATTRIBUTE in vars(one)]


def named_projections(model: nn.Module, found: list[Experts]) -> dict[str, tuple[Experts, Projection]]:
    """List these experts' projections by the name of their weight in `model`."""
    names = {module: name for name, module in model.named_modules()}
    return {f"{names[one.owner]}.{one.attribute}": (experts, one) for experts in found for one in experts.projections}


def own_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Collect the parameters that are divided with the experts."""
    return {getattr(owner, name) for experts in experts_in(module) for owner, name in experts.places()}


def has_interface(module: nn.Module) -> bool:
    """Say whether a module calls the function that transformers' `ExpertsInterface` gives it."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def takes_every_token(module: nn.Module) -> bool:
    """Say whether the stock model gives each of these experts all tokens, those of others as zeros."""
    return len(inspect.signature(type(module).forward).parameters) == 2 and not has_interface(module)


def _described(module: Any) -> Experts | None:
    if has_interface(module):
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        up, down = (
            Projection(module, name, module.is_transposed, f"{name}_bias" if module.has_bias else None)
            for name in names
        )
        # The interface's own functions call these two private methods as well.
        activate = module._apply_gate if module.has_gate else module.act_fn
        normalize = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        return Experts(module, len(module.down_proj), (up,), activate, down, normalize)
    # Two forms that are not on the interface: DBRX's, and Llama 4's.
    inner = getattr(module, "mlp", None)
    if isinstance(inner, nn.Module) and _parameter_names(inner) == {"w1", "v1", "w2"}:
        ups, act = (
            (Projection(inner, "w1", False), Projection(inner, "v1", False)),
            inner.get_submodule("activation_fn"),
        )
        return Experts(module, module.num_experts, ups, lambda gate, up: act(gate) * up, Projection(inner, "w2", True))
    if _parameter_names(module) == {"gate_up_proj", "down_proj"} and takes_every_token(module):

        def gated(both: Tensor) -> Tensor:
            gate, up = both.chunk(2, -1)
            return module.act_fn(gate) * up

        up, down = Projection(module, "gate_up_proj", True), Projection(module, "down_proj", True)
        return Experts(module, len(module.down_proj), (up,), gated, down)
    return None


def _parameter_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_parameters(recurse=False)}
