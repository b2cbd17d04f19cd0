"""What a model needs and allows. `launcher.model.probing` finds it out; there is no list of architectures."""

from dataclasses import dataclass, field
from typing import Any

from launcher.model.logits import LogitRule
from launcher.recurrent.operations import RecurrentSite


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
    # Whether documents can share a micro-batch: end to end, split between ranks, and else in rows padded at the end.
    cannot_pack: str | None = None
    cannot_split: str | None = None
    cannot_pad: str | None = None
    # By the name of the module that makes the calls. Empty if the model has to use its own code.
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    recurrent: dict[str, tuple[RecurrentSite, ...]] = field(default_factory=dict)

    def layer_of(self, module: str) -> int:
        """Give the number of the layer that holds a module. Modules outside the layers go with the first."""
        inside = module.removeprefix(f"{self.layers_name}.")
        return 0 if inside == module else int(inside.partition(".")[0])

    @property
    def recurrent_sites(self) -> list[RecurrentSite]:
        """The scans and convolutions that differ from each other."""
        return list(dict.fromkeys(site for sites in self.recurrent.values() for site in sites))
