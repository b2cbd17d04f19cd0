"""Which shape an example has, and which of its columns plays each part."""

import difflib
import math
import re
import shlex
from functools import lru_cache
from typing import Any

from launcher.data.guessing import Rows, likely_columns
from launcher.recipe.schema import Source

# For each shape, its parts and the names that they go by. A part that ends in ? may be absent.
_SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "tokens": {"input_ids": (), "labels?": (), "attention_mask?": ()},
    "messages": {
        "messages": ("conversations", "conversation"),
        "system?": ("system_prompt",),
        "tools?": ("functions",),
    },
    "alpaca": {
        "instruction": (),
        "output": ("response", "completion", "answer"),
        "input?": ("context",),
        "history?": (),
        "system?": ("system_prompt",),
    },
    "prompt_completion": {
        "prompt": ("question", "input"),
        "completion": ("response", "answer", "output"),
        "context?": ("input",),
        "system?": ("system_prompt",),
        "tools?": (),
    },
    "text": {"text": ()},
    "preference": {
        "chosen": ("chosen_response", "chosen_messages", "preferred_output"),
        "rejected": ("rejected_response", "rejected_messages", "non_preferred_output"),
        "prompt?": ("question", "instruction", "conversations", "conversation", "messages"),
        "context?": ("input",),
        "history?": (),
        "system?": ("system_prompt",),
        "tools?": ("functions",),
    },
    "preference_tokens": dict.fromkeys(
        ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels"), ()
    ),
}
# Both go by data.format=preference.
PAIR_SHAPES = ("preference", "preference_tokens")
# Where only the rejected reply is named so, as in ms-swift's layout, the chosen one is in one of these.
_UNMARKED_CHOSEN = ("response", "completion", "answer", "output", "messages", "conversations", "conversation")
# A name in braces, in a text that is made of several columns. Double braces stand for the braces themselves.
TEMPLATE_NAME = re.compile(r"\{(?P<escaped>\{[^{}]*\})\}|\{(?P<name>[^{}]+)\}")
_LIKE_A_COLUMN = re.compile(r"[^\W\d][\w -]*")
_KNOWN = {name.rstrip("?") for parts in _SHAPES.values() for part, others in parts.items() for name in (part, *others)}


class MissingColumns(ValueError):
    """An example lacks parts that other columns may hold. What to suggest depends on what is in those."""

    def __init__(self, problem: str, parts: list[str], free: list[str]) -> None:
        super().__init__(problem)
        self._parts, self._free = parts, free

    def explain(self, rows: Rows) -> str:
        likely = likely_columns(rows, self._free, self._parts or ["prompt", "completion"])
        if self._parts:
            return f"{self} If another holds it, add {_overrides(self._parts, likely)}"
        if len(likely) == 2:
            return f"{self} For questions and replies, add {_overrides(list(likely), likely)}"
        text = _overrides(["text"], likely_columns(rows, self._free, ["text"]))
        return (
            f"{self} For plain text add {text}, or for questions and replies {_overrides(['prompt', 'completion'], {})}"
        )


def _overrides(parts: list[str], columns: dict[str, str]) -> str:
    return " ".join(
        shlex.quote(f"data.columns.{part}={columns[part]}") if part in columns else f"data.columns.{part}=<column>"
        for part in parts
    )


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def template_names(template: str) -> list[str]:
    """List what has to be a column. Anything else in braces, such as JSON, is text unless a column has that name."""
    names = (match["name"] or "" for match in TEMPLATE_NAME.finditer(template))
    return [name for name in names if _LIKE_A_COLUMN.fullmatch(name)]


def header_score(source: Source, names: list[str]) -> float:
    """Score a line as a header: by how many cells are known names, and above all if they make a whole shape."""
    mapped: dict[Any, str] = source.columns
    plain = set(map(plain_name, names))
    templates = {
        text: {plain_name(match["name"] or "") for match in TEMPLATE_NAME.finditer(text)} for text in mapped.values()
    }
    present = (*names, *(text for text, used in templates.items() if used & plain))
    if any(not _missing(shape, _assign(shape, present, mapped)) for shape in _SHAPES):
        return math.inf
    return len(plain & _KNOWN.union(map(plain_name, mapped.values()), *templates.values()) - {""})


