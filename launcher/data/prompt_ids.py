"""Reading a prompt that a row gives as token ids."""

from typing import Any

from launcher.data.columns import plain_name
from launcher.data.examples import NO_TARGET, Tokens, parse_shape
from launcher.data.images.columns import image_columns
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.schema import Source


def prompt_ids_in(record: Record, source: Source, vocabulary: int = 2**31) -> list[int] | None:
    """Return the ids in a row's `prompt_ids` or `input_ids`, or None if the row gives its prompt otherwise.

    If `input_ids` comes with `labels`, the prompt ends before the first target. Labels that mask nothing, as a
    tokenizer's copy of the ids, mark no prompt, so all the ids are the prompt.
    """
    if source.format not in ("auto", "tokens") or source.columns.keys() & {"prompt", "instruction", "messages"}:
        return None
    filled = {plain_name(name): name for name, value in record.fields.items() if value is not None}

    mapped: dict[Any, str] = source.columns

    def column_of(part: str) -> str | None:
        return filled.get(plain_name(mapped.get(part, part)))

    if "prompt_ids" in filled and "input_ids" not in source.columns:
        columns = {"input_ids": filled["prompt_ids"]}
    else:
        columns = {part: name for part in ("input_ids", "labels", "attention_mask") if (name := column_of(part))}
    if "input_ids" not in columns:
        return None
    columns |= {f"images_{number}": name for number, name in enumerate(image_columns(record, source))}
    try:
        tokens = parse_shape(record, source, "tokens", columns, vocabulary)
    except BadInput as error:
        raise BadInput(str(error).replace(": input_ids ", f": {columns['input_ids']} ")) from None
    assert isinstance(tokens, Tokens)
    if NO_TARGET not in (tokens.labels or ())[1:]:
        return list(tokens.input_ids)
    first_target = next((at for at, label in enumerate(tokens.labels or ()) if at and label != NO_TARGET), None)
    return list(tokens.input_ids[:first_target])
