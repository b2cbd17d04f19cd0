"""Recognising a row's format from its column names.

A *shape* is a data format, such as `alpaca` or `messages`. Its *parts* are the roles that columns play in it, such as
`instruction` and `output`. A column is matched to a part by `data.columns`, by the part's name, or by a common alias.
"""

import difflib
import itertools
import math
import re
import shlex
from functools import lru_cache
from typing import Any

from launcher.data.guessing import Rows, likely_columns
from launcher.recipe.schema import Source

# Maps each data format (shape) to its fields (parts), and each field to the other column names that it is known by. A
# field whose name ends in ? is optional.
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
# The two formats for preference pairs: as text and as token ids. `data.format=preference` accepts either.
PAIR_SHAPES = ("preference", "preference_tokens")
# ms-swift's preference data has a `rejected_response` column, but no column named `chosen`. The chosen reply is read
# from one of these columns. If a row has several, the one listed first is used.
_UNMARKED_CHOSEN = ("response", "completion", "answer", "output", "messages", "conversations", "conversation")
# The names of a column that holds a row's images, in any format. If a row has several, the one listed first is used.
IMAGE_COLUMNS = (
    "images", "image", "imgs", "img", "image_paths", "image_path", "image_files", "image_file", "image_urls",
    "image_url",
)  # fmt: skip
# Matches the names of the columns in which an image folder's metadata.csv lists its files.
FILE_NAME_COLUMN = re.compile(r"(.+_)?file_names?")
# A placeholder in a `data.columns` template, such as {Subject}. Double braces stand for literal braces.
TEMPLATE_NAME = re.compile(r"\{(?P<escaped>\{[^{}]*\})\}|\{(?P<name>[^{}]+)\}")
# These two match the normalised names of columns that hold a question or a reply, such as `user_query` and `answers`.
QUESTION_COLUMN = re.compile(r"(.+_)?(question|prompt|query|instruction|problem|input)s?(_text|_?\d+)?")
REPLY_COLUMN = re.compile(r"(.+_)?(answer|response|reply|completion|output|solution)s?(_text|_?\d+)?")
# Where a row that has no reply to train on may keep its right answer. The first group that has a column is used.
ANSWER_COLUMNS = (
    ("completion",),
    ("answer", "response", "output"),
    ("answers", "final_answer", "expected", "expected_answer", "expected_output", "ground_truth", "reference"),
    ("solution",),
    ("target", "label"),
)
_LIKE_A_COLUMN = re.compile(r"[^\W\d][\w -]*")
_KNOWN = {name.rstrip("?") for parts in _SHAPES.values() for part, others in parts.items() for name in (part, *others)}

# Maps each field of a data format, such as `prompt`, to the row's columns that could hold that field.
_Assignment = dict[str, list[str]]


