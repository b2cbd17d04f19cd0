"""Writing a trained model's card, README.md: what the model is, how to load it, and the recipe that made it."""

import hashlib
import re
from pathlib import Path

import torch
import yaml

from launcher.hardware.devices import DTYPES
from launcher.model.result_record import ResultRecord
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_image_text
from launcher.recipe.saved import without_local_paths
from launcher.results.exporting.adapter_notes import adapter_notes
from launcher.results.exporting.loading_code import IMAGE_CALL, can_be_loaded, loading_code
from launcher.utils.model_files import MODEL_CARD

_DEQUANTIZED_NOTE = "The base model is stored in {}. These weights are not quantized: `config.json` gives their type."
_CANNOT_LOAD_NOTE = "transformers cannot load its base as it was trained, so use it through `shardfit export --merge`."


def write_model_card(folder: Path, spec: ModelSpec, record: ResultRecord, recipe: Path | None) -> None:
    """Write the model card into `folder`.

    The card describes an adapter if `spec.adapter` is set. So if the adapter has been merged, pass `spec.merged()`.
    """
    base = record.base
    front: dict[str, object] = {"library_name": "peft" if spec.adapter else "transformers"}
    front["pipeline_tag"] = "image-text-to-text" if is_image_text(spec.config()) else "text-generation"
    front |= {"tags": ["shardfit"], **base.licence}
    if base.is_on_the_hub:
        front |= {"base_model": base.name, "base_model_relation": "adapter" if spec.adapter else "finetune"}
    dtype = DTYPES[record.precision] if record.precision else torch.float32
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        _summary(record, is_adapter=bool(spec.adapter)),
        f"```python\n{loading_code(spec, dtype)}\n```" if can_be_loaded(spec) else _CANNOT_LOAD_NOTE,
    ]
    if record.images and can_be_loaded(spec):
        sections += ["To ask about an image:", f"```python\n{IMAGE_CALL}\n```"]
    sections += adapter_notes(spec, record, "path/to/this/folder")
    if not spec.adapter and spec.storage:
        sections.append(_DEQUANTIZED_NOTE.format(spec.storage.title))
    if recipe:
        sections += [
            "## Recipe",
            "Saved as `recipe.yaml`, it runs again on any hardware with `shardfit train recipe.yaml`. Local files "
            "stand by their names alone.",
            _fenced(without_local_paths(recipe.read_text(encoding="utf-8"))),
        ]
    head = f"{sections[0]}\n"
    body = "\n" + "\n\n".join(sections[1:]) + "\n"
    (folder / MODEL_CARD).write_bytes(head.encode() + _checksum_line((head + body).encode()) + body.encode())


def is_our_card(content: bytes) -> bool:
    """Return whether shardfit wrote this model card and nobody has edited it since.

    shardfit puts a checksum of the card in an HTML comment inside the card, and any edit makes that checksum wrong.
    """
    line = re.search(rb"<!-- shardfit \w+ -->\n", content)
    return bool(line and line[0] == _checksum_line(content.replace(line[0], b"", 1)))


def _checksum_line(card: bytes) -> bytes:
    return f"<!-- shardfit {hashlib.sha256(card).hexdigest()[:12]} -->\n".encode()


def _summary(record: ResultRecord, is_adapter: bool) -> str:
    name = record.settings.get("method.name", "full")
    method = ("Q" if name == "qlora" else "") + ("DoRA" if record.settings.get("method.dora") else "LoRA")
    whole = "A fine-tune of" if name == "full" else f"A merged {method} fine-tune of"
    kind = f"A {method} adapter for" if is_adapter else whole
    origin = f"`{record.base.name}`" if record.base.is_on_the_hub else "a local model"
    if record.teacher:
        is_on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+@\w+", record.teacher)
        origin += ", distilled from " + (
            f"`{record.teacher.partition('@')[0]}`" if is_on_the_hub else "a local teacher"
        )
    if record.step and record.steps:
        return f"{kind} {origin}, trained with shardfit for {record.step:,} of {record.steps:,} steps."
    return f"{kind} {origin}, exported by shardfit."


def _fenced(text: str) -> str:
    """Wrap YAML in a Markdown code fence that is longer than any run of backticks in the text."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}yaml\n{text}{fence}"
