"""Activation checkpointing: a layer saves only its input, and runs forward again for its backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn

from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.memory.base import Layers, MemoryOptimization, Slowdown
from launcher.model.skeleton import expert_modules
from launcher.model.weights.formats.modules import dequantizes_all_experts
from launcher.parallel.plans import Choice


class Checkpointing(MemoryOptimization):
    def is_used(self, choice: Choice) -> bool:
        return True  # On `choice.recompute` layers, which may be none.

    def apply(self, layers: Layers) -> None:
        for layer in layers.checkpointed:
            wrap_forward(layer, partial(_checkpointed, layers.checkpoint_contexts))
        # Such experts are always checkpointed somehow, or they would stay dequantized until the backward pass.
        for layer in [] if layers.are_blocks_checkpointed else layers.all[layers.recompute :]:
            for experts in expert_modules(layer) if dequantizes_all_experts(layer) else []:
                wrap_forward(experts, partial(_checkpointed, noop_context_fn))

    def in_trace(self) -> MemoryOptimization:
        return self

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        return Slowdown(attention_forwards=1 if is_checkpointed else 0)  # The trace has all of a layer but attention.


def _checkpointed(contexts: Callable[[], Any], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)
