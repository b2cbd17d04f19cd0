"""Separating an image-text model's language model from its towers.

We build the full multimodal class, such as `Gemma3ForConditionalGeneration`, and remove the weights of its "towers":
the vision or audio encoders and projectors, which do not run on text. Parameters therefore keep that class's names,
such as `model.language_model.layers.0`. The text-only class calls the same layer `model.layers.0`. Such text-only names
are also accepted in adapters, in device maps, and in checkpoints that use version 1 of shardfit's checkpoint format.
"""

import re
from collections.abc import Collection, Iterable

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

# The files that an image-text processor reads, in addition to the tokenizer's files.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_image_text(config: PreTrainedConfig) -> bool:
    """Return whether the checkpoint is a multimodal model with a language model inside it."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.get_text_config() is config:
        return False
    image_text_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return causal_class in (None, image_text_class) or causal_class.__name__ not in (config.architectures or ())


def find_towers(model: PreTrainedModel, unused: Collection[str]) -> dict[str, int]:
    """Find an image-text model's vision and audio towers, and map each tower's name to its number of parameters.

    `unused` names the parameters that a forward pass on text never reads. A module counts as a tower if it lies outside
    the language model and all of its parameters are in `unused`.
    """
    if not is_image_text(model.config):
        return {}
    inside = next(name for name, module in model.named_modules() if module is model.get_decoder()).split(".")
    parts: dict[str, dict[str, int]] = {}
    for name, parameter in model.named_parameters():
        path = name.split(".")
        if path[: len(inside)] != inside:
            depth = next(depth for depth, part in enumerate(path) if part != inside[depth])
            parts.setdefault(".".join(path[: depth + 1]), {})[name] = parameter.numel()
    return {part: sum(sizes.values()) for part, sizes in parts.items() if all(name in unused for name in sizes)}


def is_within(name: str, parts: Iterable[str]) -> bool:
    """Return whether a dotted name is one of `parts`, or lies inside one of them."""
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def empty_towers(model: nn.Module, towers: Collection[str]) -> None:
    """Remove the towers' parameters and buffers. Their modules stay, because the model's code refers to them."""
    if not towers:
        return
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    for name, _ in tensors:
        if is_within(name, towers):
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            delattr(module, attribute)
            # Replace the weight with an empty plain tensor, so that the module's `repr` can still read the attribute.
            # The training engines ignore this tensor, because it is not a parameter.
            setattr(module, attribute, torch.empty(0))


def text_only_name(name: str) -> str:
    """Convert a tensor's or module's name to its text-only form, by removing `language_model.` or `text_model.`."""
    return re.sub(r"\b(language|text)_model\.", "", name, count=1)


def published_names(names: Collection[str]) -> dict[str, str]:
    """Return a dict for looking up each of `names` by either its full name or its text-only name.

    For example, `model.language_model.norm` and `model.norm` both map to `model.language_model.norm`.
    """
    return {text_only_name(name): name for name in names} | {name: name for name in names}
