"""The files that a result takes over from its base: the tokenizer's, the processor's, its code and its licence.

Only these are taken. Any other file there may be a team's data or notes, and results get published.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from launcher.model.repository import Repository
from launcher.model.source import ModelSource
from launcher.utils.model_files import CODE_FILE, CONFIG, LICENCE_FILE, PROCESSOR_FILE, TOKENIZER_FILE

_LICENCE_KEYS = ("license", "license_name", "license_link")


def carried_files(source: ModelSource, tokenizer: Any) -> dict[str, Path]:
    """Fetch the files, by their names. Those of a starting adapter or a result come before the base's."""
    base, own = source.repository, source.tokenizer_from
    is_complete = own and own.record()
    files: dict[str, Path | None] = {}
    for repository in dict.fromkeys(filter(None, [own] if is_complete else [base, own])):
        kinds = [PROCESSOR_FILE, CODE_FILE, LICENCE_FILE]
        if tokenizer is not None and repository == source.tokenizer_repository:
            kinds += [TOKENIZER_FILE, *(re.compile(re.escape(name)) for name in tokenizer.vocab_files_names.values())]
        listed = repository.top_files()
        names = [name for name in listed if any(kind.fullmatch(name) for kind in kinds)]
        files |= {name: repository.find(name) for name in [*names, *_code_in_use(repository, names, listed)]}
    return {name: file for name, file in files.items() if file}


def _code_in_use(repository: Repository, names: list[str], listed: list[str]) -> list[str]:
    """Name the Python files that the settings point to, and all that those and the files in `names` import."""
    pending = [name for name in names if name.endswith(".py")]
    settings = [name for name in (CONFIG, *names) if name.endswith("config.json")]
    for file in filter(None, map(repository.find, settings)):
        with suppress(ValueError, AttributeError):
            pointers = json.dumps(json.loads(file.read_bytes()).get("auto_map"))
            pending += [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', pointers)]
    if record := repository.record():  # An adapter has no config.json to point to the code that it carries.
        pending += [name for name in record.files if name.endswith(".py")]
    found: list[str] = []
    while pending:
        if (name := pending.pop()) in listed and name not in found:
            found.append(name)
            code = repository.require(name).read_text(encoding="utf-8", errors="replace")
            pending += [f"{module}.py" for module in re.findall(r"^\s*from\s+\.\s*(?:import\s+)?(\w+)", code, re.M)]
    return found


def licence_of(base: Repository) -> dict[str, Any]:
    """Read the licence from the top of a model's card."""
    card = base.find("README.md")
    front = card and re.match(r"\s*---[ \t]*\r?\n(.*?)\n---", card.read_text("utf-8-sig", errors="replace"), re.DOTALL)
    with suppress(yaml.YAMLError, AttributeError):
        keys = yaml.safe_load(front[1]) if front else {}
        return {key: keys[key] for key in _LICENCE_KEYS if isinstance(keys.get(key), str)}
    return {}
