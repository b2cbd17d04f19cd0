"""What a model needs and allows. `launcher.model.probing` finds it out; there is no list of architectures."""

from dataclasses import dataclass, field
from typing import Any

from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.model.forward.logits import LogitRule


@dataclass(frozen=True)
class AttentionSite:
    heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    softcap: bool
    dropout: bool


@dataclass(frozen=True)
class Flow:
    """How a forward pass runs through the model."""

    # The parameters outside the layers that are read before the first layer, and after the last.
    before: frozenset[str]
    after: frozenset[str]
    # The shape of one token's hidden state between layers.
    hidden_shape: tuple[int, ...]
    # The length of the tuple that a layer returns; 0 for a bare tensor.
    layer_outputs: int
    # The linear modules that are never called, because the model multiplies by their weights itself, or
    # that do more than one product with them, or get no gradient.
    uncalled: frozenset[str]
    # The linear modules whose input the model casts to their weight's type, which for a quantized one is bytes.
    cast_to_weight: frozenset[str] = frozenset()
    # The parameters that are read and get no gradient, as those that only choose the keys for sparse attention do.
    gradientless: frozenset[str] = frozenset()
    # Whether two layers have a parameter in common.
    shares_weights: bool = False
    # Whether the layers also get something that is made before the first, as Gemma 4's get embeddings of their own.
    # Every stage of a pipeline then makes that for itself.
    feeds_layers: bool = False
    # The last layer that a stage can begin with, if later ones need what earlier ones left them, such as their keys.
    last_cut: int | None = None

    @property
    def is_chain(self) -> bool:
        return not self.feeds_layers and self.last_cut is None

    def can_begin_stage(self, layer: int) -> bool:
        return self.last_cut is None or layer <= self.last_cut

    def as_layer_output(self, hidden: Any) -> Any:
        return (hidden, *[None] * (self.layer_outputs - 1)) if self.layer_outputs else hidden


@dataclass(frozen=True)
class LayerTraits:
    """How one decoder layer mixes tokens: the calls that we take over. There are none if the model runs its own."""

    attention: tuple[AttentionSite, ...] = ()
    recurrent: tuple[RecurrentSite, ...] = ()


@dataclass(frozen=True)
class Traits:
    """What probing found out about a model. Each `cannot_` is None, or else a reason that reads after "because"."""

    layers: tuple[LayerTraits, ...]
    vocabulary: int
    hidden_size: int
    logits: LogitRule
    # Where the positions of a learned table end; None if the model computes them.
    position_limit: int | None
    # The parameters and buffers that a forward pass never reads.
    unused: frozenset[str]
    flow: Flow
    cannot_stage: str | None
    # The parts of an image-text model that text never reaches, with their counts of parameters.
    towers: dict[str, int]
    # The name of the list of decoder layers.
    layers_name: str
    # The inputs beside the tokens that training has to give, with a zero for each token.
    zero_inputs: tuple[str, ...] = ()
    # Whether documents can share a micro-batch: end to end, split between ranks, and else in rows padded at the end.
    cannot_pack: str | None = None
    cannot_split: str | None = None
    cannot_pad: str | None = None
    # By the name of the module that makes the calls. Empty if the model has to use its own code.
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    recurrent: dict[str, tuple[RecurrentSite, ...]] = field(default_factory=dict)

    @property
    def cannot_run_apart(self) -> str | None:
        """Why a layer cannot be skipped, or run again, from its hidden states alone."""
        return self.cannot_stage or (None if self.flow.is_chain else "its layers take more than the hidden states")

    @property
    def can_share_prompts(self) -> bool:
        """Whether tokens meet only in our attention, which can give two replies the same prompt."""
        return bool(self.attention) and not self.recurrent and not self.cannot_split

    def layer_of(self, module: str) -> int:
        """Give the number of the layer that holds a module. Modules outside the layers go with the first."""
        inside = module.removeprefix(f"{self.layers_name}.")
        return 0 if inside == module else int(inside.partition(".")[0])

    @property
    def recurrent_sites(self) -> list[RecurrentSite]:
        """The scans and convolutions that differ from each other."""
        return list(dict.fromkeys(site for sites in self.recurrent.values() for site in sites))
