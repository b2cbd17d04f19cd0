"""Reading prompts from a file or a caller."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.data.columns import QUESTION_COLUMN, header_score, names_a_prompt, plain_name, prompt_column
from launcher.data.examples import Conversation, Pair, Text, parse_example
from launcher.data.guessing import is_named_as_asking
from launcher.data.images.columns import METADATA_FILE, image_columns
from launcher.data.images.files import IMAGE_MARK, PLACEHOLDER, ImageFile
from launcher.data.images.placing import RowImages
from launcher.data.messages import Message, are_turns, as_text, parse_messages
from launcher.data.readers import file_records, rows_of
from launcher.data.readers.formats import format_of
from launcher.data.readers.opening import check_decoded, open_text
from launcher.data.readers.record import Record, Score
from launcher.data.readers.reshaping import Reshaper
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection, Source
from launcher.results.generation.prompt_images import callers_images, with_images, with_images_written_as
from launcher.utils.units import counted

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)

# A prompt is either the text of one user message, or a conversation (with any tools and images) to be continued.
Prompt = str | Conversation
MAX_PROMPTS = 100_000
# If the first cell of a one-column table has more words than this, it is treated as a prompt and not as a header.
_LONGEST_HEADING_WORDS = 3


def read_prompts(file: Path, data: DataSection, sheet: str = "train") -> list[Prompt]:
    """Read prompts from a file: one from each line of plain text, or one from each row of a table or of JSON data.

    If the file is a spreadsheet workbook, `sheet` selects the sheet.
    """
    try:
        prompts = list(itertools.islice(filter(None, _prompts_in(file, data, sheet)), MAX_PROMPTS + 1))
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


def _prompts_in(file: Path, data: DataSection, sheet: str) -> Iterator[Prompt]:
    columns = data.sources(data.path)[0].columns if data.path else {}
    source = Source(path=str(file.absolute()), format="auto", columns=columns, split="train")
    of_images = {"image_dir": data.image_dir, "fetch_images": data.fetch_images, "ignore_columns": data.ignore_columns}
    source = source.model_copy(update=of_images)

    def score(names: list[str]) -> float:
        """Score how likely the row `names` is to be the table's header.

        The row gets the top score if one of its cells is the name of a prompt column, such as "prompt". The row need
        not name a reply column, because a file of prompts has no replies.
        """
        return math.inf if names_a_prompt(names, columns) else header_score(source, names)

    file_format = format_of(file, score)
    warn = partial(log.warning, "%s")
    if file_format.kind == "text" or (file_format.kind == "table" and file_format.is_unclear):
        return _from_lines(file)
    if file_format.kind in ("table", "workbook"):
        rows = rows_of(file, file_format, sheet, score, lambda _: None)
        first_rows = [cells for _, cells in itertools.islice(rows, 20)]
        if _has_no_header(first_rows, file, score):
            return (cells[0].strip() for _, cells in rows_of(file, file_format, sheet, score, warn))
    records = map(Reshaper(source).apply, file_records(file, file_format, sheet, score, warn))
    return _from_records(filter(None, records), source)


def _has_no_header(rows: list[list[str]], file: Path, score: Score) -> bool:
    """Return whether a table is a single column of prompts with no header row, so that its first cell is a prompt."""
    if not rows or any(cell.strip() for cells in rows for cell in cells[1:]) or score(rows[0][:1]):
        return False
    first, *others = (cells[0].strip() for cells in rows)
    if not others or _is_sentence(first):
        return True
    if is_named_as_asking(first) or all(map(_is_sentence, others)):
        log.info("%s: %r is taken for the column's name.", file, first)
        return False
    raise BadInput(
        f"{file} begins with {first!r:.60}, which could be a prompt or the column's name. Put `prompt` in the first "
        "row, or save the prompts as .txt."
    )


def _is_sentence(text: str) -> bool:
    return len(text.split()) > _LONGEST_HEADING_WORDS or text.endswith(tuple("?!.\uff1f\uff01\u3002"))


def _from_records(records: Iterable[Record], source: Source) -> Iterator[Prompt]:
    empty = []
    for record in records:
        try:
            prompt = _from_record(record, source)
        except ValueError as error:
            raise BadInput(f"{record.place}: {error}.") from None
        if not prompt:
            empty.append(record.place)
        yield prompt
    if empty:
        log.warning("%s left out for having no prompt; the first is %s.", counted(len(empty), "row"), empty[0])


def _from_record(record: Record, source: Source) -> Prompt:
    columns = image_columns(record, source)
    if not columns and "images" in source.columns:  # The run named a column of images that this file does not have.
        others = {part: name for part, name in source.columns.items() if part != "images"}
        return _from_record(record, source.model_copy(update={"columns": others}))
    # Read the images first, so that a missing image raises an error here. `_as_in_training` suppresses errors, so the
    # row could otherwise become a prompt without its image.
    images = RowImages.of(record, source, columns)
    if images.listed:
        record, source = _with_its_question(record, source, columns)
    if prompt := _as_in_training(record, source):
        return prompt
    fields = {name: value for name, value in record.fields.items() if name not in columns}
    return _from_one_column(replace(record, fields=fields), source.columns, images)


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


def _as_in_training(record: Record, source: Source) -> Prompt | None:
    """Parse a row of a prompts file with the parser for training data. Return None if the row is not a conversation.

    With that parser, the prompt includes the row's `context` column, system prompt, earlier messages and tools, as it
    would in training. The parser requires a reply, so a row that has no reply is parsed again with a placeholder reply.
    """
    only_images: dict[Any, str] = {part: name for part, name in source.columns.items() if part == "images"}
    for columns in (source.columns, only_images):
        reply = columns.get("completion") or columns.get("output") or "output"
        for fields in (record.fields, record.fields | {reply: "A reply."}):
            with suppress(BadInput):
                example = parse_example(
                    replace(record, fields=fields), source.model_copy(update={"columns": columns}), 0
                )
                example = example.chosen if isinstance(example, Pair) else example
                if isinstance(example, Conversation):
                    return before_the_reply(example)
                if isinstance(example, Text) and example.images:
                    return Conversation([{"role": "user", "content": example.text}], None, [], images=example.images)
    return None


def _from_one_column(record: Record, columns: dict[Any, str], images: RowImages) -> Prompt:
    column = prompt_column(tuple(record.fields), columns)
    if column is None:
        listed = ", ".join(f"{name!r:.40}" for name in record.fields) or "none"
        raise BadInput(f"{record.place} has no column of prompts, only {listed}. Name that column `prompt`.")
    value = record.fields[column]
    return _as_prompt("" if value is None or not str(value).strip() else value, column, images)


def checked_prompts(given: Iterable[Any], images: Sequence[ImageFile] = (), fetch_images: bool = False) -> list[Prompt]:
    """Validate the prompts passed to the Python API. A bare string or a list of messages counts as a single prompt.

    Every prompt gets all of `images`. A message may also hold its own images. Those may be given as URLs only if
    `fetch_images` is true.
    """
    prompts = [given] if isinstance(given, str) else list(given)
    if prompts and isinstance(prompts[0], dict):
        prompts = [prompts]
    shared = callers_images(images, fetch_images)
    checked = []
    for index, prompt in enumerate(prompts):
        try:
            if isinstance(prompt, Conversation) and prompt.images and images:
                raise ValueError("it already has images of its own, so leave --image out")
            if isinstance(prompt, str | Conversation):
                checked.append(with_images(prompt, shared))
            else:
                checked.append(_as_prompt(prompt, f"prompts[{index}]", shared))
        except ValueError as error:
            raise BadInput(f"prompt {index + 1}: {error}.") from None
    return checked


def _as_prompt(value: Any, field: str, images: RowImages) -> Prompt:
    if not are_turns(value):
        return with_images(as_text(value, field), images)
    messages = parse_messages(value, field)
    written = [call.pop("written") for message in messages for call in message.get("tool_calls", ())]
    placed = images.place_in_turns(messages)
    return before_the_reply(Conversation(messages, None, [], written, images=placed))


def before_the_reply(conversation: Conversation) -> Prompt:
    """Turn a conversation into a prompt, by dropping its last message if that is from the assistant.

    If only a single user message remains and there are no tools or images, return that message's text as a string.
    """
    messages = conversation.messages[:-1] if conversation.messages[-1]["role"] == "assistant" else conversation.messages
    images = conversation.images[: sum(message["content"].count(IMAGE_MARK) for message in messages)]
    prompt = replace(conversation, messages=messages, replies=[], images=images)
    if not messages or (is_one_question(prompt) and not images):
        return messages[0]["content"] if messages and messages[0]["content"].strip() else ""
    return prompt


def is_one_question(conversation: Conversation) -> bool:
    return not conversation.tools and [message["role"] for message in conversation.messages] == ["user"]


def as_plain(prompt: Prompt) -> str | list[Message]:
    """Return a prompt's text or its messages, with `<image>` in place of each image."""
    if isinstance(prompt, str):
        return prompt
    if prompt.images:
        prompt = with_images_written_as(prompt, itertools.repeat(PLACEHOLDER))
    return prompt.messages[0]["content"] if is_one_question(prompt) else prompt.messages
