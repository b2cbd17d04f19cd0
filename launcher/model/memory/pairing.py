"""Checkpointed layers in pairs that keep one input: the second's is made again by running the first once more."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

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
    key, tried = "pair_layers", "last"

    def apply(self, layers: Layers) -> None:
        pairs = _Pairs()
        layers.model.after_forward.append(pairs.forget)
        for layer in layers.checkpointed:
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
        return Slowdown(1.5, 1.5, attention_forwards=0.5) if is_checkpointed else Slowdown()


class _Pairs:
    """Pairs up the layers as they run."""

    def __init__(self) -> None:
        self._first: tuple[_Replay, Tensor, int] | None = None

    def forget(self) -> None:
        self._first = None

    def run(self, layer: nn.Module, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(hidden, *args, **kwargs)
        first, self._first = self._first, None
        # A model may do something between two layers. Then this input has to be kept, and begins a pair itself.
        if first and hidden.is_set_to(first[1]) and first[1]._version == first[2]:
            with saved_as(hidden, first[0]):
                return forward(hidden, *args, **kwargs)
        replay = _Replay(layer, lambda again: forward(again, *args, **kwargs), hidden)
        output = forward(hidden, *args, **kwargs)
        self._first = replay, hidden_of(output), hidden_of(output)._version
        return output


class _Replay:
    """A layer's forward pass, with the random state and the precision that it first had."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Any], hidden: Tensor) -> None:
        self._layer, self._forward, self._hidden = layer, forward, hidden.detach()
        kind = hidden.device.type
        self._autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        self._host_state, self._device_states = torch.get_rng_state(), get_device_states(hidden)

    def take(self) -> Tensor:
        for unit in self._layer.modules():
            if isinstance(unit, FSDPModule):  # It is on its way already, since its backward pass comes next.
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