class MissingColumns(ValueError):
    """The error for a row that lacks a required field. `explain` suggests unused columns that may hold the field."""

    def __init__(self, problem: str, parts: list[str], free: list[str]) -> None:
        super().__init__(problem)
        self._parts = parts
        self._free = free

    def explain(self, rows: Rows) -> str:
        """Return the error message, followed by suggested `data.columns` overrides, guessed from the sample `rows`."""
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
    """Normalise a column name, so that case, spaces and hyphens do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def template_names(template: str) -> list[str]:
    """List the column names in a `data.columns` template, such as "{Subject}: {Body}".

    Text in braces that does not look like a column name, such as JSON, is ignored.
    """
    names = (match["name"] or "" for match in TEMPLATE_NAME.finditer(template))
    return [name for name in names if _LIKE_A_COLUMN.fullmatch(name)]


def header_score(source: Source, names: list[str]) -> float:
    """Score how likely the cells `names` are to be a table's header.

    The score is infinity if the cells name all the required columns of any one data format. Otherwise it is the number
    of cells that are a field's name (`prompt`), an alias (`question`) or a column named in `data.columns`.
    """
    mapped: dict[Any, str] = source.columns
    plain = set(map(plain_name, names))
    placeholders = {
        text: {plain_name(match["name"] or "") for match in TEMPLATE_NAME.finditer(text)} for text in mapped.values()
    }
    # `data.columns` may build a field from a template such as "{Subject}: {Body}". If `names` has `Subject` or `Body`,
    # that field should count as present. `_assign` looks for a column whose name is the template's text, so add that
    # text to the column names.
    present = (*names, *(template for template, used in placeholders.items() if used & plain))
    if any(not _missing(shape, _assign(shape, present, mapped)) for shape in _SHAPES):
        return math.inf
    has_images = "images" in mapped or any(name in IMAGE_COLUMNS or FILE_NAME_COLUMN.fullmatch(name) for name in plain)
    if has_images and reply_to_images(present, "auto", mapped):
        return math.inf
    known = _KNOWN.union(map(plain_name, mapped.values()), *placeholders.values()) - {""}
    return len(plain & known)


@lru_cache(maxsize=256)
def find_shape(present: tuple[str, ...], asked: str, mapped: tuple[tuple[str, str], ...]) -> tuple[str, dict[str, str]]:
    """Detect a row's data format from its columns, `present`. Return the format and the column of each field.

    `asked` is `data.format`, and `mapped` holds the items of `data.columns`. Raises ValueError if no format fits or if
    the row is ambiguous. The caller puts the row's file and line in front of the error's text.
    """
    user_columns = dict(mapped)
    _check_columns_exist(user_columns, present)
    shapes = [shape for shape in _SHAPES if asked in ("auto", shape.removesuffix("_tokens"))]
    candidates = {shape: _assign(shape, present, user_columns) for shape in shapes}
    complete = {shape: parts for shape, parts in candidates.items() if not _missing(shape, parts)}
    if not complete and asked == "preference":
        raise ValueError(_no_pair(present))
    if not complete:
        raise _no_shape(candidates, present)

    likeliest = _likeliest_shapes(complete, user_columns)
    if len(likeliest) > 1:
        formats = "|".join(likeliest)
        raise ValueError(f"could be read in several ways. {_listed(present)} Choose with data.format={formats}")
    shape = likeliest[0]
    for part, columns in complete[shape].items():
        if len(columns) > 1:
            choices = " or ".join(shlex.quote(f"data.columns.{part}={column}") for column in columns)
            raise ValueError(f"has several columns that could be the {part}. {_listed(present)} Choose with {choices}")
    return shape, {part: columns[0] for part, columns in complete[shape].items()}


def reply_to_images(present: tuple[str, ...], asked: str, mapped: dict[Any, str]) -> tuple[str, dict[str, str]] | None:
    """Detect the format of a row that has a reply or a caption but no prompt column, so its images are the prompt.

    Returns the format and the column of each field, as `find_shape` does, or None if the row is not of that kind.
    """
    for shape, reply in (("prompt_completion", "completion"), ("alpaca", "output"), ("text", "text")):
        assignment = _assign(shape, present, {"text": "caption"} | mapped if shape == "text" else mapped)
        is_clear = all(len(columns) == 1 for columns in assignment.values())
        if asked in ("auto", shape) and reply in assignment and is_clear:
            return shape, {part: columns[0] for part, columns in assignment.items()}
    return None


def question_with_caption(present: tuple[str, ...], caption: str, mapped: dict[Any, str]) -> dict[str, str] | None:
    """Return the `prompt_completion` columns of a row with images whose column `caption` answers a question.

    Returns None if the row has no question, or if another reading is as likely.
    """
    assignment = _assign("prompt_completion", present, mapped | {"completion": caption})
    if "prompt" not in assignment or any(len(columns) > 1 for columns in assignment.values()):
        return None
    parts = {part: columns[0] for part, columns in assignment.items()}
    # A `prompt` beside a `caption` is often the text from which the image was generated.
    if (plain_name(parts["prompt"]), plain_name(caption)) == ("prompt", "caption"):
        return None
    others = [plain_name(name) for name in present if name not in parts.values()]
    has_another_reply = any(REPLY_COLUMN.fullmatch(name) or name in ("caption", "label", "target") for name in others)
    return None if has_another_reply else parts


def _check_columns_exist(user_columns: dict[str, str], present: tuple[str, ...]) -> None:
    """Raise ValueError if `data.columns` maps a required field to a column that the row does not have."""
    for part, column in user_columns.items():
        is_required = any(part in parts for parts in _SHAPES.values())
        if is_required and not _named(present, (plain_name(column),)):
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(column, present, 1))
            raise ValueError(f"has no value for {column!r}, which data.columns.{part} names. {_listed(present)}{hint}")


def _likeliest_shapes(complete: dict[str, _Assignment], user_columns: dict[str, str]) -> list[str]:
    """Return the likeliest of the data formats that a row fits. If several are returned, the row is ambiguous."""
    # A row with the columns `chosen`, `rejected` and `messages` fits both the `preference` format and the `messages`
    # format. In such a case, prefer the format that is not for preference pairs.
    shapes = [shape for shape in complete if shape not in PAIR_SHAPES]
    if not shapes:
        # If a row holds a preference pair both as token ids and as text, use the token ids.
        return ["preference_tokens" if "preference_tokens" in complete else "preference"]
    # A row with `instruction`, `input` and `output` fits both `alpaca` and `prompt_completion`, because `input` is an
    # alias of `prompt`. Read such a row as `alpaca`.
    prompts = complete.get("prompt_completion", {}).get("prompt", [])
    if "alpaca" in shapes and list(map(plain_name, prompts)) == ["input"]:
        shapes.remove("prompt_completion")
    # If the user mapped a field in `data.columns`, such as `instruction`, prefer the formats that have that field. A
    # mapping for `system` does not help to choose, because most formats have that field.
    named_parts = user_columns.keys() - {"system"}
    return [shape for shape in shapes if complete[shape].keys() & named_parts] or shapes


def _listed(present: tuple[str, ...]) -> str:
    return f"Its columns are {', '.join(f'{name!r:.40}' for name in present[:30]) or 'none'}."


def _prompt_names(mapped: dict[Any, str]) -> tuple[str, ...]:
    """List the possible names of the prompt column: the names set in `data.columns`, then the common names."""
    named = [plain_name(mapped[part]) for part in ("messages", "prompt", "instruction", "text") if part in mapped]
    return (*named, "messages", "conversations", "conversation", "prompt", "question", "instruction", "input", "text")


def names_a_prompt(names: list[str], mapped: dict[Any, str]) -> bool:
    """Return whether any of the column names in `names` could be the prompt column.

    A name counts if it is a common name for a prompt, such as `question`. It also counts if `data.columns` (`mapped`)
    names it as the prompt column or uses it in a template.
    """
    in_templates = [plain_name(name) for template in mapped.values() for name in template_names(template)]
    return bool(_named(tuple(names), (*_prompt_names(mapped), *in_templates)))


def prompt_column(present: tuple[str, ...], mapped: dict[Any, str]) -> str | None:
    """Return the name of a row's prompt column, or None if that is unclear. The row need not have a reply column."""
    for name in _prompt_names(mapped):
        if columns := _named(present, (name,)):
            return columns[0] if len(columns) == 1 else None
    # A row's only column is its prompt, unless it is what remains of a row that has lost its prompt.
    others = {*itertools.chain(*ANSWER_COLUMNS), "id", *(plain_name(mapped[part]) for part in mapped if part != "text")}
    return present[0] if len(present) == 1 and plain_name(present[0]) not in others else None


