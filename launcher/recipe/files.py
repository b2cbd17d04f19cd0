"""Reading users' YAML and JSON settings files safely, as plain dicts and lists."""

import re
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import BadInput, first_line
from launcher.utils.decoding import text_encoding

MAX_YAML_BYTES = 256 * 1024
MAX_YAML_VALUES = 10_000
MAX_YAML_DEPTH = 20


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads `2e-4` as a number, reads a date as a string, and refuses a duplicate key."""

    _merged = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Apply YAML's `<<` merge keys, and raise ValueError if they produce too many entries.

        The limit is needed because nested merges can double a mapping's size at every level.
        """
        super().flatten_mapping(node)
        self._merged += len(node.value)
        if self._merged > 10 * MAX_YAML_VALUES:
            raise ValueError(f"it expands past the limit of {MAX_YAML_VALUES:,} values.")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
            # Keep `revision` as a string, because YAML would read a commit hash such as 1234e56 or 0123456 as a number.
            if key.value == "revision" and value.tag.endswith((":int", ":float")):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


class Dumper(yaml.SafeDumper):
    """A YAML dumper that quotes strings such as `2e-4`, which `_Loader` would read back as numbers."""


for _side in (_Loader, Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


class _TextLoader(_Loader):
    """A YAML loader that returns each number as a string, exactly as it was written."""


for _kind in ("int", "float"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda loader, node: node.value)


def read_settings_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_YAML_BYTES + 1)
        if len(raw) > MAX_YAML_BYTES:
            raise BadInput(f"{path} is larger than the limit of {MAX_YAML_BYTES // 1024} KiB for a settings file.")
        return raw.decode(text_encoding(raw))
    except UnicodeError:
        raise BadInput(f"{path} is not valid text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None


def read_mapping(path: Path, numbers_as_text: bool = False) -> dict[str, Any]:
    """Read a YAML or JSON file as a dict. Raises BadInput if the file is too large or too deeply nested."""
    return parse_mapping(read_settings_text(path), str(path), numbers_as_text)


def key_lines(text: str) -> dict[str, int]:
    """Return the line number of each section and each `section.key`, in text that `parse_mapping` has accepted."""

    def entries(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
        return node.value if isinstance(node, yaml.MappingNode) else []

    lines = {}
    for section, content in entries(yaml.compose(_without_tabs(text), _Loader)):
        lines[str(section.value)] = section.start_mark.line + 1
        lines |= {f"{section.value}.{key.value}": key.start_mark.line + 1 for key, _ in entries(content)}
    return lines


def _without_tabs(text: str) -> str:
    """Replace the tabs in JSON text with spaces, because YAML does not allow tabs as indentation."""
    return text.expandtabs() if text.lstrip().startswith("{") else text


def parse_mapping(text: str, path: str, numbers_as_text: bool = False) -> dict[str, Any]:
    """Parse YAML or JSON text as a dict. `path` names the text's source in error messages."""
    try:
        content = yaml.load(_without_tabs(text), _TextLoader if numbers_as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{path}{line}: {error.problem}. Correct the YAML there.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"cannot read {path}: {first_line(error)}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise BadInput(f"{path} should hold `key: value` lines, not a {type(content).__name__}.")
    _check_expansion(content, path)
    return content


def _check_expansion(content: Any, path: str) -> None:
    """Refuse YAML whose aliases expand to a huge or infinite structure."""
    pending = [(content, 1)]
    for _ in range(MAX_YAML_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_YAML_DEPTH:
            break
        if isinstance(value, dict | list):
            pending += [(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]
    raise BadInput(f"{path} expands past the limit of {MAX_YAML_VALUES:,} values or {MAX_YAML_DEPTH} levels.")
