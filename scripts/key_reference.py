"""The manual's page of recipe keys, from the schema and the defaults."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from launcher.recipe.compose import compose_recipe
from launcher.recipe.finding import group_options
from launcher.recipe.layers import GROUPS
from launcher.recipe.schema import Recipe, Section

PAGE = Path(__file__).parent.parent / "docs" / "keys.md"
_HEADING = """# Recipe keys

<!-- Written by scripts/write-keys from launcher/recipe/schema.py. Edit that. -->

The planner chooses each layout key that is `auto`. A value that you write is honoured or refused, never changed.
[Recipes](recipes.md) says how files and overrides combine.
"""
_KINDS = {"string": "text", "integer": "a whole number", "number": "a number", "array": "a list", "object": "a mapping"}


def page() -> str:
    parts = [_HEADING]
    for name, field in Recipe.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Section):
            parts += [f"## {name}\n", "| Key | Default | Takes | Meaning |\n|---|---|---|---|"]
            parts += [*_rows(name, field.annotation), ""]
    return "\n".join(parts)


def _rows(section: str, model: type[BaseModel]) -> Iterator[str]:
    options = group_options(section) if section in GROUPS else []
    usual, by_option = _defaults(section), {option: _defaults(section, f"{section}={option}") for option in options}
    properties = model.model_json_schema()["properties"]
    for key, meaning in _meanings(model).items():
        having = {option: _shown(own[key]) for option, own in by_option.items() if key in own and key != "name"}
        default = _shown(usual[key]) if key in usual else next(iter(having.values()))
        default += "".join(f"; {value} for `{option}`" for option, value in having.items() if value != default)
        if 0 < len(having) < len(options):
            meaning += f" Only for {', '.join(f'`{option}`' for option in having)}."
        takes = ", ".join(dict.fromkeys(_takes(properties[key])))
        yield f"| `{section}.{key}` | {default} | {takes} | {meaning} |"


def _defaults(section: str, *choices: str) -> dict[str, Any]:
    return compose_recipe("", [], choices, is_check=True).model_dump(mode="json", exclude_unset=True)[section]


def _meanings(model: type[BaseModel]) -> dict[str, str]:
    """Read the text below each field. pydantic could, but every command would then wait for it."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    pairs = itertools.pairwise(definition.body)
    written = {one.target.id: below for one, below in pairs if isinstance(one, ast.AnnAssign)}
    return {key: " ".join(written[key].value.value.split()) for key in model.model_fields}


def _shown(value: Any) -> str:
    return "required" if value == "???" else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _takes(schema: dict[str, Any]) -> Iterator[str]:
    if "anyOf" in schema:
        yield from itertools.chain(*map(_takes, schema["anyOf"]))
    elif "enum" in schema or "const" in schema:
        yield from map(_shown, schema.get("enum") or [schema["const"]])
    elif "enum" in schema.get("items", {}):
        yield f"a list of {', '.join(_takes(schema['items']))}"
    else:
        yield {"boolean": "`true`, `false`", "null": "`null`"}.get(schema["type"]) or _KINDS[schema["type"]]


if __name__ == "__main__":
    PAGE.write_text(page())