def _named(present: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [column for column in present if plain_name(column) in names]


def _assign(shape: str, present: tuple[str, ...], mapped: dict[str, str]) -> _Assignment:
    """Match a row's columns to the fields of the data format `shape`.

    A column that `data.columns` names takes priority, then a column with the field's own name, then one with an alias.
    """
    free = tuple(column for column in present if plain_name(column) not in map(plain_name, mapped.values()))
    assignment = {}
    for written, aliases in _SHAPES[shape].items():
        part = written.rstrip("?")
        if part in mapped:
            exact = [column for column in present if column == mapped[part]]
            columns = exact or _named(present, (plain_name(mapped[part]),))
        else:
            columns = _named(free, (part,)) or _named(free, aliases)
            free = tuple(column for column in free if column not in columns)
        if columns:
            assignment[part] = columns
    if shape == "preference" and "rejected" in assignment and "chosen" not in assignment:
        _assign_unmarked_chosen(assignment, present)
    return assignment


def _assign_unmarked_chosen(assignment: _Assignment, present: tuple[str, ...]) -> None:
    """Find the column that holds the chosen reply in ms-swift's preference data, and add it to `assignment`.

    Such data has no `chosen` column. It keeps the chosen reply in an ordinary column, such as `response`.
    """
    chosen = next(filter(None, (_named(present, (name,)) for name in _UNMARKED_CHOSEN)), None)
    if not chosen:
        return
    assignment["chosen"] = chosen
    if assignment.get("prompt") == chosen:
        del assignment["prompt"]
    elif "prompt" not in assignment and (query := _named(present, ("query",))):
        assignment["prompt"] = query


def _missing(shape: str, assignment: _Assignment) -> list[str]:
    """List the required fields of the data format `shape` for which `assignment` has no column."""
    return [part for part in _SHAPES[shape] if not part.endswith("?") and part not in assignment]


def _no_pair(present: tuple[str, ...]) -> str:
    """Return an error message that says why a row with these columns is not a preference pair, and how to fix it."""
    listed = _listed(present)
    tokens = _assign("preference_tokens", present, {})
    if tokens:
        return f"has no value for {' or '.join(_missing('preference_tokens', tokens))}. {listed} A pair needs all four"
    missing = _missing("preference", _assign("preference", present, {}))
    overrides = " ".join(f"data.columns.{part}=<column>" for part in missing)
    is_single = any(not _missing(shape, _assign(shape, present, {})) for shape in _SHAPES)
    has_verdict = _named(present, ("label", "desirable", "kto_tag"))
    objective = "kto" if has_verdict else "sft"
    advice = f"For single examples such as this, add objective={objective}. " if is_single else ""
    return f"is no pair of a chosen and a rejected reply. {listed} {advice}If other columns hold them, add {overrides}"


def _no_shape(candidates: dict[str, _Assignment], present: tuple[str, ...]) -> MissingColumns:
    """Return the error for a row that fits no data format. The error names the fields that the closest format lacks."""
    closest_first = sorted(candidates, key=lambda shape: (-len(candidates[shape]), shape == "alpaca"))
    for shape in closest_first:
        missing = _missing(shape, candidates[shape])
        has_a_required_part = len(missing) < len(_missing(shape, {}))
        if len(candidates) == 1 or has_a_required_part:
            free = [column for column in present if not any(column in taken for taken in candidates[shape].values())]
            return MissingColumns(f"has no value for {' or '.join(missing)}. {_listed(present)}", missing, free)
    return MissingColumns(f"has no column that is known. {_listed(present)}", [], list(present))
