"""What a model needs and allows, as found by `launcher.model.probing`. There is no list of architectures."""

from dataclasses import dataclass, field
from typing import Any

from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.model.forward.logits import LogitRule


@dataclass(frozen=True)
class AttentionSite:
    """The shapes and options of one attention call in a model."""

    heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    softcap: bool
    dropout: bool


@dataclass(frozen=True)
class Flow:
    """How data flows through the model's layers, which decides how it can be split into pipeline stages."""

    # The parameters outside the decoder layers that are read before the first layer, and after the last layer.
    before: frozenset[str]
    after: frozenset[str]
    # The shape of one token's hidden state between layers.
    hidden_shape: tuple[int, ...]
    # The length of the tuple that a layer returns, or 0 if it returns a bare tensor.
    layer_outputs: int
    # The linear modules that an adapter cannot wrap: the model reads their weight without calling them, they compute
    # more than one matmul, or they get no gradient.
    uncalled: frozenset[str]
    # The linear modules whose input the model casts to the weight's dtype, which would be uint8 if they were quantized.
    cast_to_weight: frozenset[str] = frozenset()
    # The parameters that are read but get no gradient, such as those of sparse attention's key selector.
    gradientless: frozenset[str] = frozenset()
    # Whether two layers have a parameter in common.
    shares_weights: bool = False
    # Whether the layers take a second input computed before the first layer, such as Gemma 4's per-layer embeddings.
    # Every pipeline stage then computes that input for itself.
    feeds_layers: bool = False
    # The last layer at which a pipeline stage can begin, if later layers reuse earlier layers' results, such as their
    # keys and values. None if a stage can begin at any layer.
    last_cut: int | None = None

    @property
    def is_chain(self) -> bool:
        """Whether each layer depends only on the previous layer's hidden states."""
        return not self.feeds_layers and self.last_cut is None

    def can_begin_stage(self, layer: int) -> bool:
        return self.last_cut is None or layer <= self.last_cut

    def as_layer_output(self, hidden: Any) -> Any:
        """Wrap hidden states in the form that this model's layers return: a bare tensor or a tuple."""
        return (hidden, *[None] * (self.layer_outputs - 1)) if self.layer_outputs else hidden


@dataclass(frozen=True)
class LayerTraits:
    """The attention, scan and convolution calls that we replace in one layer. Empty if it runs its stock code."""

    attention: tuple[AttentionSite, ...] = ()
    recurrent: tuple[RecurrentSite, ...] = ()


@dataclass(frozen=True)
class Traits:
    """What probing found out about a model. Each `cannot_` field is None, or a reason that follows "because"."""

    layers: tuple[LayerTraits, ...]
    vocabulary: int
    hidden_size: int
    logits: LogitRule
    # The size of the model's table of position embeddings, or None if it can compute any position.
    position_limit: int | None
    # The parameters and buffers that a forward pass never reads.
    unused: frozenset[str]
    flow: Flow
    cannot_stage: str | None  # Why the model cannot be split into pipeline stages.
    # The parts of an image-text model that text never reaches, with their parameter counts.
    towers: dict[str, int]
    # The module name of the list of decoder layers, such as `model.layers`.
    layers_name: str
    # Extra inputs that the model requires in training, such as `token_type_ids`. We pass a zero for each token.
    zero_inputs: tuple[str, ...] = ()
    cannot_pack: str | None = None  # Why documents cannot be packed end to end in one row.
    cannot_split: str | None = None  # Why a sequence cannot be sharded for context parallelism.
    cannot_pad: str | None = None  # Why documents that cannot be packed cannot be batched as padded rows either.
    # The attention calls and the scan and convolution calls that we replace, keyed by the calling module's name.
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    recurrent: dict[str, tuple[RecurrentSite, ...]] = field(default_factory=dict)

    @property
    def cannot_run_apart(self) -> str | None:
        """Why a layer cannot be skipped or rerun from its input hidden states alone, or None if it can."""
        return self.cannot_stage or (None if self.flow.is_chain else "its layers take more than the hidden states")

    @property
    def can_share_prompts(self) -> bool:
        """Whether two replies can share one copy of their prompt, which needs all token mixing to be our attention."""
        return bool(self.attention) and not self.recurrent and not self.cannot_split

    def layer_of(self, module: str) -> int:
        """Return the index of the decoder layer that contains a module, or 0 for a module outside the layers."""
        inside = module.removeprefix(f"{self.layers_name}.")
        return 0 if inside == module else int(inside.partition(".")[0])

    @property
    def recurrent_sites(self) -> list[RecurrentSite]:
        """The model's distinct scan and convolution calls."""
        return list(dict.fromkeys(site for sites in self.recurrent.values() for site in sites))
