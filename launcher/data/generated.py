"""Reading the rows that `shardfit generate --to` wrote, so that one model's replies can be another's training data."""

from contextlib import suppress
from typing import Any

from launcher.data.columns import plain_name, prompt_column
from launcher.data.messages import are_turns, parse_messages
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.schema import Source

# The columns that training reads as a row's reply, unless `data.columns` names another.
REPLY_NAMES = ("completion", "output", "response", "answer")


def is_generated(record: Record, source: Source) -> bool:
    """Return whether `generate` wrote a row. To train on replies that were cut off, the user ignores `is_cut`."""
    return "reply" in record.fields and ("is_cut" in record.fields or "is_cut" in source.ignore_columns)


def with_generated_reply(record: Record, source: Source) -> Source:
    """Return `source`, with `data.columns` completed so that a generated row's `reply` answers its prompt.

    Raises BadInput if the row also has the reply that it came with, and `data.columns` does not choose between them.
    """
    mapped: dict[Any, str] = source.columns
    named = mapped.get("completion") or mapped.get("output")
    is_read_otherwise = source.format in ("messages", "text", "tokens") or mapped.keys() & {"messages", "text"}
    if not is_generated(record, source) or named not in (None, "reply") or is_read_otherwise:
        return source
    filled = {name: value for name, value in record.fields.items() if value is not None}
    asking = prompt_column(tuple(filled), mapped)
    is_alpaca = "instruction" in mapped or (plain_name(asking or "") == "instruction" and "prompt" not in mapped)
    if is_alpaca and "completion" not in mapped:
        prompt_part, reply_part = "instruction", "output"
    else:
        prompt_part, reply_part = "prompt", "completion"
    answered = [name for name, value in filled.items() if plain_name(name) in REPLY_NAMES and value != ""]
    if asking and _ends_with_a_reply(filled[asking]):
        answered.append(asking)
    if answered and not named:
        raise BadInput(
            f"{record.place} has a generated reply, and another in {answered[0]}. To use the generated one, add "
            f"data.columns.{reply_part}=reply. For the other, add data.ignore_columns=reply."
        )
    found = {reply_part: "reply"} | ({prompt_part: asking} if asking else {})
    return source.model_copy(update={"columns": found | mapped})


def _ends_with_a_reply(prompt: Any) -> bool:
    with suppress(ValueError):
        return are_turns(prompt) and parse_messages(prompt, "")[-1]["role"] == "assistant"
    return False
