"""Resolving `${a.b}` and `${oc.env:NAME}` references in a recipe.

OmegaConf is not used for this, because it would let a recipe run the code of any registered resolver.
"""

import os
import re
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.schema import LOCAL_PATH_KEYS, MAYBE_PATH_KEYS, PROMPT_KEYS, SOURCE_KEYS

MAX_EXPANDED_LENGTH = 256 * 1024
MAX_REFERENCES = 1000
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|KEY|APIKEY|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_REFERENCE = re.compile(r"(\\?)\$\{([^{}]*)\}")


class References:
    """Resolves the `${...}` references in a nested dict of recipe values."""

    def __init__(self, tree: dict[str, Any], is_check: bool = False) -> None:
        self._is_check = is_check
        self._tree = tree
        self._followed = 0
        self.from_environment: set[str] = set()

    def resolved(self) -> dict[str, Any]:
        return {key: self._resolve(value, (key,)) for key, value in self._tree.items()}

    def _resolve(self, value: Any, chain: tuple[str, ...]) -> Any:
        """Return `value` with its `${...}` references replaced.

        `chain` lists the keys whose references were followed to get here, and ends with the key that holds `value`.
        """
        if isinstance(value, dict):
            return {name: self._resolve(child, (*chain[:-1], f"{chain[-1]}.{name}")) for name, child in value.items()}
        if isinstance(value, list):
            return [self._resolve(child, chain) for child in value]
        if not isinstance(value, str):
            return value
        whole = _REFERENCE.fullmatch(value)
        if whole and not whole[1] and not self._is_text(whole[2], chain[-1]):
            return self._follow(whole[2].strip(), chain)

        def substitute(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            return match[0] if self._is_text(match[2], chain[-1]) else str(self._follow(match[2].strip(), chain))

        text = _REFERENCE.sub(substitute, value)
        if len(text) > MAX_EXPANDED_LENGTH:
            raise BadInput(f"{chain[0]} expands past the limit of {MAX_EXPANDED_LENGTH:,} characters.")
        return text

    def _is_text(self, reference: str, key: str) -> bool:
        """Return whether a `${...}` in a recipe value is literal text, as in "Write prices as ${price}".

        `key` is the value's recipe key, and `reference` is what is between the braces. The `${...}` is literal if `key`
        holds text for the model to read, such as `data.system_prompt`, and `reference` is neither a recipe key nor
        `oc.env:NAME`.
        """
        is_in_a_prompt = key.startswith(PROMPT_KEYS) or (key.startswith(SOURCE_KEYS) and ".columns." in key)
        section, _, name = reference.strip().partition(".")
        keys = self._tree.get(section)
        names_a_key = isinstance(keys, dict) and name.partition(".")[0] in keys
        return is_in_a_prompt and not names_a_key and not reference.strip().startswith("oc.env:")

    def _follow(self, reference: str, chain: tuple[str, ...]) -> Any:
        self._followed += 1
        if self._followed > MAX_REFERENCES or len(chain) > 20:
            raise BadInput(f"{chain[0]} goes past the limit of {MAX_REFERENCES:,} references or 20 in a row.")
        if reference.startswith("oc.env:"):
            return self._environment(reference.removeprefix("oc.env:"), chain[0])
        if ":" in reference:
            raise BadInput(f"{chain[-1]}: ${{{reference}}} would run a resolver. Only ${{a.b}} and oc.env are allowed.")
        if reference in chain:
            raise BadInput(f"values refer to each other in a circle: {' -> '.join((*chain, reference))}.")
        value: Any = self._tree
        for part in reference.split("."):
            if not isinstance(value, dict) or part not in value:
                raise BadInput(
                    f"{chain[-1]} refers to ${{{reference}}}, which is not a recipe key. For the text, write \\${{."
                )
            value = value[part]
        return self._resolve(value, (*chain, reference))

    def _environment(self, arguments: str, key: str) -> str:
        # `data.path` may be a list, such as `[{path: a.csv}]`. For the path inside such an entry, `key` is
        # `data.path.path`. Shorten it to `data.path`, so that the check below recognises it as a path key.
        if key.count(".") == 2:
            key = key.removesuffix(".path")
        if key not in (*LOCAL_PATH_KEYS, *MAYBE_PATH_KEYS):
            raise BadInput(f"{key} reads the environment, which only a local path may do. Write the value out.")
        name, comma, default = (part.strip() for part in arguments.partition(","))
        # Refuse a variable that looks like a secret. Its value would be written into the run's recipe and model card,
        # which get shared.
        if _SECRET.search(name):
            raise BadInput(f"{key} reads the environment variable {name}, which looks like a secret. Use another.")
        if self._is_check and not comma:
            default = name
        elif name not in os.environ and not comma:
            raise BadInput(f"{key} reads the environment variable {name}, which is not set.")
        self.from_environment.add(key)
        return os.environ.get(name, default.strip("'\""))


def escape(value: Any) -> Any:
    """Escape every `${...}` in a value, so that it loads as literal text."""
    if isinstance(value, dict):
        return {name: escape(child) for name, child in value.items()}
    if isinstance(value, list):
        return [escape(child) for child in value]
    return _REFERENCE.sub(lambda match: "\\" + match[0], value) if isinstance(value, str) else value
