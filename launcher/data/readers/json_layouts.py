"""Finding the rows in a JSON file that is one object: a table from pandas or datasets, or a list under one key."""

import math
from typing import Any

from launcher.data.readers.record import Score


def rows_within(whole: dict[str, Any], score: Score) -> list[Any] | None:
    """Return the rows of data inside a JSON object, `whole`, or None if the object is itself a single row."""
    values = list(whole.values())
    if values and all(isinstance(value, dict) for value in values):
        # The object may be a table stored row by row: {row index: {column: value}}.
        if score(list(values[0])) == math.inf or all(key.isdigit() for key in whole):
            return values
        # The object may be a table stored column by column: {column: {row index: value}}.
        if all(value.keys() == values[0].keys() for value in values):
            return [{name: column[index] for name, column in whole.items()} for index in values[0]]
    # The object may be a table in pandas' "split" layout: {"columns": [names], "data": [[values]]}.
    if _are_lists(whole.get("columns"), whole.get("data")) and _are_lists(*whole["data"]):
        if all(len(row) == len(whole["columns"]) for row in whole["data"]):
            return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
        return None
    # The object may be a table with a list for each column: {column: [values]}.
    is_table = _are_lists(*values) and len({len(value) for value in values}) == 1
    if is_table and any(value and isinstance(value[0], str | list) for value in values):
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    # The object may hold the list of rows under one of its keys: {"any key": [rows], ...}.
    lists = [value for value in values if _holds_examples(value, score)]
    return lists[0] if len(lists) == 1 and (len(whole) == 1 or score(list(whole)) < math.inf) else None


def _are_lists(*values: Any) -> bool:
    return all(isinstance(value, list) for value in values)


def _holds_examples(value: Any, score: Score) -> bool:
    """Return whether a JSON value is a list of rows: a list of objects that are not the turns of a conversation."""
    is_objects = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_objects and (score(list(value[0])) == math.inf or not value[0].keys() & {"role", "from"})
