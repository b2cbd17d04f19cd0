"""What a model needs and allows. `launcher.model.probing` finds it out; there is no list of architectures."""

from dataclasses import dataclass, field
from typing import Any

from launcher.model.logits import LogitRule


@dataclass(frozen=True)
class AttentionSite:
    heads: int
    key_heads: int
    width: int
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
    # The linear modules that are never called, because the model multiplies by their weights itself.
    uncalled: frozenset[str]

    def as_layer_output(self, hidden: Any) -> Any:
        return (hidden, *[None] * (self.layer_outputs - 1)) if self.layer_outputs else hidden


@dataclass(frozen=True)
class LayerTraits:
    """How one decoder layer mixes tokens. The probe tries a model whole, so what stops it is noted on every layer."""

    # The calls that take our attention kernel. None do in a layer that runs code of its own.
    attention: tuple[AttentionSite, ...] = ()
    cannot_pack: str | None = None
    cannot_split: str | None = None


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
    # By module name. Empty if the model has to use its own attention.
    attention: dict[str, AttentionSite] = field(default_factory=dict)

    @property
    def cannot_pack(self) -> str | None:
        return next((layer.cannot_pack for layer in self.layers if layer.cannot_pack), None)

    @property
    def cannot_split(self) -> str | None:
        return next((layer.cannot_split for layer in self.layers if layer.cannot_split), None)
