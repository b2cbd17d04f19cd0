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
    """The decoder layers that the memory optimizations are applied to.

    The optimizations are applied in turn, and share settings through this object. For example, `KeptAttention` sets
    `checkpoint_contexts`, and `Checkpointing` then reads it.
    """

    model: TrainingModel
    # How many layers, counted from the first, use activation checkpointing.
    recompute: int
    device: torch.device
    micro_batch_tokens: int = 0
    # The `context_fn` argument of `torch.utils.checkpoint`. It returns two context managers: one for a layer's forward
    # pass, and one for its recomputation.
    checkpoint_contexts: Callable[[], Any] = noop_context_fn
    # Whether each feed-forward block already has its own activation checkpointing. This is true with `Tiling`, which
    # runs a block on one checkpointed slice of the sequence at a time.
    are_blocks_checkpointed: bool = False
    # The indices of the layers to optimize, or None for all layers. The planner sets this when it measures memory by
    # running only some of the layers.
    only: Sequence[int] | None = None

    @property
    def all(self) -> list[nn.Module]:
        return list(self.model.layers) if self.only is None else [self.model.layers[number] for number in self.only]

    @property
    def checkpointed(self) -> list[nn.Module]:
        return self.all[: self.recompute]


@dataclass(frozen=True)
class MemorySpan:
    """The memory used during an interval of a training step, such as one layer's forward pass.

    All values are in bytes, relative to what was allocated when the interval began.
    """

    peak: float
    end: float  # The bytes that are still allocated at the end of the measured interval, such as a forward pass.
    gradients: float  # The bytes allocated for parameter gradients during the measured interval.

    def shifted(self, peak: float, end: float) -> "MemorySpan":
        return MemorySpan(self.peak + peak, self.end + end, self.gradients)


@dataclass(frozen=True)
class LayerPass:
    """Describes one layer's forward or backward pass, so that `MemoryOptimization.memory` can estimate its memory."""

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
    """The time cost of a memory optimization, as multipliers of a layer's FLOPs and of its kernel launch count."""

    forward_work: float = 1
    forward_launches: float = 1
    backward_launches: float = 1
    # The number of extra forward passes of the layer's attention. This is a count, not a multiplier.
    attention_forwards: float = 0


class MemoryOptimization(ABC):
    """A way to trade a layer's memory against its time, without changing the result."""

    # The key in the recipe's `train` section that sets this optimization to auto, true or false. A subclass that has no
    # key must override `is_used`.
    key = ""
    # When the planner tries this optimization, if the recipe sets it to `auto`:
    # - "for speed": once the job already fits in memory, to see whether it becomes faster.
    # - "before offload": if the job does not fit, before resorting to offloading.
    # - "last": only if the job does not fit even with offloading.
    tried: Literal["for speed", "before offload", "last"] = "before offload"

    @abstractmethod
    def apply(self, layers: Layers) -> None:
        """Apply the optimization to the layers, using `wrap_forward`."""

    def is_used(self, choice: Choice) -> bool:
        return self.key in choice.optimizations

    def obstacle(self, recipe: Recipe, traits: Traits) -> str | None:
        """Return the reason why this job cannot use the optimization, or None if it can.

        The reason is worded to follow "because" in a message to the user.
        """
        return None

    def suits(self, choice: Choice) -> bool:
        """Return whether this optimization is compatible with `choice`, one of the planner's candidate setups."""
        return True

    def in_trace(self) -> "MemoryOptimization | None":
        """Return the version of this optimization to apply during the planner's trace.

        The trace is a simulated forward and backward pass that measures memory use. Return None to leave the
        optimization out of the trace. The `memory` method must then estimate its effect.
        """
        return None

    def memory(self, traced: MemorySpan, run: LayerPass) -> MemorySpan:
        """Estimate the memory use of one layer's forward or backward pass with this optimization.

        `traced` is the memory use that the planner measured without this optimization. The planner reuses one estimate
        for all identical layers. Only the first and the last checkpointed layer get their own estimates. So apart from
        those two layers, the result must not depend on the layer's index.
        """
        return traced

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        return Slowdown()

    def rebuilt_layers(self, checkpointed: range) -> range:
        """Return the indices of the layers whose input this optimization frees and later recomputes.

        The backward pass recomputes such an input by rerunning the previous layer.
        """
        return range(0)

    def offloaded_layers(self, checkpointed: range) -> range:
        """Return the indices of the layers whose input this optimization keeps on the CPU until the backward pass."""
        return range(0)


def router_loss_obstacle(recipe: Recipe) -> str | None:
    """Return the reason why `train.router_loss` rules out an optimization, or None if that setting is off.

    `train.router_loss` adds a load-balancing loss for mixture-of-experts routers. That loss needs the router's output,
    with gradients, for all of a micro-batch's tokens at once. So call this function from an optimization that runs a
    router on part of the tokens at a time, or that reruns a router without gradients.
    """
    return "train.router_loss counts a micro-batch's tokens together" if recipe.train.router_loss else None
