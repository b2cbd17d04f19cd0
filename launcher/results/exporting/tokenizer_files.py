"""Editing the copies of a base's tokenizer and processor files, in just what a run changed.

`save_pretrained` would write them in today's layout, which older readers and llama.cpp's converter misread.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.data.chat.system_prompt import Template, system_prompt_in, without_system_prompt
from launcher.recipe.schema import DataSection
from launcher.results.exporting.serving import with_defaults
from launcher.utils.model_files import NAMED_TEMPLATES

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
# Its name in transformers 4, which 5 reads too, and its name in 5.
_GENERIC_CLASS = ("PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's content, or an empty one. The file is written only if that changes."""
    raw = file.read_bytes() if file.exists() else b"{}"
    content = json.loads(raw)
    yield content
    if content != json.loads(raw):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tokens(folder: Path, trained: Any, stored: Any) -> None:
    """Write the tokens that `trained` has, and `stored`, the tokenizer of the files as they are, has not."""
    roles = {role: getattr(trained, role) for role in _ROLES if getattr(trained, role) != getattr(stored, role)}
    added, stored_added = _added_tokens(trained), _added_tokens(stored)
    is_changed = bool(roles) or added != stored_added
    # From a SentencePiece model, llama.cpp's converter learns of special tokens only by `added_tokens_decoder`.
    if not is_changed and not (folder / "tokenizer.model").exists():
        return
    with _editing(folder / "tokenizer_config.json") as settings:
        if is_changed or "added_tokens_decoder" not in settings:
            settings["added_tokens_decoder"] = {str(number): token for number, token in added.items()}
        settings |= roles
    if not is_changed:
        return
    new = {token["content"]: number for number, token in added.items() if number not in stored_added}
    for name, changes in (("special_tokens_map.json", roles), ("added_tokens.json", new)):
        if (folder / name).exists():
            with _editing(folder / name) as settings:
                settings |= changes
    if hasattr(trained, "backend_tokenizer"):
        after, before = (json.loads(one.backend_tokenizer.to_str()) for one in (trained, stored))
        with _editing(folder / "tokenizer.json") as rules:
            is_new = not rules
            rules |= {part: value for part, value in after.items() if is_new or value != before.get(part)}
    (folder / "tekken.json").unlink(missing_ok=True)  # It cannot hold them, and Mistral's readers would prefer it.


def _added_tokens(tokenizer: Any) -> dict[int, dict[str, Any]]:
    tokens = sorted(tokenizer.added_tokens_decoder.items())
    return {number: {field: getattr(token, field) for field in _TOKEN_FIELDS} for number, token in tokens}


def write_tokenizer_class(folder: Path, tokenizer: Any) -> None:
    """Name the tokenizer's class where transformers took it from config.json, which an adapter's folder has not."""
    name = type(tokenizer).__name__
    spellings = _GENERIC_CLASS if name in _GENERIC_CLASS else (name, f"{name}Fast")
    with _editing(folder / "tokenizer_config.json") as settings:
        if settings.get("tokenizer_class") not in spellings and "auto_map" not in settings:
            settings["tokenizer_class"] = spellings[0]


def write_template(folder: Path, trained: Template | None, stored: Template | None) -> None:
    """Write the tokenizer's template wherever a reader looks for it."""
    if not trained or (trained == stored and isinstance(trained, str)):
        return
    named = trained if isinstance(trained, dict) else {"default": trained}
    with _editing(folder / "tokenizer_config.json") as settings:
        if "chat_template" in settings:
            if trained == stored:
                return
            listed = [{"name": name, "template": text} for name, text in named.items()]
            settings["chat_template"] = listed if isinstance(trained, dict) else trained
    for name, text in named.items():
        file = folder / ("chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")


def write_processor_template(folder: Path, tokenizer: Any, data: DataSection) -> None:
    """A processor may have a template of its own, which places images. It keeps that unless the recipe names one."""
    for file in (folder / "chat_template.json", folder / "processor_config.json"):
        with _editing(file) as settings:
            if not isinstance(own := settings.get("chat_template"), str):
                continue
            if data.chat_template and isinstance(tokenizer.chat_template, str):
                settings["chat_template"] = tokenizer.chat_template
            else:
                as_served = data.model_copy(update={"system_prompt": system_prompt_in(tokenizer.chat_template)})
                settings["chat_template"] = with_defaults(tokenizer, without_system_prompt(own), as_served)
