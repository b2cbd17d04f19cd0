"""Reading and tokenizing data whose rows need only a prompt, as for GRPO. No code of the user's runs.

A row's prompt is the one that `shardfit generate` and `shardfit evaluate` would put to the model. The prompts become a
corpus whose documents have no targets, so they are held out, mixed and shuffled as other examples are.
"""

import hashlib
import json
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from launcher.data.columns import plain_name
from launcher.data.corpus import Corpus
from launcher.data.encoding import Document, Encoder, Tally
from launcher.data.examples import NO_TARGET, Conversation, Example, Text, Tokens
from launcher.data.images.columns import image_columns
from launcher.data.images.digests import remembered_digests
from launcher.data.images.processor import Processor
from launcher.data.keys import example_keys
from launcher.data.prompt_ids import prompt_ids_in
from launcher.data.readers import Reader
from launcher.data.readers.record import Record
from launcher.data.survey import Places, Survey, tell_notes
from launcher.data.unread import UnreadColumns
from launcher.errors import BadInput
from launcher.model.spec import ModelSpec
from launcher.recipe.metrics import is_code
from launcher.recipe.objectives import PROMPT, ExampleKind
from launcher.recipe.schema import DataSection, Recipe, Source
from launcher.results.generation.encoding import PromptEncoder
from launcher.results.generation.prompt_images import images_of
from launcher.results.judging.metrics import check_questions, load_metrics
from launcher.results.judging.questions import Question, question_in, read_questions
from launcher.utils.terminal import Counting


def survey_of(reader: Reader, vocabulary: int) -> Survey:
    """Read, check and hash every row, whatever kind of example the objective takes."""
    return _survey_prompts(reader, vocabulary) if reader.kind == PROMPT else Survey.of(reader, vocabulary)


def _survey_prompts(reader: Reader, vocabulary: int) -> Survey:
    """The fingerprint covers the rows' other columns too, because a reward may read any of them."""
    content = hashlib.sha256()
    spelling = hashlib.sha256()
    characters = 0
    places = Places()
    keys = array("Q")
    shapes: set[type] = set()
    image_files: dict[str, Path] = {}
    unread: dict[int, UnreadColumns] = {}
    with Counting("Checking prompts", None) as progress, remembered_digests(reader.name) as image_paths:
        for source, record, saved in reader.with_saved_fields():
            if id(source) not in unread:
                unread[id(source)] = UnreadColumns(source, "prompt", {})
                places.sources.append((source.path, len(places.lines)))
            prompt_ids_in(record, source, vocabulary)  # This call is only a check of the ids.
            question = question_in(record, source, PROMPT, saved)
            example = _as_example(question)
            images = images_of(question.prompt)
            with_images = image_columns(record, source)

            stated = _stated(question, [name for name in saved if name not in with_images])
            content.update(stated + "".join(image.digest for image in images).encode())
            spelling.update(str(getattr(example, "written_arguments", "")).encode(errors="surrogatepass"))
            characters += len(stated)
            shapes.add(type(example))
            keys.extend(example_keys(_as_conversation(example.text) if isinstance(example, Text) else example))
            image_files |= {image.digest: image.path for image in images}
            image_paths.update(str(image.path) for image in images)
            unread[id(source)].add(record, _columns_read(record, source, with_images), bool(images))
            places.add(record.file, record.line)
            progress.add(1)
    tell_notes(reader.notes)
    problems = (columns.problem(set(), bool(image_files)) for columns in unread.values())
    return Survey(
        fingerprint=content.hexdigest(),
        spelling=spelling.hexdigest(),
        shapes=frozenset(shapes),
        places=places,
        characters=characters,
        keys=keys,
        problem=next(filter(None, problems), None),
        image_files=image_files,
    )


def _stated(question: Question, columns: list[str]) -> bytes:
    """Return what the model and a reward see of a row, apart from its images. `columns` are those to include."""
    prompt = question.prompt
    asked = prompt if isinstance(prompt, str) else [prompt.messages, prompt.tools]
    # A column of turns may hold the paths of its images, and the prompt already has what the turns say.
    is_left_out = _holds_turns if images_of(prompt) else lambda value: False
    values = {name: value for name in columns if (value := question.columns[name]) is not None}
    others = sorted((name, repr(value)) for name, value in values.items() if not is_left_out(value))
    return json.dumps([asked, question.prompt_ids, question.expected, others], sort_keys=True, default=str).encode()


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(turn, dict) and "role" in turn for turn in value)


