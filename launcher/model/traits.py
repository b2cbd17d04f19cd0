"""What a model needs and allows. `launcher.model.probing` finds it out; there is no list of architectures."""

from dataclasses import dataclass, field
from typing import Any

from launcher.model.loss import LogitRule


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
    """How a pass runs through the model."""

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
class Traits:
    """Each `cannot_` field is None, or else a reason that reads after "because"."""

    layers: int
    vocabulary: int
    hidden_size: int
    logits: LogitRule
    # Where the positions of a learned table end; None if the model computes them.
    position_limit: int | None
    # The parameters and buffers that a pass never reads.
    unused: frozenset[str]
    flow: Flow
    cannot_stage: str | None
    # By module name. Empty if the model has to use its own attention.
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    cannot_pack: str | None = None
    cannot_split: str | None = None
