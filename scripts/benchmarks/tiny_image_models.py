"""A tiny checkpoint of any image-text type, with its processor and a few conversations. Nothing here uses shardfit."""

import re
import statistics
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks import plain, plain_images
from scripts.benchmarks.tiny_configs import tiny_config
from scripts.benchmarks.tiny_exceptions import IMAGE_CONFIGS
from scripts.benchmarks.tiny_models import CONDITIONS, fit_to_skeleton, nested_configs, random_model
from scripts.benchmarks.tiny_processors import SIDE_IN_PATCHES, TOKEN_COUNTS, make_processor, patch_size
from tests.support.image_data import noise

# The numbers of image tokens that a tower may make of one tile. It depends on how the projector merges patches.
_TOKENS_PER_TILE = (SIDE_IN_PATCHES**2, SIDE_IN_PATCHES**2 // 4, 1)
_VOCABULARY = 211  # Odd, so that no rank count divides it.
_POSITIONS = 4096


def save_tiny_image_model(model_type: str, folder: Path) -> dict[str, Any]:
    """Save the roughest model on which rounding stays well within the tolerance, and return facts about it."""
    folder.mkdir(parents=True, exist_ok=True)
    config, processor = _working_pair(model_type, folder)
    processor.save_pretrained(folder)
    documents = plain_images.read_documents(folder)
    for size_of_noise, epsilon in CONDITIONS:
        random_model(config, size_of_noise, epsilon).save_pretrained(folder)
        rounding = _rounding_error(plain.load(folder), documents)
        if rounding < plain.TOLERANCE / 3:
            break
    if not rounding < float("inf"):
        raise ValueError("its loss or its gradient is not finite, or its images have no effect")
    return {"rounding": rounding, "tokens": sum(document.inputs["input_ids"].numel() for document in documents)}


def _working_pair(model_type: str, folder: Path) -> tuple[Any, Any]:
    """Return a config and a processor with which the stock model runs, and write the conversations to `folder`."""
    errors = []
    for tokens_per_tile in _TOKENS_PER_TILE:
        config = _image_config(model_type, tokens_per_tile)
        processor = make_processor(config, tokens_per_tile)
        _use_token_ids(config, processor)
        fit_to_skeleton(config)
        plain_images.write_conversations(folder, patch_size(config))
        try:
            with torch.no_grad():
                plain_images.mean_loss(random_model(config, 0, 0), plain_images.read_documents(folder, processor))
        except (ValueError, RuntimeError) as error:
            errors.append(error)
        else:
            return config, processor
    raise errors[0]


def _image_config(model_type: str, tokens_per_tile: int) -> Any:
    """Return the type's tiny config, with a vision tower that takes small images and fits the language model."""
    config = tiny_config(model_type)
    settings = config.to_dict()
    for name, changes in IMAGE_CONFIGS.get(model_type, {}).items():
        settings[name] = (settings.get(name) or {}) | changes if name.endswith("_config") else changes
    config = type(config).from_dict(settings) if model_type in IMAGE_CONFIGS else config
    side = SIDE_IN_PATCHES * patch_size(config)
    sizes = dict.fromkeys(TOKEN_COUNTS, tokens_per_tile)
    sizes |= {"vocab_size": _VOCABULARY, "vocab_size_per_layer_input": _VOCABULARY}
    sizes |= {"image_size": side, "max_position_embeddings": _POSITIONS}
    for part in nested_configs(config):
        for name, value in list(vars(part).items()):
            if name in sizes and value:
                setattr(part, name, sizes[name] if isinstance(value, int) else [sizes[name]] * len(value))
    if hasattr(config, "image_grid_pinpoints"):
        config.image_grid_pinpoints = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]
    vision = getattr(config, "vision_config", None)
    if hasattr(vision, "fullatt_block_indexes"):  # The first block attends within windows, and the second does not.
        vision.fullatt_block_indexes, vision.window_size = [1], side
    if hasattr(vision, "deepstack_visual_indexes"):
        vision.deepstack_visual_indexes = [0]
    return config


def _use_token_ids(config: Any, processor: Any) -> None:
    """Set the special tokens' ids in `config` to those of the processor's tokenizer."""
    tokenizer = processor.tokenizer
    unused = iter(range(len(tokenizer), _VOCABULARY))
    # The image token is the commonest special token that the processor makes of an image.
    text = tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
    ids = processor(images=[[noise((150, 100))]], text=[text], return_tensors="pt")["input_ids"][0]
    special = [int(token) for token in ids if int(token) in tokenizer.added_tokens_decoder]
    found = {"image_token": statistics.mode(special)}
    for part in nested_configs(config):
        for name, value in list(vars(part).items()):
            if value is not None and (match := re.fullmatch(r"(\w+_token)_(id|index)", name)):
                if match[1] not in found:
                    token = getattr(processor, match[1], None) or getattr(tokenizer, match[1], None)
                    found[match[1]] = tokenizer.convert_tokens_to_ids(str(token)) if token else next(unused)
                setattr(part, name, found[match[1]])
    config.image_token_id = found["image_token"]  # A config may leave it unset, or store it under another name.


def _rounding_error(model: Any, documents: list[plain_images.Document]) -> float:
    """Compute the gradients twice, the second time with each weight off by about its last bit."""
    first = plain_images.gradients(model, documents)
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    return torch.tensor([*plain_images.gradients(model, documents).errors(first).values()]).max().item()
