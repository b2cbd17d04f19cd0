"""The base model's other files, which converters and servers need: its tokenizer's, its code and its licence."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from launcher.model.spec import ModelSpec

_LARGEST_BYTES = 2**27
_UNTRUE_OF_THE_RESULT = re.compile(
    "|".join(
        [
            r"\..*|readme.*|(adapter_|generation_)?config\.json|params\.json|checklist\.chk|.*sums?(\.txt)?",
            # Weights, and what describes them.
            r".*\.(safetensors|bin|pth?|ckpt|gguf|ggml|onnx(_data)?|h5|msgpack|ot|tflite|nemo|np[yz]|pkl|sig)",
            r".*\.index\.json|.*quant.*\.(json|yaml)",
            # What an earlier training left, and what a model card shows.
            r"trainer_state\.json|.*results\.json|recipe\.yaml|events\.out\..*|.*\.(log|jsonl|csv|tsv|parquet|arrow)",
            r".*\.(png|jpe?g|gif|svg|webp|mp4|pdf|ipynb|zip|tar|gz)",
        ]
    ),
    re.IGNORECASE,
)
# These would bring the base model's special tokens back.
_OF_SPECIAL_TOKENS = ("special_tokens_map.json", "added_tokens.json", "tekken.json")
_WITH_TEMPLATE = ("chat_template.json", "processor_config.json")


def carried_files(spec: ModelSpec) -> list[Path]:
    """Fetch the files at the top of the base model's folder that hold for a tuned one too."""
    repository, stale = spec.source.repository, _OF_SPECIAL_TOKENS if spec.settings.special_tokens else ()
    names = [
        name
        for name, size in repository.top_files().items()
        if size <= _LARGEST_BYTES and not _UNTRUE_OF_THE_RESULT.fullmatch(name) and name not in stale
    ]
    return [file for name in names if (file := repository.find(name))]


def carry_files(spec: ModelSpec, folder: Path, tokenizer: Any) -> None:
    """Copy those that the folder does not have yet. Where one holds a chat template, it gets the one trained with."""
    template = tokenizer and tokenizer.chat_template
    for file in carried_files(spec):
        if (folder / file.name).exists():
            continue
        shutil.copyfile(file, folder / file.name)
        if file.name in _WITH_TEMPLATE and isinstance(template, str):
            with spec.source.repository.reading(file.name):
                settings = json.loads(file.read_bytes())
            if settings.get("chat_template", template) != template:
                (folder / file.name).write_text(json.dumps(settings | {"chat_template": template}, indent=2))
