"""Assembling a model for training, for export, or for the planner to trace. These are the steps, in order:

    build_model           1. the transformers class, with our attention function and without its unused parts
                          2. our forward pass for fused MoE experts
                          3. the adapter
                          4. quantized weight formats
    build_training_model  5. fused kernels
                          6. an output head that returns the loss instead of logits
    assign_kernels        7. an attention kernel for each layer that cannot use the default
    wrap_layers           8. torch.compile, memory optimizations and timing

Each step wraps what the earlier steps made. No step needs weights: the parameters stay on the meta device until a
training engine, such as FSDP, shards the model and loads them.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from launcher.hardware.devices import DTYPES, trainable_dtype
from launcher.hardware.meters import Activity
from launcher.kernels.attention.backends import make_kernel
from launcher.kernels.attention.interface import IMPLEMENTATION, KERNEL_ATTRIBUTE, WINDOW_ATTRIBUTE, attention_forward
from launcher.kernels.selection import FusedKernels
from launcher.model.adapters.lora import add_adapter
from launcher.model.adapters.names import is_adapter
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
from launcher.model.towers import empty_towers, is_within
from launcher.model.weights.formats.modules import quantize_skeleton, quantized_linears
from launcher.parallel.plans import ATTENTION, Plan, Precision


def build_model(
    spec: ModelSpec, dtype: torch.dtype, trained_dtype: torch.dtype = torch.float32, stock_attention: bool = False
) -> PreTrainedModel:
    """Build the model on the meta device, with frozen parameters in `dtype` and trained ones in `trained_dtype`."""
    model = _build_stock_model(spec, dtype, stock_attention)
    take_over_experts(model)
    if spec.adapter:
        add_adapter(model, spec.adapter)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.requires_grad_(spec.trains_embeddings)
    _choose_trained_towers(model, spec)
    if spec.is_frozen:
        model.requires_grad_(False)
    if spec.quantization:
        quantize_skeleton(model, spec.quantization, dtype)
    _cast_trained_parameters(model, trained_dtype)
    return model.train()


def _build_stock_model(spec: ModelSpec, dtype: torch.dtype, stock_attention: bool) -> PreTrainedModel:
    """Instantiate the model's transformers class.

    The model uses our `attention_forward` if a trial run on a few tokens, recorded in `spec.traits`, gave the same
    results as the model's own attention. With `stock_attention`, the model always keeps its own attention.
    """
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    attention = IMPLEMENTATION if spec.traits.attention and not stock_attention else None
    model = build_skeleton(spec.config(), dtype, spec.source.trust_remote_code, attn_implementation=attention)
    for name, site in spec.traits.attention.items():
        setattr(model.get_submodule(name), WINDOW_ATTRIBUTE, site.window)
    drop_unused_masks(model, spec.traits.unused)
    empty_towers(model, spec.towers)
    return model


def _choose_trained_towers(model: PreTrainedModel, spec: ModelSpec) -> None:
    """Freeze the parameters of the vision and audio towers, except those that `method.vision` trains."""
    if not spec.loaded_towers:
        return
    trained = spec.traits.vision.trained_by(spec.trained_vision)
    for name, parameter in model.named_parameters():
        if is_within(name, spec.traits.towers):
            is_stored = not spec.adapter or is_adapter(name) or is_within(name, spec.adapter.whole_modules)
            parameter.requires_grad_(is_stored and is_within(name, trained))


def _cast_trained_parameters(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Change the dtype of the parameters that require gradients. Tied parameters stay tied."""
    for name, aliases in parameter_aliases(model).items():
        parameter = model.get_parameter(name)
        if parameter.requires_grad:
            replace_parameter(model, aliases, parameter.detach().to(dtype), trainable=True)


def build_training_model(
    spec: ModelSpec, precision: Precision, head_loss: HeadLoss, kernels: FusedKernels, compiles: bool = False
) -> TrainingModel:
    """Build the model without its towers, install its fused kernels, and make its output head return the loss."""
    model = build_model(spec, DTYPES[precision], trained_dtype=trainable_dtype(precision))
    empty_towers(model, spec.loaded_towers)
    fuse(model, kernels, compiles)
    return TrainingModel(model, spec.traits, precision, head_loss)


def assign_kernels(model: TrainingModel, plan: Plan, device: torch.device) -> None:
    """Set the attention kernel of each layer for which `plan` does not use the default kernel, `plan.attention`."""
    for choice in plan.kernels:
        if choice.operation == ATTENTION and choice.name != plan.attention:
            kernel = make_kernel(choice.name, device.type)
            for name in model.traits.attention:
                if model.traits.layer_of(name) in choice.layers:
                    setattr(model.model.get_submodule(name), KERNEL_ATTRIBUTE, kernel)


def wrap_layers(
    layers: Layers, optimizations: Iterable[MemoryOptimization], compiles: bool = False, meter: Activity | None = None
) -> None:
    """Wrap each decoder layer's forward pass in torch.compile, then memory optimizations, and then a timer.

    Each micro-batch has a `TokenMixer`, which holds attention and SSM functions set up for its packed sequences.
    Activation checkpointing may recompute a layer after later micro-batches have run, and then needs the original
    `TokenMixer`. Checkpointing saves the layer's arguments, so `_pass_token_mixer` adds the `TokenMixer` to them
    before the memory optimizations run. Inside the optimizations, `_activate_token_mixer` removes that argument and
    makes the layer use the `TokenMixer`'s functions.
    """
    if compiles:
        for layer in layers.all:
            _compile(layer)
    for layer in layers.all:
        wrap_forward(layer, partial(_activate_token_mixer, layers.model))
    for optimization in optimizations:
        optimization.apply(layers)
    for layer in layers.all:
        wrap_forward(layer, partial(_pass_token_mixer, layers.model))
    if meter:
        for module in (*layers.all, layers.model.head):
            wrap_forward(module, partial(_timed, meter))


def _compile(layer: nn.Module) -> None:
    # Do not compile quantized linears or experts. Dynamo would recompile for each distinct shape of these modules, and
    # it allows only eight recompilations.
    for module in (*quantized_linears(layer), *expert_blocks(layer)):
        replace_forward(module, torch.compiler.disable(module.forward))
    replace_forward(layer, torch.compile(layer.forward, dynamic=True))


def _activate_token_mixer(model: TrainingModel, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with kwargs.pop(KEYWORD).running(model.recurrent_sources):
        return forward(*args, **kwargs)


def _pass_token_mixer(model: TrainingModel, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs, **{KEYWORD: model.batch.token_mixer})


def _timed(activity: Activity, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Run a module's `forward`, and use the timer `activity` to time the module's forward and backward passes.

    The timer starts after the module's hooks have all-gathered its weights, so the all-gather is not timed.
    """
    if hidden.requires_grad:
        hidden.register_hook(lambda _: activity.stop())
    activity.start()
    output = forward(hidden, *args, **kwargs)
    activity.stop()
    if node := hidden_of(output).grad_fn:
        node.register_prehook(lambda _: activity.start())
    return output
