"""Prompts: from a file, and as the tokens that a run's model was trained to go on from."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.data.chat.rendering import Rendering
from launcher.data.chat.system_prompt import with_system_prompt
from launcher.data.chat.template import ChatTemplate
from launcher.data.columns import prompt_column
from launcher.data.examples import Conversation, Pair, parse_example
from launcher.data.messages import Message, are_turns, as_text, parse_messages
from launcher.data.readers import Reader
from launcher.data.readers.record import Record, check_decoded, kind_of, open_text
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection, Source
from launcher.units import counted

log = logging.getLogger(__name__)

# A user's words, or the turns so far with their tools.
Prompt = str | Conversation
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
    columns, empty = data.sources(data.path)[0].columns if data.path else {}, []
    for source, record in Reader([Source(path=str(file.absolute()), format="auto", columns=columns, split="train")]):
        prompt = _as_in_training(record, source) or _from_one_column(record, columns)
        empty += [] if prompt else [record.place]
        yield prompt
    if empty:
        log.warning("%s left out for having no prompt; the first is %s.", counted(len(empty), "row"), empty[0])


def _as_in_training(record: Record, source: Source) -> Prompt | None:
    """Read a row that would be a conversation, given a reply: with its context, system prompt, history and tools."""
    for columns in (source.columns, {}):
        reply = columns.get("completion") or columns.get("output") or "output"
        for fields in (record.fields, record.fields | {reply: "A reply."}):
            with suppress(BadInput):
                example = parse_example(
                    replace(record, fields=fields), source.model_copy(update={"columns": columns}), 0
                )
                example = example.chosen if isinstance(example, Pair) else example
                if isinstance(example, Conversation):
                    return before_the_reply(example)
    return None


def _from_one_column(record: Record, columns: dict[Any, str]) -> Prompt:
    if (column := prompt_column(tuple(record.fields), columns)) is None:
        listed = ", ".join(f"{name!r:.40}" for name in record.fields) or "none"
        raise BadInput(f"{record.place} has no column of prompts, only {listed}. Name that column `prompt`.")
    value = record.fields[column]
    try:
        return "" if value is None or not str(value).strip() else _as_prompt(value, column)
    except ValueError as error:
        raise BadInput(f"{record.place}: {error}.") from None


def checked_prompts(given: Iterable[Any]) -> list[Prompt]:
    """Check a caller's prompts. A list of turns is one."""
    listed = [given] if isinstance(given, str) else list(given)
    listed = [listed] if listed and isinstance(listed[0], dict) else listed
    try:
        return [one if isinstance(one, str) else _as_prompt(one, f"prompts[{at}]") for at, one in enumerate(listed)]
    except ValueError as error:
        raise BadInput(f"{error}.") from None


def _as_prompt(value: Any, field: str) -> Prompt:
    if not are_turns(value):
        return as_text(value, field)
    messages = parse_messages(value, field)
    written = [call.pop("written") for message in messages for call in message.get("tool_calls", ())]
    return before_the_reply(Conversation(messages, None, [], written))


def before_the_reply(conversation: Conversation) -> Prompt:
    """Leave a conversation's last reply for the model to give. A lone question is just its words."""
    messages = conversation.messages[:-1] if conversation.messages[-1]["role"] == "assistant" else conversation.messages
    if not conversation.tools and [message["role"] for message in messages] in ([], ["user"]):
        return messages[0]["content"] if messages and messages[0]["content"].strip() else ""
    return replace(conversation, messages=messages, replies=[])


def as_plain(prompt: Prompt) -> str | list[Message]:
    return prompt if isinstance(prompt, str) else prompt.messages


class PromptEncoder:
    """Puts prompts through the run's chat template, or with `is_raw` leaves them as text to continue."""

    def __init__(self, tokenizer: Any, data: DataSection, is_raw: bool, system: str | None) -> None:
        self.tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, data)
        self._is_raw, self._system = is_raw, data.system_prompt if system is None else system

    def encode(self, prompt: Prompt) -> list[int]:
        if not (prompt.strip() if isinstance(prompt, str) else prompt.messages):
            raise BadInput("a prompt is empty.")
        try:
            if isinstance(prompt, str):
                prompt = as_text(prompt, "a prompt")
                if self._is_raw:
                    return list(self.tokenizer(prompt, verbose=False)["input_ids"])
                prompt = Conversation([{"role": "user", "content": prompt}], None, [])
            conversation = with_system_prompt(prompt, self._system)
            text = Rendering.of(self._template, conversation, set()).asking()
        except ValueError as error:
            raise BadInput(f"{error}.") from None
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
