"""Prompts: from a file, and as the tokens that a run's model was trained to go on from."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from launcher.data.chat.rendering import Rendering
from launcher.data.chat.system_prompt import with_system_prompt
from launcher.data.chat.template import ChatTemplate
from launcher.data.columns import prompt_column
from launcher.data.examples import Conversation
from launcher.data.messages import Message, are_turns, as_text, parse_messages
from launcher.data.readers import Reader
from launcher.data.readers.record import check_decoded, kind_of, open_text
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection, Source

# A user's words, or the turns so far.
Prompt = str | list[Message]
MAX_PROMPTS = 100_000
_OF_ROWS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods")


def read_prompts(file: Path, data: DataSection) -> list[Prompt]:
    """Read a prompt from each line of a text file, or from each row of a table or of JSON."""
    try:
        found = _from_rows(file, data) if kind_of(file) in _OF_ROWS else _from_lines(file)
        prompts = list(itertools.islice(filter(None, found), MAX_PROMPTS + 1))
    except (OSError, EOFError) as error:
        raise BadInput(f"cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise BadInput(f"{file} should hold from 1 to {MAX_PROMPTS:,} prompts.")
    return prompts


def _from_lines(file: Path) -> Iterator[Prompt]:
    with open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if "\0" in line:
                raise BadInput(f"{file} is not text. Save it as UTF-8, with a prompt on each line.")
            yield check_decoded(line, file, number).lstrip("\ufeff").strip()


def _from_rows(file: Path, data: DataSection) -> Iterator[Prompt]:
    columns = data.sources(data.path)[0].columns if data.path else {}
    for _, record in Reader([Source(path=str(file.absolute()), format="auto", columns=columns, split="train")]):
        column = prompt_column(tuple(record.fields), columns)
        if column is None:
            listed = ", ".join(f"{name!r:.40}" for name in record.fields)
            raise BadInput(f"{record.place} has no column of prompts, only {listed}. Name that column `prompt`.")
        try:
            yield _as_prompt(record.fields[column], column)
        except ValueError as error:
            raise BadInput(f"{record.place}: {error}.") from None


def checked_prompts(given: Iterable[Any]) -> list[Prompt]:
    try:
        return [one if isinstance(one, str) else _as_prompt(one, f"prompts[{at}]") for at, one in enumerate(given)]
    except ValueError as error:
        raise BadInput(f"{error}.") from None


def _as_prompt(value: Any, field: str) -> Prompt:
    """Read words or turns. A conversation's last reply is left for the model to give."""
    if not are_turns(value):
        return text if (text := as_text(value, field)).strip() else ""
    messages = parse_messages(value, field)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        del call["written"]
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


class PromptEncoder:
    """Puts prompts through the run's chat template, or with `is_raw` leaves them as text to continue."""

    def __init__(self, tokenizer: Any, data: DataSection, is_raw: bool, system: str | None) -> None:
        self.tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, data)
        self._is_raw, self._system = is_raw, data.system_prompt if system is None else system

    def encode(self, prompt: Prompt, tools: list[Any] | None = None) -> list[int]:
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise BadInput("a prompt is empty.")
        try:
            if isinstance(prompt, str):
                prompt = as_text(prompt, "a prompt")
                if self._is_raw:
                    return list(self.tokenizer(prompt, verbose=False)["input_ids"])
                prompt = [{"role": "user", "content": prompt}]
            conversation = with_system_prompt(Conversation(prompt, tools, []), self._system)
            text = Rendering.of(self._template, conversation, set()).asking()
        except ValueError as error:
            raise BadInput(f"{error}.") from None
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
