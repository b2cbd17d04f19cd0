"""The stock copy of a model that generates replies. The training model cannot: its attention keeps no KV cache."""

import torch
from transformers import PreTrainedModel

from launcher.model.adapters.names import stock_name
from launcher.model.builder import build_model
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.spec import ModelSpec
from launcher.model.towers import empty_towers
from launcher.model.traits import Traits


def build_for_answering(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Build the stock model on the meta device. It has a vision tower only if `spec` is for images."""
    model = build_model(spec, dtype, dtype, stock_attention=True).eval()
    if not spec.has_vision:
        empty_towers(model, spec.loaded_towers)
    for name, parameter in model.named_parameters():
        if ".default." in name:  # Keep the adapter's parameters in fp32, as PEFT does.
            replace_parameter(model, [name], parameter.detach().float(), trainable=True)
    return model


def build_stock_copy(spec: ModelSpec, dtype: torch.dtype, has_images: bool) -> PreTrainedModel:
    """Build the model on the meta device as `shardfit generate` does. It has its vision tower only if `has_images`."""
    return build_for_answering(spec.with_vision() if has_images else spec, dtype)


def streamable_parameters(model: PreTrainedModel, traits: Traits) -> list[list[str]]:
    """For each decoder layer, list the parameters that the model reads only while that layer runs."""
    prefix = f"{traits.layers_name}."
    read_outside = traits.flow.before | traits.flow.after
    by_layer: list[list[str]] = [[] for _ in traits.layers]
    for name, aliases in parameter_aliases(model).items():
        layer = traits.layer_of(name)
        is_in_one_layer = all(alias.startswith(f"{prefix}{layer}.") for alias in aliases)
        if is_in_one_layer and stock_name(name) not in read_outside:
            by_layer[layer].append(name)
    return by_layer
