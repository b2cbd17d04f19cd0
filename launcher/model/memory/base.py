"""The interface of a memory optimization: how it changes the layers, and how the planner estimates its effect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import noop_context_fn

from launcher.model.forward.training_model import TrainingModel
from launcher.model.traits import Traits
from launcher.parallel.plans import Choice
from launcher.recipe.schema import Recipe


@dataclass
class Layers:
    """The decoder layers to optimize, and the settings that one memory optimization leaves for a later one."""

    model: TrainingModel
    # How many layers, counted from the first, use activation checkpointing.
    recompute: int
    device: torch.device
    micro_batch_tokens: int = 0
    # `checkpoint`'s `context_fn`: returns a context manager for a layer's forward pass and one for its recomputation.
    checkpoint_contexts: Callable[[], Any] = noop_context_fn
    # Whether the feed-forward blocks are already checkpointed individually, as they are under tiling.
    are_blocks_checkpointed: bool = False
    # The indices of the layers that run, when the planner's trace skips the others.
    only: Sequence[int] | None = None

    @property
    def all(self) -> list[nn.Module]:
        return list(self.model.layers) if self.only is None else [self.model.layers[number] for number in self.only]

    @property
    def checkpointed(self) -> list[nn.Module]:
        return self.all[: self.recompute]


@dataclass(frozen=True)
class MemorySpan:
    """Memory use during part of a micro-batch, such as one layer's forward pass, in bytes above the starting level."""

    peak: float
    end: float  # What is still allocated when the span ends.
    gradients: float  # What the span allocates for parameter gradients.

    def shifted(self, peak: float, end: float) -> "MemorySpan":
        return MemorySpan(self.peak + peak, self.end + end, self.gradients)


@dataclass(frozen=True)
class LayerPass:
    """One layer's forward or backward pass, described for `MemoryOptimization.memory`."""

    layer: int
    is_backward: bool
    # The layers of this pipeline stage that have activation checkpointing.
    checkpointed: range
    input_bytes: int
    attention_output_bytes: int
    # Returns the memory use of the forward pass of the layer with a given index.
    forward_of: Callable[[int], MemorySpan]


@dataclass(frozen=True)
class Slowdown:
    """The time cost of a memory optimization: factors on a layer's FLOPs and kernel launches."""

    forward_work: float = 1
    forward_launches: float = 1
    backward_launches: float = 1
    attention_forwards: float = 0  # Not a factor: the number of extra forward passes of the layer's attention.


class MemoryOptimization(ABC):
    """A way to trade a layer's memory against its time, without changing the result."""

    # The key in the recipe's `train` section that sets it to auto, true or false. With no key, override `is_used`.
    key = ""
    # When the planner tries it under `auto`: "for speed" once the job fits, "before offload" as soon as the job does
    # not fit, and "last" only if offloading is not enough.
    tried: Literal["for speed", "before offload", "last"] = "before offload"

    @abstractmethod
    def apply(self, layers: Layers) -> None:
        """Apply the optimization to the layers, using `wrap_forward`."""

    def is_used(self, choice: Choice) -> bool:
        return self.key in choice.optimizations

    def obstacle(self, recipe: Recipe, traits: Traits) -> str | None:
        """Return why this job cannot use the optimization, as a clause to follow "because", or None if it can."""
        return None

    def suits(self, choice: Choice) -> bool:
        """Return whether this optimization can be combined with the other settings in `choice`."""
        return True

    def in_trace(self) -> "MemoryOptimization | None":
        """Return the optimization to apply while the planner traces the model, or None if `memory` accounts for it."""
        return None

    def memory(self, traced: MemorySpan, run: LayerPass) -> MemorySpan:
        """Adjust the traced memory use of a layer's pass for an optimization that the trace does not include.

        The planner reuses the answer for identical layers, except for the first and the last checkpointed layer.
        """
        return traced

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        return Slowdown()

    def rebuilt_layers(self, checkpointed: range) -> range:
        """Return the layers whose input is not kept, but recomputed in the backward pass from the previous layer."""
        return range(0)

    def offloaded_layers(self, checkpointed: range) -> range:
        """Return the layers whose input is kept in CPU memory until the backward pass."""
        return range(0)


def router_loss_obstacle(recipe: Recipe) -> str | None:
    """Return the `obstacle` for optimizations that run a router on part of the tokens, or rerun it without grad."""
    return "train.router_loss counts a micro-batch's tokens together" if recipe.train.router_loss else None
