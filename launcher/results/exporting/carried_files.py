"""The files that are copied from the base model to a trained model: tokenizer, processor, custom code and licence.

No other file is copied. The base model's folder may also hold a team's private data or notes, and the trained model may
be published.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from transformers import PreTrainedTokenizerBase

from launcher.model.repository import Repository
from launcher.model.source import ModelSource
from launcher.utils.model_files import CODE_FILE, CONFIG, LICENCE_FILE, MODEL_CARD, PROCESSOR_FILE, TOKENIZER_FILE

_LICENCE_KEYS = ("license", "license_name", "license_link")


def carried_files(source: ModelSource, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Path]:
    """Return the files to copy into an exported model, as a map from each file's name to its local path.

    The files come from the base model. But if the run loaded its tokenizer from an adapter or from an earlier trained
    model, the files of that adapter or model take priority over the base model's.
    """
    preferred = source.tokenizer_from
    # `preferred` is the model or adapter that supplies the tokenizer. If it has a shardfit.json, shardfit wrote it and
    # has already copied the base model's files into it. In that case, copy from `preferred` alone.
    if preferred and preferred.record():
        repositories = [preferred]
    elif preferred and preferred != source.repository:
        repositories = [source.repository, preferred]
    else:
        repositories = [source.repository]
    files: dict[str, Path | None] = {}
    for repository in repositories:
        kinds = [PROCESSOR_FILE, CODE_FILE, LICENCE_FILE]
        if tokenizer is not None and repository == source.tokenizer_repository:
            kinds += [TOKENIZER_FILE, *(re.compile(re.escape(name)) for name in tokenizer.vocab_files_names.values())]
        listed = repository.top_files()
        names = [name for name in listed if any(kind.fullmatch(name) for kind in kinds)]
        files |= {name: repository.find(name) for name in [*names, *_code_in_use(repository, names, listed)]}
    return {name: file for name, file in files.items() if file}


def _code_in_use(repository: Repository, names: list[str], listed: list[str]) -> list[str]:
    """List the Python files of a model's custom code (`trust_remote_code`).

    `listed` names the repository's top-level files, and `names` is the subset already chosen for copying. The result
    has the Python files in `names`, the files that a config's `auto_map` refers to, and every file that any of them
    imports from the repository.
    """
    pending = [name for name in names if name.endswith(".py")]
    settings = [name for name in (CONFIG, *names) if name.endswith("config.json")]
    for file in filter(None, map(repository.find, settings)):
        with suppress(ValueError, AttributeError):
            pointers = json.dumps(json.loads(file.read_bytes()).get("auto_map"))
            pending += [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', pointers)]
    # An adapter has no config.json, and so no `auto_map` that names its code files. Take the names from shardfit.json,
    # in which shardfit lists the files that it saved with the adapter.
    if record := repository.record():
        pending += [name for name in record.files if name.endswith(".py")]
    used: list[str] = []
    while pending:
        name = pending.pop()
        if name in listed and name not in used:
            used.append(name)
            code = repository.require(name).read_text(encoding="utf-8", errors="replace")
            pending += [f"{module}.py" for module in re.findall(r"^\s*from\s+\.\s*(?:import\s+)?(\w+)", code, re.M)]
    return used


def licence_of(base: Repository) -> dict[str, Any]:
    """Read the licence keys from the YAML front matter of a model's card."""
    card = base.find(MODEL_CARD)
    front = card and re.match(r"\s*---[ \t]*\r?\n(.*?)\n---", card.read_text("utf-8-sig", errors="replace"), re.DOTALL)
    with suppress(yaml.YAMLError, AttributeError):
        keys = yaml.safe_load(front[1]) if front else {}
        return {key: keys[key] for key in _LICENCE_KEYS if isinstance(keys.get(key), str)}
    return {}
