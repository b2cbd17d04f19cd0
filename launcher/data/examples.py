"""Parsing a row of any format into an `Example`: a text, a conversation, token ids, or a preference pair."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.columns import (
    PAIR_SHAPES,
    MissingColumns,
    find_shape,
    plain_name,
    question_with_caption,
    reply_to_images,
)
from launcher.data.content_blocks import as_openai_tool
from launcher.data.generated import is_generated, with_generated_reply
from launcher.data.guessing import Rows, may_hold_a_question
from launcher.data.images.columns import image_columns
from launcher.data.images.files import PLACEHOLDER, ImageFile
from launcher.data.images.placing import RowImages, check_no_mark
from launcher.data.images.values import listed_images
from launcher.data.labels import is_blank, is_desirable, label_column
from launcher.data.messages import Message, are_turns, as_text, parse_messages, structured, text_of_parts
from launcher.data.pairs import SIDES, split_pair
from launcher.data.readers.record import Record
from launcher.data.transcripts import awaits_a_reply, transcript_turns
from launcher.errors import BadInput
from launcher.recipe.objectives import PAIR, SINGLE, ExampleKind
from launcher.recipe.schema import Source

NO_TARGET = -100
# For each of these data formats, the names of three fields: the question, optional text that is appended to the
# question, and the reply.
_PROMPT_PARTS = {"alpaca": ("instruction", "input", "output"), "prompt_completion": ("prompt", "context", "completion")}


@dataclass(frozen=True)
class Text:
    """A raw text example.

    A long file is read as several `Text` parts. `begins` is true only for the first part, which gets a start token.
    `ends` is true only for the last part, which gets an end token.
    """

    text: str
    begins: bool = True
    ends: bool = True
    # One image for each `IMAGE_MARK` in `text`, in order.
    images: tuple[ImageFile, ...] = ()


@dataclass(frozen=True)
class Conversation:
    """A chat example. `replies` holds the indices of the messages that are trained on."""

    messages: list[Message]
    tools: list[Any] | None
    replies: list[int]
    # Each tool call's arguments as the exact string in the data file, or None if the file held them as an object.
    written_arguments: Sequence[str | None] = field(default=(), compare=False)
    # Whether some turn has a loss weight other than 0 or 1. Such weights are not supported, and cause a warning.
    has_weights: bool = field(default=False, compare=False)
    # One image for each `IMAGE_MARK` in the messages' content, in order.
    images: tuple[ImageFile, ...] = ()
    # The row's label, if the objective reads one, as KTO does.
    is_desirable: bool | None = field(default=None, compare=False, kw_only=True)

    @property
    def asks_nothing(self) -> bool:
        """Whether the prompt is blank: there is a user turn, but all user, system and tool turns are blank."""
        others = [message for message in self.messages if message["role"] != "assistant"]
        has_user_turn = any(message["role"] == "user" for message in others)
        return has_user_turn and not any(message["content"].strip() for message in others)


@dataclass(frozen=True)
class Tokens:
    """A tokenized example. As in transformers, the labels are unshifted. With no labels, all tokens are targets."""

    input_ids: Sequence[int]
    labels: Sequence[int] | None = None
    # The row's label, if the objective reads one, as KTO does.
    is_desirable: bool | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True)
class Pair:
    """A preference pair: the same prompt with the chosen reply, and with the rejected reply."""

    chosen: Conversation | Tokens
    rejected: Conversation | Tokens


Example = Text | Conversation | Tokens | Pair


def _format_for(asked: str, kind: ExampleKind, path: str) -> str:
    """Return the `data.format` in which to read a source.

    If the training objective requires a format, as DPO requires `preference`, return that format. Otherwise return the
    user's setting, `asked`.
    """
    if kind.format is None:
        return asked
    if asked not in ("auto", kind.format):
        raise BadInput(
            f"data.format={asked} reads {path} as single examples, and the objective takes {kind.noun}s. "
            f"Add data.format={kind.format}, or objective=sft."
        )
    return kind.format


def shape_of(record: Record, source: Source, kind: ExampleKind, rows: Rows = ()) -> tuple[str, dict[str, str]]:
    """Return a record's data format, such as `alpaca`, and a dict from each of the format's fields to its column.

    If a required column is missing, the error message suggests which column to use instead. The suggestion is guessed
    from `rows`, a sample of the data.

    The column of images is the field `images`. If there are several such columns, the next is `images_2`, and so on.
    """
    if kind.is_rated:
        return _rated_shape(record, source, rows)
    asked = _format_for(str(source.format), kind, source.path)
    if asked != "preference":
        source = with_generated_reply(record, source)
    images = image_columns(record, source)
    present = tuple(name for name, value in record.fields.items() if value is not None and name not in images)
    try:
        if images:
            return _shape_with_images(record, source, asked, present, images)
        return find_shape(present, asked, tuple(source.columns.items()))
    except ValueError as error:
        problem = error.explain(rows or [record.fields]) if isinstance(error, MissingColumns) else str(error)
        raise BadInput(f"{record.place} {problem}{'' if problem.endswith('?') else '.'}") from None


def _rated_shape(record: Record, source: Source, rows: Rows) -> tuple[str, dict[str, str]]:
    """Do the work of `shape_of` for a reply with its label, which is the field `label`, or for a preference pair."""
    label = label_column(record, source)
    if source.format == "preference":
        return shape_of(record, source, PAIR, rows)
    has_label = label is not None and not is_blank(record.fields[label])
    if not has_label and source.format == "auto":
        with suppress(BadInput):
            return shape_of(record, source, PAIR, rows)
    if label is None:
        listed = ", ".join(f"{name!r:.40}" for name in list(record.fields)[:30])
        named = source.columns.get("label")
        lack = f"no column {named!r}, which data.columns.label names" if named else "no label"
        raise BadInput(
            f"{record.place} has {lack}, and objective=kto needs to know whether each reply is desirable. Its columns "
            f"are {listed}. If one says so, add data.columns.label=<column>. If every reply is good, use objective=sft."
        )
    unrated = replace(record, fields={name: value for name, value in record.fields.items() if name != label})
    shape, columns = shape_of(unrated, source, SINGLE, rows)
    return shape, columns if shape in PAIR_SHAPES else columns | {"label": label}


def _shape_with_images(
    record: Record, source: Source, asked: str, present: tuple[str, ...], images: list[str]
) -> tuple[str, dict[str, str]]:
    """Do the work of `shape_of` for a row that has the image columns `images`, and the other columns `present`."""
    image_parts = {f"images_{number}" if number > 1 else "images": name for number, name in enumerate(images, 1)}
    try:
        shape, columns = find_shape(present, asked, tuple(source.columns.items()))
    except MissingColumns:
        found = reply_to_images(present, asked, source.columns)
        if found is None:
            raise
        shape, columns = found
        if shape != "text" and not _images_are_the_question(record, columns | image_parts):
            raise
    if shape == "text" and asked == "auto" and "text" not in source.columns:
        has_images = any(listed_images(record.fields[name]) for name in images)
        is_caption = has_images and PLACEHOLDER not in str(record.fields[columns["text"]])
        if is_caption and (parts := question_with_caption(present, columns["text"], source.columns)):
            shape, columns = "prompt_completion", parts
    rejected = [name for name in present if plain_name(name) == "rejected_images"]
    if shape == "preference" and rejected:
        image_parts["rejected_images"] = rejected[0]
    return shape, columns | image_parts


def _images_are_the_question(record: Record, columns: dict[str, str]) -> bool:
    """Return whether the images of a row that has no prompt column can serve as its whole prompt.

    They can if the row has at least one image, and no column outside `columns` looks as if it holds a question.
    """
    unread = {name: value for name, value in record.fields.items() if name not in columns.values()}
    has_images = any(listed_images(record.fields[column]) for column in image_columns_in(columns))
    return has_images and not any(may_hold_a_question(name, value) for name, value in unread.items())


def image_columns_in(columns: dict[str, str]) -> list[str]:
    """List the image columns among the `columns` that `shape_of` returned."""
    return [column for part, column in columns.items() if part.startswith("images")]


def parse_example(record: Record, source: Source, vocabulary: int, kind: ExampleKind = SINGLE) -> Example:
    return parse_shape(record, source, *shape_of(record, source, kind), vocabulary)


def parse_shape(record: Record, source: Source, shape: str, columns: dict[str, str], vocabulary: int) -> Example:
    """Parse a record into an example, given its data format (`shape`) and the column of each of the format's fields.

    `vocabulary` is the model's vocabulary size.
    """
    values = {part: record.fields[column] for part, column in columns.items()}
    try:
        if "label" in columns:
            unrated = {part: column for part, column in columns.items() if part != "label"}
            example = parse_shape(record, source, shape, unrated, vocabulary)
            return _rated(example, is_desirable(values["label"], columns["label"]), is_whole_chat=shape == "messages")
        if shape in ("tokens", "preference_tokens"):
            _check_no_images(record, columns)
        images = RowImages.of(record, source, image_columns_in(columns))
        if shape == "text":
            return _text(as_text(values["text"], columns["text"]), images)
        if shape == "preference_tokens":
            return Pair(_tokens(values, vocabulary, "chosen_"), _tokens(values, vocabulary, "rejected_"))
        if shape == "preference":
            return _pair(values, columns, images)
        if shape == "tokens":
            return _tokens(values, vocabulary)
        return _conversation(shape, values, columns, images)
    except ValueError as error:
        raise BadInput(f"{record.place}: {error}.") from None


def _rated(example: Example, is_desirable: bool, is_whole_chat: bool) -> Conversation | Tokens:
    """Give an example its label. In a whole chat, the label rates only what follows the user's last turn."""
    if isinstance(example, Tokens):
        if not example.labels:
            raise ValueError("it has no labels, which must be -100 for the prompt's tokens and the ids for the reply's")
        return replace(example, is_desirable=is_desirable)
    if not isinstance(example, Conversation):
        raise ValueError(
            "it is raw text, and objective=kto needs a prompt and a reply. Name their columns with "
            "data.columns.prompt=<column> data.columns.completion=<column>"
        )
    replies = example.replies
    if is_whole_chat and replies:
        roles = [message["role"] for message in example.messages[: replies[-1]]]
        last_question = max((turn for turn, role in enumerate(roles) if role == "user"), default=-1)
        replies = [turn for turn in replies if turn > last_question]
    return replace(example, replies=replies, is_desirable=is_desirable)