def _columns_read(record: Record, source: Source, with_images: list[str]) -> dict[str, str]:
    """Return the columns in which media is no surprise: those of the images, of the turns, and of the prompt."""
    named = {"prompt", "question", "instruction", "input", *map(plain_name, source.columns.values())}
    read = [name for name, value in record.fields.items() if plain_name(name) in named or isinstance(value, list)]
    return {name: name for name in (*read, *with_images)}


def _as_example(question: Question) -> Text | Conversation | Tokens:
    if question.prompt_ids is not None:
        return Tokens(question.prompt_ids)
    return Text(question.prompt) if isinstance(question.prompt, str) else question.prompt


def _as_conversation(prompt: str) -> Conversation:
    """A prompt is hashed as the question of a conversation, so that supervised tuning holds out the same prompts."""
    return Conversation([{"role": "user", "content": prompt}], tools=None, replies=[])


class PromptDocuments(Encoder):
    """Tokenizes each row's prompt into a document without targets. A prompt that is too long is dropped, never cut."""

    def __init__(
        self,
        data: DataSection,
        spec: ModelSpec,
        tokenizer: Callable[[], PreTrainedTokenizerBase],
        processor: Processor | None,
        shapes: frozenset[type],
    ) -> None:
        """`shapes` holds the classes of the training examples, as in `Survey.shapes`."""
        super().__init__(data, tokenizer, spec.source.stop_tokens, spec.trained_length, processor)
        self._spec = spec
        # Only a model without a chat template continues a plain text as it is.
        self.is_chat = Conversation in shapes or (
            Text in shapes and bool(data.system_prompt or tokenizer().chat_template)
        )

    def signature(self, with_tokenizer: bool) -> str:
        return f"prompts {self.is_chat} {self._spec.traits.position_limit} {super().signature(with_tokenizer)}"

    def parse(self, record: Record, source: Source, vocabulary: int, kind: ExampleKind) -> Example:
        return _as_example(question_in(record, source, kind, {}))

    def documents(self, example: Example, tally: Tally) -> list[Document]:
        if example in (Text(""), Tokens([])) or (isinstance(example, Conversation) and example.asks_nothing):
            tally.counts["unasked"] += 1
            return []
        try:
            document = self._document(example)
        except BadInput as error:
            raise ValueError(str(error).removesuffix(".")) from None
        length = len(document.ids)
        tally.lengths[length] += 1
        if length > self.max_length or length >= (self._spec.traits.position_limit or np.inf):
            tally.counts["long prompt"] += 1
            return []
        return [document]

    def _document(self, example: Example) -> Document:
        if isinstance(example, Tokens):
            return Document(example.input_ids, [NO_TARGET] * len(example.input_ids))
        assert isinstance(example, Text | Conversation)
        prompt = example.text if isinstance(example, Text) else example
        ids = self._prompts.encode(prompt).ids
        return Document(ids, [NO_TARGET] * len(ids), self._prompts.placements(prompt, ids))

    @cached_property
    def _prompts(self) -> PromptEncoder:
        has_images = bool(self.processor)
        encoder = PromptEncoder.for_model(self._spec, self._data, has_images=has_images, has_conversations=self.is_chat)
        return encoder.without_limit()


def questions_of(reader: Reader, corpus: Corpus, documents: np.ndarray, spec: ModelSpec) -> dict[int, Question]:
    """Return the row of each of a corpus's `documents`, by the example's number, as a reward gets that row.

    Every row gets every column, so that a function's arguments do not depend on which rows a step has.
    """
    numbers = np.unique(corpus.example_numbers[documents]).tolist()
    questions = read_questions(reader.sources, numbers, limit=reader.limit, kind=reader.kind)
    if len(questions) != len(numbers):
        raise BadInput(f"{reader.name} changed while it was being read. Run the command again.")
    blank = dict.fromkeys(name for question in questions for name in question.columns)
    has_ids = any(question.prompt_ids for question in questions)
    tokenizer = spec.tokenizer(None) if has_ids and spec.source.has_tokenizer() else None

    def completed(question: Question) -> Question:
        prompt = tokenizer.decode(question.prompt_ids) if tokenizer and question.prompt_ids else question.prompt
        return replace(question, prompt=prompt, columns=blank | question.columns)

    return dict(zip(numbers, map(completed, questions), strict=True))


def check_built_in_rewards(recipe: Recipe, spec: ModelSpec, questions: list[Question]) -> None:
    """Raise `BadInput` if a built-in metric in `objective.reward` cannot score these rows."""
    built_in = [name for name in recipe.objective.reward if not is_code(name)]
    if built_in and not spec.source.has_tokenizer():
        raise BadInput(
            f"the reward {built_in[0]} reads a reply's text, and this model has no tokenizer. Give a function that "
            "reads `completion_ids`."
        )
    check_questions(load_metrics(built_in), questions)
