"""Activation checkpointing: a layer saves only its input, and reruns its forward pass during the backward pass.

A checkpointed layer keeps one [tokens, hidden_size] tensor instead of all its activations. The cost is a second forward
pass. The planner chooses how many layers are checkpointed, and stores that number in `choice.recompute`.
"""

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
        # No on/off setting is needed: `choice.recompute` is the number of layers to checkpoint, and 0 means none.
        return True

    def apply(self, layers: Layers) -> None:
        for layer in layers.checkpointed:
            wrap_forward(layer, partial(_checkpointed, layers.checkpoint_contexts))
        if layers.are_blocks_checkpointed:
            return
        # In some quantized MoE layers, the module that holds the experts dequantizes all of them at once. Checkpoint
        # that module even if the rest of its layer is not checkpointed. Otherwise autograd would keep the dequantized
        # weights until the backward pass.
        for layer in layers.all[layers.recompute :]:
            if dequantizes_all_experts(layer):
                for experts in expert_modules(layer):
                    wrap_forward(experts, partial(_checkpointed, noop_context_fn))

    def in_trace(self) -> MemoryOptimization:
        return self

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        # A checkpointed layer runs its forward pass twice. The planner's time estimate already counts the second run of
        # everything except attention, so add only one forward pass of attention here.
        return Slowdown(attention_forwards=1 if is_checkpointed else 0)


def _checkpointed(contexts: Callable[[], Any], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)
