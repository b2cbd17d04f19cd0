"""Which files of a folder are part of a model, by their names. Any other there may be private, and is left alone."""

import json
import re
from contextlib import suppress
from pathlib import Path

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
# The config that an adapter's base needs. Beside the adapter, transformers would take the folder for a whole model.
BASE_CONFIG = "base_config/config.json"
# In the order that loaders prefer. Each may instead be an index of several files.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A folder has a tokenizer if it has one of these.
TOKENIZER_MARKS = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
NAMED_TEMPLATES = "additional_chat_templates"

TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|vocab)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm|tiktoken)\.model(\.v\d\w*)?|[\w.-]+\.tiktoken|chat_template\.jinja"
)
PROCESSOR_FILE = re.compile(r"(processor|(video_)?preprocessor)_config\.json|chat_template\.json")
CODE_FILE = re.compile(r"(modeling|configuration|tokenization)_\w+\.py")
LICENCE_FILE = re.compile(r"(?i)(model[-_])?(licen[cs]e|notice|use_policy)([-_](model|code))?(\.(md|txt))?")
# What makes a folder or a repository hold a model.
WEIGHTS_OR_CONFIG = re.compile(
    r"(adapter_|base_config/)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|model-\w+\.gguf"
)


def is_adapter_folder(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file()


def weights_and_config(folder: Path) -> list[Path]:
    """List the files that decide what a whole model computes from token ids."""
    files = [folder / CONFIG]
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            files.append(folder / name)
            break
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # Loading says what is wrong.
            parts = json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values()
            files += [folder / part for part in sorted(set(parts))]
            break
    return [file for file in files if file.is_file()]


def adapter_files(folder: Path) -> list[Path]:
    """List the files that decide what an adapter does to its base."""
    weights = [folder / name for name in ADAPTER_WEIGHT_FILES if (folder / name).is_file()][:1]
    return [file for file in (folder / ADAPTER_CONFIG, *weights, folder / BASE_CONFIG) if file.is_file()]


def text_files(folder: Path) -> list[Path]:
    """List the files that decide which tokens a text becomes, and where a reply ends."""
    named = [
        file
        for file in sorted(folder.iterdir())
        if TOKENIZER_FILE.fullmatch(file.name) or PROCESSOR_FILE.fullmatch(file.name) or file.name == GENERATION_CONFIG
    ]
    return [file for file in (*named, *sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))) if file.is_file()]


def code_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if CODE_FILE.fullmatch(file.name) and file.is_file()]
