"""The README.md of a result: what it is, how to load it, and the recipe that made it."""

import json
import re
from pathlib import Path

import yaml

from launcher.exporting.serving import Serving
from launcher.model.skeleton import auto_class_of
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_image_text
from launcher.recipe.saved import without_local_paths

_BASE_CONFIG_NOTE = "Load the base model with the config in `base_config`, which has its rotary settings."
_DEQUANTIZED_NOTE = "The base model is stored in {}. These weights are not quantized: `config.json` gives their type."


def write_model_card(
    folder: Path, trained: ModelSpec, serving: Serving, is_merged: bool, recipe: Path, step: int, steps: int
) -> None:
    base, is_adapter = trained.source.repository, bool(trained.adapter) and not is_merged
    front: dict[str, object] = {"library_name": "peft" if is_adapter else "transformers"}
    front |= {
        "pipeline_tag": "image-text-to-text" if is_image_text(trained.config()) else "text-generation",
        "tags": ["shardfit"],
    }
    if not base.is_local:
        front |= {"base_model": base.name, "base_model_relation": "adapter" if is_adapter else "finetune"}
    is_dora = trained.adapter and trained.adapter.config.use_dora
    method = ("Q" if trained.is_qlora else "") + ("DoRA" if is_dora else "LoRA")
    whole = f"A merged {method} fine-tune of" if trained.adapter else "A fine-tune of"
    kind = f"A {method} adapter for" if is_adapter else whole
    origin = "a local model" if base.is_local else f"`{base.name}`"
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"{kind} {origin}, trained with shardfit for {step:,} of {steps:,} steps.",
        f"```python\n{_loading_code(trained, is_adapter, bool(serving.added_stops))}\n```",
        *(serving.adapter_notes(trained) if is_adapter else []),
        *([_BASE_CONFIG_NOTE] if is_adapter and trained.changes_config() else []),
        *([_DEQUANTIZED_NOTE.format(storage.title)] if not is_adapter and (storage := trained.storage) else []),
        "## Recipe",
        "Saved as `recipe.yaml`, it runs again on any hardware with `shardfit train recipe.yaml`. Local files "
        "stand by their names alone.",
        _fenced(without_local_paths(recipe.read_text(encoding="utf-8"))),
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _loading_code(trained: ModelSpec, is_adapter: bool, has_own_stops: bool) -> str:
    folder = '"path/to/this/folder"'
    loader = auto_class_of(trained.config()).__name__
    if not is_adapter:
        return f"from transformers import {loader}\n\nmodel = {loader}.from_pretrained({folder})"
    if loader == "AutoModelForCausalLM":
        imports = ["from peft import AutoPeftModelForCausalLM"]
        lines = [f"model = AutoPeftModelForCausalLM.from_pretrained({folder})"]
    else:
        repository = trained.source.repository
        base = json.dumps("path/to/the/base/model" if repository.is_local else repository.name)
        imports = ["from peft import PeftModel", f"from transformers import {loader}"]
        lines = [f"model = PeftModel.from_pretrained({loader}.from_pretrained({base}), {folder})"]
    if has_own_stops:
        imports.append("from transformers import GenerationConfig")
        lines.append(f"model.generation_config = GenerationConfig.from_pretrained({folder})")
    return "\n".join([*imports, "", *lines])


def _fenced(text: str) -> str:
    """Put text in a Markdown fence that nothing in it can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}yaml\n{text}{fence}"
