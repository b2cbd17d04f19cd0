"""The names of the files that make up a model.

Any other file in a model's folder may be private, so shardfit does not copy or upload it.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
MODEL_CARD = "README.md"
# If an adapter was trained with a modified base model config, such as with RoPE scaling, that config is saved at this
# path in the adapter's folder. The base model must be loaded with that config. The file is in a subfolder, because
# transformers assumes that any folder with a config.json holds a full model.
BASE_CONFIG = "base_config/config.json"
# The names of a model's weight file, in the order that loaders prefer. If the weights are split over several files, the
# folder has `<name>.index.json` instead.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A folder has a tokenizer if it has any of these files.
TOKENIZER_MARKS = (TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# The files in which a processor may keep its chat template, in the order that they are searched.
PROCESSOR_TEMPLATE_FILES = ("chat_template.json", "processor_config.json")
# The subfolder with a tokenizer's chat templates other than the default.
NAMED_TEMPLATES = "additional_chat_templates"

TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|vocab)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm|tiktoken)\.model(\.v\d\w*)?|[\w.-]+\.tiktoken|chat_template\.jinja"
)
PROCESSOR_FILE = re.compile(r"(processor|(video_)?preprocessor)_config\.json|chat_template\.json")
CODE_FILE = re.compile(r"(modeling|configuration|tokenization)_\w+\.py")
LICENCE_FILE = re.compile(r"(?i)(model[-_])?(licen[cs]e|notice|use_policy)([-_](model|code))?(\.(md|txt))?")
# Matches the name of a weight file or a config file. A folder or a Hub repository with such a file holds a model.
WEIGHTS_OR_CONFIG = re.compile(
    r"(adapter_|base_config/)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(model|mmproj)-\w+\.gguf"
)


def is_adapter_folder(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file()


def weights_and_config(folder: Path) -> list[Path]:
    """List a full model's config and weight files. Together they determine the model's output for given token ids."""
    files = [folder / CONFIG]
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            files.append(folder / name)
            break
        # Ignore a missing or damaged index file here. A damaged index is reported later, when the model is loaded.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            parts = json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values()
            files += [folder / part for part in sorted(set(parts))]
            break
    return [file for file in files if file.is_file()]


def adapter_files(folder: Path) -> list[Path]:
    """List the files in an adapter's folder: the adapter's config and weights, and the base model's config if saved."""
    weights = [folder / name for name in ADAPTER_WEIGHT_FILES if (folder / name).is_file()][:1]
    return [file for file in (folder / ADAPTER_CONFIG, *weights, folder / BASE_CONFIG) if file.is_file()]


def text_files(folder: Path) -> list[Path]:
    """List a model's tokenizer, processor, chat template and generation config files."""
    named = [
        file
        for file in sorted(folder.iterdir())
        if TOKENIZER_FILE.fullmatch(file.name) or PROCESSOR_FILE.fullmatch(file.name) or file.name == GENERATION_CONFIG
    ]
    return [file for file in (*named, *sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))) if file.is_file()]


def code_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if CODE_FILE.fullmatch(file.name) and file.is_file()]
