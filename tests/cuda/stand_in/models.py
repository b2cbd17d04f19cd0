"""Checkpoints whose weights are holes in sparse files, and so take no room and no time to write."""

import json
import shutil
import struct
from pathlib import Path

import torch
import transformers

from launcher.utils.places import bundled_folder
from tests.support.image_families import FAMILIES
from tests.support.images import make_image_tokenizer
from tests.support.reference import auto_class

# Mapping a larger file could pass the kernel's limit on promised memory.
_FILE_BYTES = 2**32
_BY_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern")


def hollow_image_model(folder: Path, shape: str, family: str, layers: int, vision: dict, **changes) -> Path:
    """Like `hollow_model`, with the shape's image processor, and with the tokenizer and chat template of a tiny family.

    `vision` has changes to the vision config.
    """
    tokenizer = make_image_tokenizer(family)
    tokens = {key: value for key, value in FAMILIES[family].config.items() if isinstance(value, str)}
    outer = {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    published = bundled_folder() / "shapes" / shape
    outer["vision_config"] = json.loads((published / "config.json").read_text())["vision_config"] | vision
    hollow_model(folder, shape, layers, outer, **changes | {"eos_token_id": tokenizer.eos_token_id})
    tokenizer.save_pretrained(folder)
    for file in (published / "processor").glob("*processor_config.json"):
        shutil.copy(file, folder)
    return folder


def hollow_model(folder: Path, shape: str, layers: int | None = None, outer: dict | None = None, **changes) -> Path:
    """Write a model of a bundled shape in bf16, cut to its first `layers`.

    `changes` are made to its text config, and `outer` to the config that contains the text config.
    """
    settings = json.loads((bundled_folder() / "shapes" / shape / "config.json").read_text()) | (outer or {})
    settings.pop("quantization_config", None)
    text = settings.get("text_config", settings)
    text |= changes
    if layers:
        text |= {"num_hidden_layers": layers} | {key: text[key][:layers] for key in _BY_LAYER if text.get(key)}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()

    headers, sizes = [{}], [0]
    for name, tensor in model.state_dict().items():
        if name in tied:
            continue
        if headers[-1] and sizes[-1] + 2 * tensor.numel() > _FILE_BYTES:
            headers.append({})
            sizes.append(0)
        offsets = [sizes[-1], sizes[-1] + 2 * tensor.numel()]
        headers[-1][name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
        sizes[-1] = offsets[1]

    files = {}
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True)):
        file, text = folder / f"model-{number:05}.safetensors", json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with file.open("wb") as stream:
            stream.write(struct.pack("<Q", len(text)) + text)
            stream.truncate(stream.tell() + size)
        files |= dict.fromkeys(header, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
