"""Editing the tokenizer and processor files that were copied from the base model into an exported model.

Only the parts that the run changed are edited. `save_pretrained` would rewrite the files in the format of the newest
transformers, which older versions and llama.cpp's converter misread.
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
# The two names of transformers' generic tokenizer class. The first is from transformers 4, and both versions accept it.
# The second is from transformers 5.
_GENERIC_CLASS = ("PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


@contextmanager
def editing_json(file: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's content for the block to edit in place, and write the file afterwards if the content changed.

    A missing file is read as {}.
    """
    raw = file.read_bytes() if file.exists() else b"{}"
    content = json.loads(raw)
    yield content
    if content != json.loads(raw):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tokens(folder: Path, trained: PreTrainedTokenizerBase, stored: PreTrainedTokenizerBase) -> None:
    """Update the tokenizer files in `folder` with the special tokens and added tokens that the run changed.

    `trained` is the tokenizer that the run used, and `stored` is the unchanged tokenizer that the files describe.
    """
    roles = {role: getattr(trained, role) for role in _ROLES if getattr(trained, role) != getattr(stored, role)}
    added = _added_tokens(trained)
    stored_added = _added_tokens(stored)
    is_changed = bool(roles) or added != stored_added
    # If no token changed there is nothing to write, unless this is a SentencePiece tokenizer (tokenizer.model). In that
    # case tokenizer_config.json must have `added_tokens_decoder`, because llama.cpp's GGUF converter reads the special
    # tokens from that key.
    if not is_changed and not (folder / "tokenizer.model").exists():
        return
    with editing_json(folder / TOKENIZER_CONFIG) as settings:
        if is_changed or "added_tokens_decoder" not in settings:
            settings["added_tokens_decoder"] = {str(number): token for number, token in added.items()}
        settings |= roles
    if not is_changed:
        return
    new = {token["content"]: number for number, token in added.items() if number not in stored_added}
    for name, changes in (("special_tokens_map.json", roles), ("added_tokens.json", new)):
        if (folder / name).exists():
            with editing_json(folder / name) as settings:
                settings |= changes
    if hasattr(trained, "backend_tokenizer"):
        after = json.loads(trained.backend_tokenizer.to_str())
        before = json.loads(stored.backend_tokenizer.to_str())
        with editing_json(folder / "tokenizer.json") as rules:
            is_new = not rules
            rules |= {part: value for part, value in after.items() if is_new or value != before.get(part)}
    # Delete tekken.json, Mistral's tokenizer file. It cannot hold the new tokens, and Mistral's loaders would use it
    # instead of the updated tokenizer.json.
    (folder / "tekken.json").unlink(missing_ok=True)


def _added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, dict[str, Any]]:
    tokens = sorted(tokenizer.added_tokens_decoder.items())
    return {number: {field: getattr(token, field) for field in _TOKEN_FIELDS} for number, token in tokens}


def write_tokenizer_class(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Set `tokenizer_class` in an adapter's tokenizer_config.json.

    transformers would otherwise infer the class from config.json, which an adapter's folder does not have.
    """
    name = type(tokenizer).__name__
    spellings = _GENERIC_CLASS if name in _GENERIC_CLASS else (name, f"{name}Fast")
    with editing_json(folder / TOKENIZER_CONFIG) as settings:
        if settings.get("tokenizer_class") not in spellings and "auto_map" not in settings:
            settings["tokenizer_class"] = spellings[0]


def write_template(folder: Path, trained: Template | None, stored: Template | None) -> None:
    """Write the chat template that the run used, `trained`, to the .jinja files in `folder`.

    If tokenizer_config.json holds a template, update that copy too. `stored` is the template that the folder's files
    already have, which need not be written again.
    """
    if not trained or (trained == stored and isinstance(trained, str)):
        return
    named = trained if isinstance(trained, dict) else {"default": trained}
    with editing_json(folder / TOKENIZER_CONFIG) as settings:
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
    """Update the chat template of a multimodal model's processor, if the processor has a template of its own.

    Normally that template is kept, because it is what inserts the image tokens. It is only edited to default to the
    run's system prompt and template arguments. But if the recipe sets `data.chat_template`, the processor gets that
    template instead.
    """
    for name in PROCESSOR_TEMPLATE_FILES:
        with editing_json(folder / name) as settings:
            template = settings.get("chat_template")
            if not isinstance(template, str):
                continue
            if data.chat_template and isinstance(tokenizer.chat_template, str):
                settings["chat_template"] = tokenizer.chat_template
            else:
                as_served = data.model_copy(update={"system_prompt": system_prompt_in(tokenizer.chat_template)})
                settings["chat_template"] = with_defaults(tokenizer, without_system_prompt(template), as_served)
