"""The one place where a model is assembled, for training, for the planner's traces and for export.

Each step wraps what the earlier ones made, and none needs weights. An engine then shards the model as it loads it.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from launcher.hardware.devices import DTYPES, trainable_dtype
from launcher.hardware.meters import Activity
from launcher.kernels.attention.backends import make_kernel
from launcher.kernels.attention.interface import IMPLEMENTATION, KERNEL_ATTRIBUTE, WINDOW_ATTRIBUTE, attention_forward
from launcher.kernels.selection import FusedKernels
from launcher.model.adapters.lora import add_adapter
from launcher.model.experts.routing import take_over_experts
from launcher.model.forward.token_mixer import KEYWORD
from launcher.model.forward.training_model import HeadLoss, TrainingModel
from launcher.model.forward.wrapping import Forward, replace_forward, wrap_forward
from launcher.model.fusing import fuse
from launcher.model.memory.base import Layers, MemoryOptimization
from launcher.model.skeleton import (
    build_skeleton,
    drop_unused_masks,
    expert_blocks,
    hidden_of,
    parameter_aliases,
    replace_parameter,
)
from launcher.model.spec import ModelSpec
from launcher.model.towers import empty_towers
from launcher.model.weights.formats.modules import quantize_skeleton, quantized_linears
from launcher.parallel.plans import ATTENTION, Plan, Precision


def build_model(
    spec: ModelSpec, dtype: torch.dtype, trained_dtype: torch.dtype = torch.float32, stock_attention: bool = False
) -> Any:
    """Make a model's modules and empty parameters: the stock class, our experts, its adapter, its weight formats."""
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    attention = IMPLEMENTATION if spec.traits.attention and not stock_attention else None
    model = build_skeleton(spec.config(), dtype, spec.source.trust_remote_code, attn_implementation=attention)
    for name, site in spec.traits.attention.items():
        setattr(model.get_submodule(name), WINDOW_ATTRIBUTE, site.window)
    drop_unused_masks(model, spec.traits.unused)
    empty_towers(model, spec.towers)
    take_over_experts(model)
    if spec.adapter:
        add_adapter(model, spec.adapter)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.requires_grad_(spec.trains_embeddings)
    if spec.quantization:
        quantize_skeleton(model, spec.quantization, dtype)
    for name, aliases in parameter_aliases(model).items():
        if (parameter := model.get_parameter(name)).requires_grad:
            replace_parameter(model, aliases, parameter.detach().to(trained_dtype), trainable=True)
    return model.train()


def build_training_model(
    spec: ModelSpec, precision: Precision, head_loss: HeadLoss, kernels: FusedKernels, compiles: bool = False
) -> TrainingModel:
    """Build a model, give it its fused kernels, and make its head give the loss."""
    model = build_model(spec, DTYPES[precision], trainable_dtype(precision))
    fuse(model, kernels, compiles)
    return TrainingModel(model, spec.traits, precision, head_loss)


def wrap_layers(
    layers: Layers, optimizations: Iterable[MemoryOptimization], compiles: bool = False, meter: Activity | None = None
) -> None:
    """Wrap the decoder layers, from the inside out: compile, apply `MEMORY_OPTIMIZATIONS` in order, and time.

    Around the savings, each call is tied to its micro-batch's mixing.
    """
    for layer in layers.all if compiles else []:
        # Each shape would be another version, and the compiler allows eight.
        for module in (*quantized_linears(layer), *expert_blocks(layer)):
            replace_forward(module, torch.compiler.disable(module.forward))
        replace_forward(layer, torch.compile(layer.forward, dynamic=True))
    for layer in layers.all:
        wrap_forward(layer, partial(_with_mixing, layers.model))
    for saving in optimizations:
        saving.apply(layers)
    for layer in layers.all:
        wrap_forward(layer, partial(_naming_mixing, layers.model))
    if meter:
        for module in (*layers.all, layers.model.head):
            wrap_forward(module, partial(_timed, meter))


def assign_kernels(model: TrainingModel, plan: Plan, device: torch.device) -> None:
    """Give their own attention kernel to the layers that take another than most."""
    for choice in plan.kernels:
        if choice.operation == ATTENTION and choice.name != plan.attention:
            kernel = make_kernel(choice.name, device.type)
            for name in model.traits.attention:
                if model.traits.layer_of(name) in choice.layers:
                    setattr(model.model.get_submodule(name), KERNEL_ATTRIBUTE, kernel)


def _naming_mixing(model: TrainingModel, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs, **{KEYWORD: model.batch.token_mixer})


def _with_mixing(model: TrainingModel, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with kwargs.pop(KEYWORD).running(model.recurrent_sources):
        return forward(*args, **kwargs)


def _timed(activity: Activity, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Time both passes of a module from inside its hooks, where sharding's waits are already over."""
    if hidden.requires_grad:
        hidden.register_hook(lambda _: activity.stop())
    activity.start()
    output = forward(hidden, *args, **kwargs)
    activity.stop()
    if node := hidden_of(output).grad_fn:
        node.register_prehook(lambda _: activity.start())
    return output
