"""Small image-text models and data, for comparing planned and measured memory."""

import json
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from scripts.benchmarks.harness import Bench
from tests.support import tiny
from tests.support.image_families import FAMILIES
from tests.support.images import make_image_tokenizer

_SIGLIP = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
_QWEN = {"depth": 4, "hidden_size": 128, "intermediate_size": 512, "num_heads": 4, "out_hidden_size": 256}
_QWEN |= {"patch_size": 8, "num_position_embeddings": 256, "deepstack_visual_indexes": [0, 1, 2]}
_QWEN_TEXT = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5]}}
_QWEN_IMAGES = {"patch_size": 8, "size": {"shortest_edge": 4 * 16**2, "longest_edge": 1024 * 16**2}}
# For each model: its tiny family, and the changes to that family's config, image processor and processor.
_MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "qwen3_vl": ("qwen3_vl", {"text_config": _QWEN_TEXT, "vision_config": _QWEN}, _QWEN_IMAGES, {}),
    "qwen3_vl_large_tower": (
        "qwen3_vl",
        {"text_config": _QWEN_TEXT, "vision_config": _QWEN | {"hidden_size": 256, "intermediate_size": 2048}},
        _QWEN_IMAGES,
        {},
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 2},
            "vision_config": _SIGLIP | {"image_size": 256, "patch_size": 8, "vision_use_head": False},
            "mm_tokens_per_image": 256,
        },
        {"size": {"height": 256, "width": 256}},
        {"image_seq_length": 256},
    ),
    # An image is cut into four tiles, which a small copy of the whole image follows. Each costs 64 tokens.
    "smolvlm_large_tower": (
        "smolvlm",
        {
            "text_config": {"model_type": "llama"},
            "vision_config": _SIGLIP | {"intermediate_size": 1024, "image_size": 256, "patch_size": 8},
            "scale_factor": 4,
        },
        {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 256}},
        {"image_seq_len": 64},
    ),
}
_ROWS = 8


def model(bench: Bench, name: str, text: dict[str, Any], vocabulary: int) -> Path:
    """Save one of `_MODELS` with its tokenizer and processor. `text` has the sizes of its language model."""
    family_name, config, image_processor, processor = _MODELS[name]
    family = FAMILIES[family_name]
    tokenizer = make_image_tokenizer(family_name)
    tokens = {key: token for key, token in family.config.items() if isinstance(token, str)}
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    text = text | config["text_config"] | {"vocab_size": vocabulary, "eos_token_id": tokenizer.eos_token_id}
    folder = bench.model(family.model_type, **config | ids | {"text_config": text})
    tokenizer.save_pretrained(folder)
    files = {
        "preprocessor_config.json": family.image_processor | image_processor,
        "processor_config.json": family.processor | processor,
    }
    for file, settings in files.items():
        (folder / file).write_text(json.dumps(settings | {"processor_class": family.processor_class}))
    return folder


def data(bench: Bench, length: int, image_tokens: int) -> Path:
    """Write conversations of about `length` tokens, three quarters of which are images of `image_tokens` each."""
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    length = bench.scaled(length)
    count = max(1, 3 * length // 4 // image_tokens)
    reply = "a" * max(1, length - count * image_tokens)
    records = []
    for row in range(_ROWS):
        names = [f"{row}-{index}.png" for index in range(count)]
        for index, name in enumerate(names):
            Image.new("RGB", (512, 512), (row, index, 128)).save(folder / name)
        turns = [{"role": "user", "content": "<image>" * count}, {"role": "assistant", "content": reply}]
        records.append({"messages": turns, "images": names})
    return tiny.write_jsonl(folder / "data.jsonl", records)