def _check_no_images(record: Record, columns: dict[str, str]) -> None:
    """Raise ValueError if a row of token ids also has images."""
    pixels = [name for name in record.fields if name == "pixel_values"]
    for column in image_columns_in(columns) + pixels:
        if listed_images(record.fields[column]):
            raise ValueError(
                f"it has both token ids and {column}, and images can be placed only in text. Give the text and the "
                f"images, or add {shlex.quote(f'data.ignore_columns={column}')}"
            )


def _text(text: str, images: RowImages) -> Text | Conversation:
    """Build a raw text. If the row has images and the text has no placeholder, the text is the images' caption."""
    if not images.listed:
        return Text(text, images.record.begins, images.record.ends)
    if PLACEHOLDER in text:
        return Text(images.place_in_text(text), images=tuple(images.listed))
    messages = [{"role": "user", "content": ""}, {"role": "assistant", "content": text}]
    placed = images.place_in_turns(messages)
    return Conversation(messages, tools=None, replies=[1] if text.strip() else [], images=placed)


def _conversation(
    shape: str, values: dict[str, Any], columns: dict[str, str], images: RowImages, is_of_a_pair: bool = False
) -> Conversation:
    """Build a conversation from a row's `values`. `columns` maps each field to its column's name, for errors."""

    def text(part: str) -> str:
        # A boolean reply is a class label, so train on it as the text "true" or "false".
        if part in ("completion", "output") and isinstance(values.get(part), bool):
            return str(values[part]).lower()
        read = text_of_parts if part == "system" else as_text
        return read(values[part], columns[part]) if part in values else ""

    def turns(part: str, role: str) -> list[dict[str, Any]]:
        is_chat = part == "messages" or are_turns(values[part])
        return parse_messages(values[part], columns[part]) if is_chat else [{"role": role, "content": text(part)}]

    # The conversation's messages will be `context + answered`. Nothing in `context` is trained on. In `answered`, the
    # assistant's turns are trained on.
    context: list[Message] = []
    if shape == "messages":
        answered = turns("messages", "")
    else:
        asking, given, reply = _PROMPT_PARTS[shape]
        values = {asking: ""} | values  # A row with images needs no prompt.
        columns = {asking: asking} | columns
        if awaits_a_reply(values[asking]):
            values = values | {asking: transcript_turns(values[asking], is_prompt=True)}
            if isinstance(values[reply], str):
                values[reply] = values[reply].removeprefix(" ")
        context = turns(asking, "user")
        has_generated_reply = columns[reply] == "reply" and is_generated(images.record, images.source)
        if has_generated_reply and context[-1]["role"] == "assistant":
            context = context[:-1] or context  # The generated reply was made in place of this last turn.
        answered = turns(reply, "assistant")
        if text(given).strip():
            context[-1]["content"] += f"\n\n{text(given)}"
    if values.get("history"):
        context[:0] = _earlier_turns(structured(values["history"], columns["history"]), columns["history"])
    if text("system").strip() and (context or answered)[0]["role"] != "system":
        context.insert(0, {"role": "system", "content": text("system")})
    if is_of_a_pair:
        placed = images.place_in_turns(context)
        _check_reply_has_no_images(answered, columns["completion"], prompt_has_images=bool(placed))
        messages = [*context, *answered]
    else:
        messages = [*context, *answered]
        placed = images.place_in_turns(messages)
    first_answered = len(messages) - len(answered)
    weights = [message.pop("weight", 1) for message in messages]
    replies = [
        turn
        for turn, message in enumerate(messages)
        if turn >= first_answered and message["role"] == "assistant" and not _is_masking(weights[turn])
        if message["content"].strip() or message.get("tool_calls")
    ]
    tools = structured(values["tools"], columns["tools"]) if values.get("tools") else None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f"{columns['tools']} should be a list of objects that describe functions")
    if placed:
        check_no_mark(tools)
    return Conversation(
        messages=messages,
        tools=[as_openai_tool(tool) for tool in tools] if tools else None,
        replies=replies,
        written_arguments=[call.pop("written") for message in messages for call in message.get("tool_calls", ())],
        has_weights=any(weight not in (0, 1) for weight in weights),
        images=placed,
    )


