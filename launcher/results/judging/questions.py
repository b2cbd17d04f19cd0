"""Reading rows of data as questions: a prompt for the model, and what its reply is judged against."""

import json
import logging
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from launcher.data.columns import ANSWER_COLUMNS, plain_name, prompt_column
from launcher.data.examples import Conversation, image_columns_in, parse_shape, shape_of
from launcher.data.labels import is_blank, is_desirable, label_column
from launcher.data.messages import Message, are_turns, as_text, structured
from launcher.data.prompt_ids import prompt_ids_in
from launcher.data.readers import Reader
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.objectives import PROMPT, SINGLE, ExampleKind
from launcher.recipe.schema import Source
from launcher.results.generation.prompt_images import images_of
from launcher.results.generation.prompts import Prompt, before_the_reply
from launcher.results.generation.row_prompts import prompt_and_reply
from launcher.utils.units import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    """A row of data, ready for a model to answer."""

    prompt: Prompt
    # The row's last reply, with its text and tool calls. For a preference pair, this is the chosen reply. If the row
    # gives its answer as a list or an object, the text is that value's JSON.
    expected: Message | None
    # The row as it was saved, including the columns that `data.ignore_columns` or a template takes from training.
    columns: dict[str, Any]
    place: str
    # If the row lists several answers, each of which is right, their texts.
    alternatives: tuple[str, ...] = ()
    # Whether the row gives its prompt as chat turns, and not as plain text.
    is_conversational: bool = False
    # If `expected` is None because several columns could hold the answer, a sentence that says how to choose one.
    ambiguity: str | None = None
    # The prompt's token ids, if the row gives those in place of a text. Only GRPO reads such rows.
    prompt_ids: list[int] | None = None


def read_questions(
    sources: Sequence[Source],
    numbers: Collection[int] | None = None,
    *,
    limit: int | None = None,
    kind: ExampleKind = SINGLE,
) -> list[Question]:
    """Read a question from each row, or only from the rows with the given `numbers`, in the order of the data.

    Rows are numbered from 0 across all sources, as in `Corpus.example_numbers`. `limit` is `data.limit`, and `kind`
    says whether the objective reads the rows as preference pairs. A row with an empty prompt is left out.
    """
    wanted = None if numbers is None else set(map(int, numbers))
    last = max(wanted, default=-1) if wanted is not None else None
    reader = Reader(sources, limit, kind)
    questions = []
    without_prompt = []
    for number, (source, record, saved) in enumerate(reader.with_saved_fields()):
        if wanted is None or number in wanted:
            question = question_in(record, source, kind, saved)
            if question.prompt or question.prompt_ids:
                questions.append(question)
            else:
                without_prompt.append(record.place)
        if last is not None and number >= last:
            break
    if not questions:
        raise BadInput(f"{reader.name} has no row with a prompt, so there is nothing for a model to answer.")
    if without_prompt:
        rows = counted(len(without_prompt), "row")
        log.warning("%s left out of the task metrics for having no prompt; the first is %s.", rows, without_prompt[0])
    return questions


def question_in(record: Record, source: Source, kind: ExampleKind, saved: dict[str, Any]) -> Question:
    filled = {name: value for name, value in record.fields.items() if value is not None}
    if kind == PROMPT and (ids := prompt_ids_in(record, source)) is not None:
        return _with_answer(Question("", None, saved, record.place, prompt_ids=ids), filled, None, source)
    asking = prompt_column(tuple(filled), source.columns)
    prompt, reply = _as_trained_on(record, source, kind, asking) or prompt_and_reply(record, source, kind)
    is_conversational = asking is None or are_turns(filled[asking]) or bool(images_of(prompt))
    question = Question(prompt, None, saved, record.place, is_conversational=is_conversational)
    if kind.is_rated and _is_undesirable(record, source):
        return question
    if reply and (reply["content"].strip() or reply.get("tool_calls")):
        return replace(question, expected=reply)
    return _with_answer(question, filled, asking, source)


def _with_answer(question: Question, filled: dict[str, Any], asking: str | None, source: Source) -> Question:
    """Add the right answer from one of the row's `filled` columns, other than the prompt's column `asking`."""
    names = _answer_columns([name for name in filled if name != asking], source)
    if len(names) > 1:
        choices = " or ".join(shlex.quote(f"data.columns.completion={name}") for name in names)
        return replace(question, ambiguity=f"It has several columns that could be the answer. Choose with {choices}.")
    if not names or filled[names[0]] == [] or not _text_of(filled[names[0]]).strip():
        return question
    answer = filled[names[0]]
    expected = {"role": "assistant", "content": _text_of(answer)}
    return replace(question, expected=expected, alternatives=_alternatives_in(answer, names[0]))


def _is_undesirable(record: Record, source: Source) -> bool:
    """Return whether a row's label says that its reply is bad, and so is no answer to judge a model's reply against."""
    column = label_column(record, source)
    if column is None or is_blank(record.fields[column]):
        return False
    try:
        return not is_desirable(record.fields[column], column)
    except ValueError as error:
        raise BadInput(f"{record.place}: {error}.") from None


def _as_trained_on(
    record: Record, source: Source, kind: ExampleKind, asking: str | None
) -> tuple[Prompt, Message | None] | None:
    """Refuse a row that training reads as raw text or token ids. Return the prompt and reply of an image's caption.

    For any other row, return None. `asking` is the name of the column that looks most like a prompt.
    """
    try:
        shape, columns = shape_of(record, source, kind)
    except BadInput:
        return None
    if shape in ("tokens", "preference_tokens"):
        raise BadInput(f"{record.place} holds token ids, and task metrics need a prompt as text or as messages.")
    if image_columns_in(columns):
        with suppress(BadInput):
            example = parse_shape(record, source, shape, columns, 0)
            if isinstance(example, Conversation) and example.messages[-1]["role"] == "assistant":
                return before_the_reply(example), example.messages[-1]
    if shape == "text" and asking in (None, columns["text"]) and kind == PROMPT:
        naming = shlex.quote(f"data.columns.prompt={columns['text']}")
        raise BadInput(f"{record.place} is raw text. If each row's text is a prompt, add {naming}.")
    if shape == "text" and asking in (None, columns["text"]):
        raise BadInput(
            f"{record.place} is raw text, and task metrics need a prompt. If the rows have questions and answers, add "
            "data.columns.prompt=<column> data.columns.completion=<column>."
        )
    return None


def _answer_columns(present: list[str], source: Source) -> list[str]:
    """List the columns that are equally likely to hold a row's right answer."""
    named = source.columns.get("completion") or source.columns.get("output")
    groups = [(plain_name(named),)] if named else ANSWER_COLUMNS
    found = ([name for name in present if plain_name(name) in group] for group in groups)
    return next(filter(None, found), [])


def _text_of(answer: Any) -> str:
    if isinstance(answer, list | dict | bool):
        return json.dumps(answer, ensure_ascii=False, default=str)
    with suppress(ValueError):
        return as_text(answer, "")
    return str(answer)


def _alternatives_in(answer: Any, column: str) -> tuple[str, ...]:
    """Return the texts in a list of acceptable answers, or () if `answer` is a single answer."""
    if plain_name(column) == "answers":
        with suppress(ValueError):  # A table holds a list as text.
            answer = structured(answer, column)
        if isinstance(answer, dict):  # SQuAD's layout is {"text": [...], "answer_start": [...]}.
            answer = answer.get("text")
    if not isinstance(answer, list) or any(isinstance(item, list | dict) for item in answer):
        return ()
    return tuple(text for item in answer if item is not None and (text := _text_of(item)).strip())
