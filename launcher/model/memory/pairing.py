"""Layer pairing: checkpointed layers are grouped in consecutive pairs, and only the first of a pair saves its input.

When the backward pass reaches the second layer, that layer's input, [tokens, hidden_size], is rebuilt by running the
first layer again without gradients. That halves the saved inputs, and costs one more forward pass for every two layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import get_device_states, set_device_states

from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.memory.base import LayerPass, Layers, MemoryOptimization, MemorySpan, Slowdown, router_loss_obstacle
from launcher.model.memory.saved_tensors import saved_as
from launcher.model.skeleton import hidden_of
from launcher.model.traits import Traits
from launcher.parallel.plans import Choice
from launcher.recipe.schema import Recipe


class Pairing(MemoryOptimization):
    key = "pair_layers"
    tried = "last"

    def apply(self, layers: Layers) -> None:
        pairs = _Pairs()
        layers.model.after_forward.append(pairs.forget)
        # Some models add image embeddings to the outputs of their first layers. Rerunning such a layer would not
        # rebuild the next layer's input, so the two could be paired only on ranks that have no image. All ranks must
        # rerun the same layers, so those first layers are never paired.
        unpaired = list(layers.model.layers[: layers.model.last_layer_with_images])
        for layer in layers.checkpointed:
            if layer not in unpaired:
                wrap_forward(layer, partial(pairs.run, layer))

    def obstacle(self, recipe: Recipe, traits: Traits) -> str | None:
        return traits.cannot_run_apart or router_loss_obstacle(recipe)

    def suits(self, choice: Choice) -> bool:
        return not choice.offloads_activations

    def rebuilt_layers(self, checkpointed: range) -> range:
        return checkpointed[1::2]

    def memory(self, traced: MemorySpan, run: LayerPass) -> MemorySpan:
        if run.layer not in self.rebuilt_layers(run.checkpointed):
            return traced
        if not run.is_backward:
            return traced.shifted(0, -run.input_bytes)
        rebuilt = traced.shifted(run.input_bytes, run.input_bytes)
        return replace(rebuilt, peak=max(rebuilt.peak, run.forward_of(run.layer - 1).peak))

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        if not is_checkpointed:
            return Slowdown()
        return Slowdown(forward_work=1.5, forward_launches=1.5, attention_forwards=0.5)


class _FirstOfPair(NamedTuple):
    """What is remembered about the first layer of a pair, so that the second layer's input can be recomputed."""

    replay: "_Replay"
    output: Tensor
    version: int  # The output's version counter, which shows whether it has since been modified in place.


class _Pairs:
    """Pairs up consecutive checkpointed layers during the forward pass. Only the first of a pair saves its input."""

    def __init__(self) -> None:
        self._first: _FirstOfPair | None = None

    def forget(self) -> None:
        self._first = None

    def run(self, layer: nn.Module, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(hidden, *args, **kwargs)
        first, self._first = self._first, None
        # Avoid saving this layer's input if it is the previous layer's unmodified output, since rerunning that layer
        # can rebuild it. If the model has changed the hidden states between the two layers, this layer saves its input
        # and becomes the first of a new pair.
        if first and hidden.is_set_to(first.output) and first.output._version == first.version:
            with saved_as(hidden, first.replay):
                return forward(hidden, *args, **kwargs)
        replay = _Replay(layer, lambda again: forward(again, *args, **kwargs), hidden)
        output = forward(hidden, *args, **kwargs)
        self._first = _FirstOfPair(replay, hidden_of(output), hidden_of(output)._version)
        return output


class _Replay:
    """Reruns a layer's forward pass without gradients, with the original RNG state and autocast settings."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Any], hidden: Tensor) -> None:
        self._layer = layer
        self._forward = forward
        self._hidden = hidden.detach()
        device_type = hidden.device.type
        self._autocast = torch.autocast(
            device_type,
            dtype=torch.get_autocast_dtype(device_type),
            enabled=torch.is_autocast_enabled(device_type),
            cache_enabled=False,
        )
        self._host_state = torch.get_rng_state()
        self._device_states = get_device_states(hidden)

    def take(self) -> Tensor:
        for unit in self._layer.modules():
            # Gather the layer's weights before running its forward pass again. This adds no communication, because FSDP
            # is already prefetching these weights for the layer's backward pass, which comes next.
            if isinstance(unit, FSDPModule):
                unit.unshard()
        with torch.no_grad(), self._autocast, self._same_random_numbers():
            return hidden_of(self._forward(self._hidden))

    @contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        with torch.random.fork_rng(self._device_states[0]):
            torch.set_rng_state(self._host_state)
            if self._device_states[0]:
                set_device_states(*self._device_states, device_type=self._hidden.device.type)
            yield
