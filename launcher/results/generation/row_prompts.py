"""Turning a row of data into the prompt that the model would see in training. The row need not have a reply."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.data.columns import QUESTION_COLUMN, names_a_prompt, plain_name, prompt_column
from launcher.data.examples import Conversation, Example, Pair, Text, parse_example, parse_shape, shape_of
from launcher.data.generated import REPLY_NAMES
from launcher.data.images.columns import METADATA_FILE, image_columns
from launcher.data.images.placing import RowImages
from launcher.data.messages import Message
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.objectives import SINGLE, ExampleKind
from launcher.recipe.schema import Source
from launcher.results.generation.prompts import Prompt, as_prompt, before_the_reply


def prompt_and_reply(record: Record, source: Source, kind: ExampleKind = SINGLE) -> tuple[Prompt, Message | None]:
    """Return a row's prompt, which is "" if it has none, and its last reply if training could read one.

    The prompt includes the row's `context` column, system prompt, earlier messages, tools and images.
    """
    try:
        return _prompt_and_reply(record, source, kind)
    except ValueError as error:
        raise BadInput(f"{record.place}: {error}.") from None


def _prompt_and_reply(record: Record, source: Source, kind: ExampleKind) -> tuple[Prompt, Message | None]:
    image_names = image_columns(record, source)
    if not image_names and "images" in source.columns:  # The run named a column of images that this file lacks.
        others = {part: name for part, name in source.columns.items() if part != "images"}
        return _prompt_and_reply(record, source.model_copy(update={"columns": others}), kind)
    images = RowImages.of(record, source, image_names)
    if images.listed:
        record, source = _with_its_question(record, source, image_names)

    # A row may have the columns that `data.columns` names, or else the usual ones.
    only_images: dict[Any, str] = {part: name for part, name in source.columns.items() if part == "images"}
    problem = None
    for reading in (source, source.model_copy(update={"columns": only_images})):
        with suppress(BadInput):
            if conversation := _conversation_in(parse_example(record, reading, 0, kind)):
                return before_the_reply(conversation), _last_reply(conversation)
        # The parser for training data requires a reply, so parse the row again with a placeholder.
        answered = _with_placeholder_reply(record, reading)
        try:
            shape, columns = shape_of(answered, reading, SINGLE)
        except BadInput:
            continue
        try:
            if conversation := _conversation_in(parse_shape(answered, reading, shape, columns, 0)):
                return before_the_reply(conversation), _last_reply(conversation) if shape == "messages" else None
        except BadInput as error:
            problem = problem or error

    fields = {name: value for name, value in record.fields.items() if name not in image_names}
    prompt = _from_one_column(replace(record, fields=fields), source.columns, images)
    if prompt and problem:  # The one column is not the whole prompt. For example, the row's tools are malformed.
        raise problem
    return prompt, None


def _conversation_in(example: Example) -> Conversation | None:
    example = example.chosen if isinstance(example, Pair) else example
    if isinstance(example, Text) and example.images:
        return Conversation([{"role": "user", "content": example.text}], None, [], images=example.images)
    return example if isinstance(example, Conversation) else None


def _last_reply(conversation: Conversation) -> Message | None:
    return conversation.messages[-1] if conversation.messages[-1]["role"] == "assistant" else None


def _with_placeholder_reply(record: Record, source: Source) -> Record:
    """Replace whatever a row has as its reply, such as a list of acceptable answers, with a text."""
    column = source.columns.get("completion") or source.columns.get("output") or "output"
    replaced = ({*REPLY_NAMES, "reply"} - set(map(plain_name, source.columns.values()))) | {plain_name(column)}
    fields = {name: value for name, value in record.fields.items() if plain_name(name) not in replaced}
    return replace(record, fields=fields | {column: "A reply."})


def _with_its_question(record: Record, source: Source, image_names: list[str]) -> tuple[Record, Source]:
    """Rewrite a row with images so that it is not parsed as a caption, which would leave the prompt no question.

    If the row has a question, its caption is removed. Otherwise its `text` becomes the question, unless the file is an
    image folder's metadata, in which `text` is a caption.
    """
    mapped: dict[Any, str] = {part: name for part, name in source.columns.items() if part != "text"}
    caption_names = {"text", "caption", plain_name(source.columns.get("text", "text"))}
    caption_names -= set(map(plain_name, mapped.values()))
    captions = {plain_name(name): value for name, value in record.fields.items() if plain_name(name) in caption_names}
    fields = {name: value for name, value in record.fields.items() if plain_name(name) not in caption_names}
    filled = [name for name, value in fields.items() if name not in image_names and value not in (None, "")]
    if not names_a_prompt(filled, mapped) and not any(QUESTION_COLUMN.fullmatch(plain_name(name)) for name in filled):
        has_empty_question = names_a_prompt([name for name in fields if name not in image_names], mapped)
        if has_empty_question or captions.get("text") is None or METADATA_FILE.fullmatch(record.file):
            return record, source
        fields["prompt"] = captions["text"]
    return replace(record, fields=fields), source.model_copy(update={"columns": mapped})


def _from_one_column(record: Record, columns: dict[Any, str], images: RowImages) -> Prompt:
    column = prompt_column(tuple(record.fields), columns)
    if column is None:
        listed = ", ".join(f"{name!r:.40}" for name in record.fields) or "none"
        raise BadInput(
            f"{record.place} has no column of prompts, only {listed}. Name that column `prompt`, or add "
            "data.columns.prompt=<column>."
        )
    value = record.fields[column]
    return as_prompt("" if value is None or not str(value).strip() else value, column, images)