@lru_cache(maxsize=256)
def find_shape(present: tuple[str, ...], asked: str, mapped: tuple[tuple[str, str], ...]) -> tuple[str, dict[str, str]]:
    """Find the shape, and each part's column. `mapped` is data.columns. A ValueError lacks only the place."""
    listed = f"Its columns are {', '.join(f'{name!r:.40}' for name in present[:30]) or 'none'}."
    for part, column in mapped:
        is_needed = any(part in parts for parts in _SHAPES.values())
        if is_needed and not _named(present, (plain_name(column),)):
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(column, present, 1))
            raise ValueError(f"has no value for {column!r}, which data.columns.{part} names. {listed}{hint}")
    shapes = [shape for shape in _SHAPES if asked in ("auto", shape.removesuffix("_tokens"))]
    candidates = {shape: _assign(shape, present, dict(mapped)) for shape in shapes}
    whole = {shape: found for shape, found in candidates.items() if not _missing(shape, found)}
    # Some data sets have a pair's chosen reply in `messages` too. Token ids outrank the text that they were made of.
    whole = {shape: whole[shape] for shape in whole if shape not in PAIR_SHAPES} or dict(list(whole.items())[-1:])
    if "alpaca" in whole and list(map(plain_name, whole.get("prompt_completion", {}).get("prompt", []))) == ["input"]:
        del whole["prompt_completion"]
    # A shape that uses the columns which the user has named is the one meant.
    whole = {shape: found for shape, found in whole.items() if found.keys() & dict(mapped).keys() - {"system"}} or whole
    if len(whole) > 1:
        raise ValueError(f"could be read in several ways. {listed} Choose with data.format={'|'.join(whole)}")
    if not whole:
        raise ValueError(_no_pair(present, listed)) if asked == "preference" else _no_shape(candidates, present, listed)
    ((shape, found),) = whole.items()
    for part, columns in found.items():
        if len(columns) > 1:
            choices = " or ".join(shlex.quote(f"data.columns.{part}={column}") for column in columns)
            raise ValueError(f"has several columns that could be the {part}. {listed} Choose with {choices}")
    return shape, {part: columns[0] for part, columns in found.items()}


def _prompt_names(mapped: dict[Any, str]) -> tuple[str, ...]:
    own = [plain_name(mapped[part]) for part in ("messages", "prompt", "instruction", "text") if part in mapped]
    return (*own, "messages", "conversations", "conversation", "prompt", "question", "instruction", "input", "text")


def names_a_prompt(names: list[str], mapped: dict[Any, str]) -> bool:
    """Say whether some names are those of a table of prompts: the run's own, or usual ones."""
    in_templates = [plain_name(name) for template in mapped.values() for name in template_names(template)]
    return bool(_named(tuple(names), (*_prompt_names(mapped), *in_templates)))


def prompt_column(present: tuple[str, ...], mapped: dict[Any, str]) -> str | None:
    """Find the column of prompts in a row that need have no reply: by a run's own name for it, or by a usual one."""
    found = next((columns for name in _prompt_names(mapped) if (columns := _named(present, (name,)))), present)
    return found[0] if len(found) == 1 else None


def _named(present: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [column for column in present if plain_name(column) in names]


def _assign(shape: str, present: tuple[str, ...], mapped: dict[str, str]) -> dict[str, list[str]]:
    """Find the columns that could be each part of a shape. A part's own name outranks its others."""
    free = tuple(column for column in present if plain_name(column) not in map(plain_name, mapped.values()))
    found = {}
    for written, others in _SHAPES[shape].items():
        part = written.rstrip("?")
        if part in mapped:
            columns = [column for column in present if column == mapped[part]] or _named(
                present, (plain_name(mapped[part]),)
            )
        else:
            columns = _named(free, (part,)) or _named(free, others)
            free = tuple(column for column in free if column not in columns)
        if columns:
            found[part] = columns
    if shape == "preference" and "rejected" in found and "chosen" not in found:
        _find_unmarked_chosen(found, present)
    return found


def _find_unmarked_chosen(found: dict[str, list[str]], present: tuple[str, ...]) -> None:
    if chosen := next(filter(None, (_named(present, (name,)) for name in _UNMARKED_CHOSEN)), None):
        found["chosen"] = chosen
        if found.get("prompt") == chosen:
            del found["prompt"]
        elif "prompt" not in found and (query := _named(present, ("query",))):
            found["prompt"] = query


def _missing(shape: str, found: dict[str, list[str]]) -> list[str]:
    return [part for part in _SHAPES[shape] if not part.endswith("?") and part not in found]


def _no_pair(present: tuple[str, ...], listed: str) -> str:
    is_single = any(not _missing(shape, _assign(shape, present, {})) for shape in _SHAPES)
    tokens = _assign("preference_tokens", present, {})
    if tokens:
        return f"has no value for {' or '.join(_missing('preference_tokens', tokens))}. {listed} A pair needs all four"
    missing = _missing("preference", _assign("preference", present, {}))
    overrides = " ".join(f"data.columns.{part}=<column>" for part in missing)
    has_verdict = _named(present, ("label", "desirable"))
    other = "For single examples such as this, add objective=sft. " if is_single and not has_verdict else ""
    return f"is no pair of a chosen and a rejected reply. {listed} {other}If other columns hold them, add {overrides}"


def _no_shape(candidates: dict[str, dict[str, list[str]]], present: tuple[str, ...], listed: str) -> MissingColumns:
    for shape, found in sorted(candidates.items(), key=lambda pair: (-len(pair[1]), pair[0] == "alpaca")):
        missing = _missing(shape, found)
        if len(candidates) == 1 or len(missing) < len(_missing(shape, {})):
            free = [column for column in present if not any(column in taken for taken in found.values())]
            return MissingColumns(f"has no value for {' or '.join(missing)}. {listed}", missing, free)
    return MissingColumns(f"has no column that is known. {listed}", [], list(present))
