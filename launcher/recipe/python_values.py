"""Converting the values in a Python caller's dict to the plain values that a YAML recipe could hold."""

import os
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.files import MAX_YAML_DEPTH
from launcher.recipe.interpolation import escape


def plain_mapping(values: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """Return a copy of `values` that holds only dicts, lists, strings, numbers, booleans and None.

    Each `${...}` is escaped, so that it stays text. A `Path` becomes an absolute path, so that it is never taken for a
    name on the Hub. `origin` names the dict in error messages.
    """

    def plain(value: Any, keys: tuple[str, ...], depth: int) -> Any:
        if depth > MAX_YAML_DEPTH:
            raise BadInput(f"{keys[0]} (in {origin}) is nested past the limit of {MAX_YAML_DEPTH} levels.")
        if hasattr(value, "tolist"):  # A numpy or torch number or array, such as an element of np.logspace(...).
            value = value.tolist()
        if isinstance(value, os.PathLike):
            return escape(os.path.abspath(os.path.expanduser(value)))  # noqa: PTH100, PTH111 (as for a path in text)
        if value is None or isinstance(value, str | int | float):
            return escape(value)
        if isinstance(value, date):
            return value.isoformat()
        if isinstance(value, Mapping):
            return {str(name): plain(child, (*keys, str(name)), depth + 1) for name, child in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return [plain(child, keys, depth + 1) for child in value]
        raise BadInput(f"{'.'.join(keys)} (in {origin}) cannot be a {type(value).__name__}. {_advice(value, keys)}")

    return plain(values, (), 0)


def _advice(value: Any, keys: tuple[str, ...]) -> str:
    if callable(value):
        return 'The ranks load a function from its file, so name it as "file.py:function".'
    if ".".join(keys) in ("data", "data.path", "data.eval_path"):
        return "Give examples in memory as the argument data= or eval_data=."
    return "A recipe holds texts, numbers, paths, None, and lists and dicts of them."