def _check_reply_has_no_images(reply: list[Message], column: str, prompt_has_images: bool) -> None:
    for message in reply:
        if message.get("images") or (prompt_has_images and PLACEHOLDER in message["content"]):
            raise ValueError(f"{column} has an image in its reply, and only the prompt of a pair may have images")
    if prompt_has_images:
        check_no_mark(reply)


def _is_masking(weight: Any) -> bool:
    return weight == "0" or (isinstance(weight, int | float) and weight <= 0)


def _pair(values: dict[str, Any], columns: dict[str, str], images: RowImages) -> Pair:
    """Parse a preference pair as two conversations with the same prompt."""
    if not values.keys() & {"prompt", "context"} and _images_are_the_question(images.record, columns):
        values, columns = values | {"prompt": ""}, columns | {"prompt": "prompt"}
    pair = split_pair(values, columns)
    chosen, rejected = (
        _conversation(
            "prompt_completion",
            pair.shared | {"completion": reply},
            pair.columns | {"completion": columns[side]},
            images,
            is_of_a_pair=True,
        )
        for side, reply in zip(SIDES, pair.replies, strict=True)
    )
    for column in images.record.fields:
        if plain_name(column) == "rejected_images":
            of_rejected = tuple(RowImages.of(images.record, images.source, [column]).listed)
            if of_rejected and of_rejected != chosen.images:
                raise ValueError(f"{column} differs from the prompt's images, and both replies must see the same ones")
    return Pair(chosen, rejected)


