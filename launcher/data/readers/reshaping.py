"""Applying `data.drop_rows`, `data.ignore_columns` and the templates in `data.columns` to each row."""

import difflib
import json
import re
from dataclasses import replace
from typing import Any

from launcher.data.columns import TEMPLATE_NAME, plain_name, template_names
from launcher.data.messages import as_text
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.schema import Source


def plain_value(value: Any) -> str:
    """Convert a value to a string that is the same whichever file format the value was read from.

    For example, JSON's `true` and CSV's "TRUE" both become "true", and 1 and "1.0" both become "1".
    """
    return re.sub(r"^(-?\d+)\.0*$", r"\1", str(value).strip().casefold())


class Reshaper:
    """Applies one source's `drop_rows`, `ignore_columns` and column templates to its rows, and counts dropped rows."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ignored = set(map(plain_name, source.ignore_columns))
        self._unwanted = {plain_name(name): values for name, values in source.drop_rows.items()}
        self._templates = [written for written in source.columns.values() if TEMPLATE_NAME.search(written)]
        self._mapped = set(map(plain_name, source.columns.values()))
        self._has_filled_a_template = False
        self.columns_seen: dict[str, str] = {}
        self.dropped = 0

    def apply(self, record: Record) -> Record | None:
        """Return the row with ignored columns removed and templates filled in, or None if `drop_rows` drops it."""
        if not (self._ignored or self._unwanted or self._templates):
            return record
        columns = {plain_name(name): name for name in record.fields}
        self.columns_seen |= columns
        if any(self._is_unwanted(record, columns, name) for name in self._unwanted.keys() & columns.keys()):
            self.dropped += 1
            return None
        filled, used = {}, set()
        for template in self._templates:
            placeholders = {plain_name(match["name"]) for match in TEMPLATE_NAME.finditer(template) if match["name"]}
            names = columns.keys() & placeholders
            if names and template not in record.fields:
                filled[template] = self._filled(template, record, columns)
                used |= names
                self._has_filled_a_template = True
        # Remove the columns that a `data.columns` template has used. For example, after "{question} {context}" has
        # become the prompt, the `context` column must not be appended to the prompt a second time.
        left_out = self._ignored | (used - self._mapped)
        kept = {name: value for name, value in record.fields.items() if plain_name(name) not in left_out}
        return replace(record, fields=kept | filled)

    def check_templates(self) -> None:
        """Raise BadInput if a `data.columns` template names a column that no row had. Call this after the last row."""
        if not self._has_filled_a_template:
            return
        for template in self._templates:
            for name in template_names(template):
                if plain_name(name) not in self.columns_seen:
                    near = difflib.get_close_matches(name, self.columns_seen.values(), 1)
                    hint = f"Did you mean {near[0]!r}?" if near else f"For the text itself, write {{{{{name}}}}}."
                    raise BadInput(f"data.columns names {{{name}}}, and {self._source.path} has no such column. {hint}")

    def _is_unwanted(self, record: Record, columns: dict[str, str], name: str) -> bool:
        value = plain_value(record.fields[columns[name]])
        for unwanted in self._unwanted[name]:
            other = TEMPLATE_NAME.fullmatch(unwanted)
            if other and other["name"] and plain_name(other["name"]) in columns:
                unwanted = record.fields[columns[plain_name(other["name"])]]
            if value == plain_value(unwanted):
                return True
        return False

    def _filled(self, template: str, record: Record, columns: dict[str, str]) -> str:
        """Fill the placeholders of a `data.columns` template with the row's values.

        If all of those values are empty, return an empty string.
        """
        values = []

        def substitute(match: re.Match[str]) -> str:
            if match["escaped"]:
                return match["escaped"]
            column = columns.get(plain_name(match["name"]))
            if column is None and not template_names(match[0]):
                return match[0]
            values.append(_text(record.fields[column] if column else None, column))
            return values[-1]

        try:
            text = TEMPLATE_NAME.sub(substitute, template)
        except ValueError as error:
            raise BadInput(f"{record.place}: {error}.") from None
        return text if any(value.strip() for value in values) else ""


def _text(value: Any, column: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, str(column)) if isinstance(value, str | int | float) else str(value)
