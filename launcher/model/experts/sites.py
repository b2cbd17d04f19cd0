"""Finding a model's fused experts, and describing them in one form whichever way the model family stores them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.kernels.selection import FusedKernels
from launcher.model.skeleton import decoder_layers, replace_parameter
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.parallel.expert_group import ExpertGroup

# The attribute of an experts module that holds its `Experts` description.
ATTRIBUTE = "shardfit_experts"


@dataclass(frozen=True)
class Factors:
    """The LoRA settings of one projection of the fused experts.

    The A and B matrices are not held here. They are the parameters `lora_A.<attribute>` and `lora_B.<attribute>` of the
    module `Projection.owner`.
    """

    # The name of PEFT's wrapper module for this projection. A saved adapter's keys for A and B include this name.
    peft_name: str
    rank: int
    scaling: float
    # Whether the LoRA update B A has to be transposed before it is added to an expert's stored weight.
    is_transposed: bool
    # Whether all experts share one LoRA A matrix. This is true if the model concatenates the experts' weights into one
    # 2-D parameter, as DBRX does.
    shares_a: bool


@dataclass(eq=False)
class Projection:
    """One linear projection of all experts: the parameter `owner.<attribute>`, with the experts along dimension 0."""

    owner: Any
    attribute: str
    # Whether each expert's matrix is [inputs, outputs], and not [outputs, inputs] as in `nn.Linear`.
    is_transposed: bool
    bias: str | None = None  # The name of the bias parameter on `owner`.
    weight_format: ByExpert | None = None
    factors: Factors | None = None

    def places(self) -> list[tuple[nn.Module, str]]:
        """Return (module, attribute name) for each parameter of this projection that can be split by expert.

        These are the weight, the bias, LoRA's B, and LoRA's A unless all experts share it.
        """
        places = [(self.owner, name) for name in (self.attribute, self.bias) if name]
        if self.factors:
            if not self.factors.shares_a:
                places.append((self.owner.lora_A, self.attribute))
            places.append((self.owner.lora_B, self.attribute))
        return places


@dataclass(eq=False)
class Experts:
    """The fused experts of one layer.

    Each expert applies every projection in `ups` to its input, passes the results to `activate`, and applies `down`.
    """

    module: Any
    count: int  # The number of experts in the layer, on all ranks together.
    # The gate and up projections. This is either two projections, or a single one that computes both outputs.
    ups: tuple[Projection, ...]
    activate: Callable[..., Tensor]
    down: Projection
    # An optional norm after the down projection. Its arguments are the projection's output, [rows, hidden_size], and
    # each row's expert id, [rows].
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None
    group: ExpertGroup = field(default_factory=ExpertGroup)
    kernels: FusedKernels = field(default_factory=FusedKernels)
    # An optional callback for each forward pass. Its arguments are the chosen expert ids ([tokens, top_k]) and the
    # number of token-expert pairs that this rank computed.
    observe: Callable[[Tensor, int], None] | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.ups, self.down

    @property
    def local_count(self) -> int:
        """The number of experts on this rank."""
        return self.count // self.group.size

    def places(self) -> list[tuple[nn.Module, str]]:
        """Return (module, attribute) for each parameter that expert parallelism splits."""
        return [place for projection in self.projections for place in projection.places()]

    def divide_among(self, group: ExpertGroup) -> None:
        """Shrink the parameters to this rank's experts, for expert parallelism. Call this before loading weights."""
        self.group = group
        for owner, name in self.places():
            whole = getattr(owner, name)
            local = whole.new_empty(len(whole) // group.size, *whole.shape[1:])
            replace_parameter(owner, [name], local, trainable=whole.requires_grad)


def find_experts(model: PreTrainedModel) -> list[Experts]:
    """Return an `Experts` object for each fused experts module in a transformers model's decoder layers."""
    described = map(_describe, decoder_layers(model)[1].modules())
    return [experts for experts in described if experts]


def experts_in(module: nn.Module) -> list[Experts]:
    """Return the description of each fused experts module inside `module`, as attached by `take_over_experts`."""
    return [vars(submodule)[ATTRIBUTE] for submodule in module.modules() if ATTRIBUTE in vars(submodule)]


def named_projections(model: nn.Module, all_experts: list[Experts]) -> dict[str, tuple[Experts, Projection]]:
    """Return the projections of `all_experts`, keyed by their weight's name in `model`."""
    names = {module: name for name, module in model.named_modules()}
    return {
        f"{names[projection.owner]}.{projection.attribute}": (experts, projection)
        for experts in all_experts
        for projection in experts.projections
    }


def own_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Return the parameters in `module` that expert parallelism splits among the ranks."""
    return {getattr(owner, name) for experts in experts_in(module) for owner, name in experts.places()}


def has_interface(module: nn.Module) -> bool:
    """Return whether an experts module takes its forward function from transformers' `ExpertsInterface`."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def takes_every_token(module: nn.Module) -> bool:
    """Return whether this module's original `forward` runs every token through every expert, as Llama 4's does.

    In such a model, an expert that the router did not choose for a token receives zeros in place of that token.
    """
    return len(inspect.signature(type(module).forward).parameters) == 2 and not has_interface(module)


def _describe(module: Any) -> Experts | None:
    """Return an `Experts` object for `module`, or None if the module does not hold fused experts of a supported kind.

    The supported kinds are DBRX's, Llama 4's, and any that use transformers' `ExpertsInterface`.
    """
    if has_interface(module):
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        up, down = (
            Projection(module, name, module.is_transposed, f"{name}_bias" if module.has_bias else None)
            for name in names
        )
        # `_apply_gate` and `_apply_post_expert_norm` are private methods of transformers. We call them anyway, because
        # transformers' own forward functions in `ExpertsInterface` also call them.
        activate = module._apply_gate if module.has_gate else module.act_fn
        normalize = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        return Experts(module, len(module.down_proj), ups=(up,), activate=activate, down=down, normalize=normalize)
    # DBRX does not use transformers' `ExpertsInterface`. Its experts' matrices are in a child module, `mlp`.
    inner = getattr(module, "mlp", None)
    if isinstance(inner, nn.Module) and _parameter_names(inner) == {"w1", "v1", "w2"}:
        ups = Projection(inner, "w1", is_transposed=False), Projection(inner, "v1", is_transposed=False)
        down = Projection(inner, "w2", is_transposed=True)
        activation = inner.get_submodule("activation_fn")
        return Experts(module, module.num_experts, ups=ups, activate=lambda gate, up: activation(gate) * up, down=down)
    # Llama 4 does not use transformers' `ExpertsInterface`, so recognize its experts by their parameter names.
    if _parameter_names(module) == {"gate_up_proj", "down_proj"} and takes_every_token(module):

        def gated(both: Tensor) -> Tensor:
            gate, up = both.chunk(2, -1)
            return module.act_fn(gate) * up

        up = Projection(module, "gate_up_proj", is_transposed=True)
        down = Projection(module, "down_proj", is_transposed=True)
        return Experts(module, len(module.down_proj), ups=(up,), activate=gated, down=down)
    return None


def _parameter_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_parameters(recurse=False)}