def _earlier_turns(pairs: Any, column: str) -> list[dict[str, Any]]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{column} should be a list of [question, reply] pairs")
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": as_text(said, column)} for role, said in turns]


def _tokens(values: dict[str, Any], vocabulary: int, side: str = "") -> Tokens:
    """Validate a row that is already tokenized, and remove its padding.

    For a preference pair, `side` is the prefix of the columns to read: `chosen_` or `rejected_`.
    """
    names = (f"{side}input_ids", f"{side}labels", "attention_mask")
    ids, labels, mask = (structured(values[name], name) if values.get(name, "") != "" else None for name in names)
    for name, numbers in zip(names, (ids, labels, mask), strict=True):
        if numbers is None and name != names[0]:
            continue
        if not isinstance(numbers, list):
            raise ValueError(f"{name} should be a list of whole numbers, not {numbers!r:.40}")
        if len(numbers) != len(ids or []):
            raise ValueError(f"{name} has {len(numbers)} values and {names[0]} has {len(ids or [])}; they should match")
        for value in numbers:
            if type(value) is not int or not (0 <= value < vocabulary or (name, value) == (names[1], NO_TARGET)):
                raise ValueError(f"{name} holds {value!r:.40}, but this model's tokens are 0 to {vocabulary - 1}")
    assert ids is not None
    if mask is None:
        return Tokens(ids, labels)
    kept = [index for index, is_real in enumerate(mask) if is_real]
    return Tokens([ids[index] for index in kept], labels and [labels[index] for index in kept])
