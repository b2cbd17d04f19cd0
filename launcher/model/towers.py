"""Image-text models, trained on text: the published class, with no weights in the parts that text never reaches.

Its names are then the published ones. Format 1 trained some such models as their text-only class, under other names.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

# What a processor reads, beside the tokenizer's files.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_image_text(config: Any) -> bool:
    """Say whether a checkpoint holds a language model inside a larger one."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.get_text_config() is config:
        return False
    whole, text = (
        each.get(type(config), None) for each in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING)
    )
    return text in (None, whole) or text.__name__ not in (config.architectures or ())


def find_towers(model: Any, unused: Collection[str]) -> dict[str, int]:
    """Find the modules and parameters beside the language model that text never reads, and count their elements."""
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
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def empty_towers(model: nn.Module, towers: Collection[str]) -> None:
    """Take the towers' tensors away. Their modules stay, for the model's code to find."""
    if not towers:
        return
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    for name, _ in tensors:
        if is_within(name, towers):
            owner, _, attribute = name.rpartition(".")
            delattr(module := model.get_submodule(owner), attribute)
            setattr(module, attribute, torch.empty(0))  # A plain attribute, which engines overlook and repr can show.


def text_only_name(name: str) -> str:
    """Give the name that a tensor or module of the language model has in the text-only class."""
    return re.sub(r"\b(language|text)_model\.", "", name, count=1)


def published_names(names: Collection[str]) -> dict[str, str]:
    """Map each of a model's names, and its name in the text-only class, to the former."""
    return {text_only_name(name): name for name in names} | {name: name for name in names}
