"""Editing a result's copies of the base's tokenizer and processor files, in only the parts that the run changed.

`save_pretrained` would write them in today's layout, which older readers and llama.cpp's converter misread.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from launcher.data.chat.system_prompt import Template, system_prompt_in, without_system_prompt
from launcher.recipe.schema import DataSection
from launcher.results.exporting.serving import with_defaults
from launcher.utils.model_files import CHAT_TEMPLATE, NAMED_TEMPLATES, PROCESSOR_TEMPLATE_FILES, TOKENIZER_CONFIG

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
# The generic tokenizer class: its name in transformers 4, which version 5 also reads, and its name in version 5.
_GENERIC_CLASS = ("PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's content to edit, or {} if it is missing. The file is written only if the content changes."""
    raw = file.read_bytes() if file.exists() else b"{}"
    content = json.loads(raw)
    yield content
    if content != json.loads(raw):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tokens(folder: Path, trained: PreTrainedTokenizerBase, stored: PreTrainedTokenizerBase) -> None:
    """Write the special and added tokens in which the `trained` tokenizer differs from the `stored` original."""
    roles = {role: getattr(trained, role) for role in _ROLES if getattr(trained, role) != getattr(stored, role)}
    added = _added_tokens(trained)
    stored_added = _added_tokens(stored)
    is_changed = bool(roles) or added != stored_added
    # A SentencePiece model always needs `added_tokens_decoder`, from which llama.cpp's converter reads special tokens.
    if not is_changed and not (folder / "tokenizer.model").exists():
        return
    with _editing(folder / TOKENIZER_CONFIG) as settings:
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
        after = json.loads(trained.backend_tokenizer.to_str())
        before = json.loads(stored.backend_tokenizer.to_str())
        with _editing(folder / "tokenizer.json") as rules:
            is_new = not rules
            rules |= {part: value for part, value in after.items() if is_new or value != before.get(part)}
    # tekken.json cannot hold the new tokens, and Mistral's loaders would prefer it to tokenizer.json.
    (folder / "tekken.json").unlink(missing_ok=True)


def _added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, dict[str, Any]]:
    tokens = sorted(tokenizer.added_tokens_decoder.items())
    return {number: {field: getattr(token, field) for field in _TOKEN_FIELDS} for number, token in tokens}


def write_tokenizer_class(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write `tokenizer_class` for an adapter, whose folder has no config.json from which to infer the class."""
    name = type(tokenizer).__name__
    spellings = _GENERIC_CLASS if name in _GENERIC_CLASS else (name, f"{name}Fast")
    with _editing(folder / TOKENIZER_CONFIG) as settings:
        if settings.get("tokenizer_class") not in spellings and "auto_map" not in settings:
            settings["tokenizer_class"] = spellings[0]


def write_template(folder: Path, trained: Template | None, stored: Template | None) -> None:
    """Write the `trained` chat template to the .jinja files, and to tokenizer_config.json if that has a template."""
    if not trained or (trained == stored and isinstance(trained, str)):
        return
    named = trained if isinstance(trained, dict) else {"default": trained}
    with _editing(folder / TOKENIZER_CONFIG) as settings:
        if "chat_template" in settings:
            if trained == stored:
                return
            listed = [{"name": name, "template": text} for name, text in named.items()]
            settings["chat_template"] = listed if isinstance(trained, dict) else trained
    for name, text in named.items():
        file = folder / (CHAT_TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")


def write_processor_template(folder: Path, tokenizer: PreTrainedTokenizerBase, data: DataSection) -> None:
    """Update the processor's separate chat template, if it has one.

    That template places images, so it is replaced only if the recipe sets `data.chat_template`. Otherwise it just gets
    the run's system prompt and template arguments as its defaults.
    """
    for name in PROCESSOR_TEMPLATE_FILES:
        with _editing(folder / name) as settings:
            template = settings.get("chat_template")
            if not isinstance(template, str):
                continue
            if data.chat_template and isinstance(tokenizer.chat_template, str):
                settings["chat_template"] = tokenizer.chat_template
            else:
                as_served = data.model_copy(update={"system_prompt": system_prompt_in(tokenizer.chat_template)})
                settings["chat_template"] = with_defaults(tokenizer, without_system_prompt(template), as_served)
