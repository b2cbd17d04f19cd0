"""What a memory saving provides, and what it is given."""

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
    """The decoder layers that savings are applied to, and what one saving leaves for a later one."""

    model: TrainingModel
    # How many of them have activation checkpointing.
    recompute: int
    device: torch.device
    micro_batch_tokens: int = 0
    # Gives the contexts of a checkpointed layer's first run and of its second.
    checkpoint_contexts: Callable[[], Any] = noop_context_fn
    are_blocks_checkpointed: bool = False
    # The numbers of the layers that will run, if a trace skips the others.
    only: Sequence[int] | None = None

    @property
    def all(self) -> list[nn.Module]:
        return list(self.model.layers) if self.only is None else [self.model.layers[number] for number in self.only]

    @property
    def checkpointed(self) -> list[nn.Module]:
        return self.all[: self.recompute]


@dataclass(frozen=True)
class MemorySpan:
    """The bytes in use over part of a micro-batch, from its start: at most, at its end, and in gradients."""

    peak: float
    end: float
    gradients: float

    def shifted(self, peak: float, end: float) -> "MemorySpan":
        return MemorySpan(self.peak + peak, self.end + end, self.gradients)


@dataclass(frozen=True)
class LayerPass:
    """One layer's forward or backward pass over a micro-batch, as a saving prices it."""

    layer: int
    is_backward: bool
    # The layers of this pipeline stage that have activation checkpointing.
    checkpointed: range
    input_bytes: int
    attention_output_bytes: int
    # Gives the memory of another layer's forward pass.
    forward_of: Callable[[int], MemorySpan]


@dataclass(frozen=True)
class Slowdown:
    """Factors on a layer's arithmetic and kernel launches, and how many more times its attention runs forward."""

    forward_work: float = 1
    forward_launches: float = 1
    backward_launches: float = 1
    attention_forwards: float = 0


class MemoryOptimization(ABC):
    """A trade between a layer's memory and its time, which leaves the result as it is."""

    # Its key in `train`, which takes auto, true or false. Without one, `is_used` says when it is on.
    key = ""
    # When `auto` tries it: once a job fits, if it is faster; when it does not fit, before offload; or after that.
    tried: Literal["for speed", "before offload", "last"] = "before offload"

    @abstractmethod
    def apply(self, layers: Layers) -> None:
        """Change the layers, through `wrap_forward`."""

    def is_used(self, choice: Choice) -> bool:
        return self.key in choice.optimizations

    def obstacle(self, recipe: Recipe, traits: Traits) -> str | None:
        """Say why it would not be exact for this job, in words that follow "because"."""
        return None

    def suits(self, choice: Choice) -> bool:
        """Say whether it can be combined with the rest of a choice."""
        return True

    def in_trace(self) -> "MemoryOptimization | None":
        """Return what the planner applies to a traced model to measure this saving, or None if `memory` says it."""
        return None

    def memory(self, traced: MemorySpan, run: LayerPass) -> MemorySpan:
        """Correct a layer's traced memory. Like layers share an answer, but for the first and last checkpointed."""
        return traced

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        return Slowdown()

    def rebuilt_layers(self, checkpointed: range) -> range:
        """List the layers whose input is made again in the backward pass, by running the layer before."""
        return range(0)

    def offloaded_layers(self, checkpointed: range) -> range:
        """List the layers whose input waits in host memory."""
        return range(0)


def router_loss_obstacle(recipe: Recipe) -> str | None:
    """Give the obstacle to any saving that runs a router on part of the tokens, or runs it again without gradients."""
    return "train.router_loss counts a micro-batch's tokens together" if recipe.train.router_loss else None
