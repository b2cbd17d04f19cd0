"""Tokenizing an example into documents.

A document is a sequence of at most `max_length` tokens. When documents are packed together, a token attends only to
tokens of its own document.
"""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.data.chat.encoder import ChatEncoder
from launcher.data.chat.stops import control_tokens
from launcher.data.chat.system_prompt import with_system_prompt
from launcher.data.chat.template import DEFAULT_TEMPLATE
from launcher.data.examples import NO_TARGET, Conversation, Example, Pair, Text, Tokens, parse_example
from launcher.data.images.expanding import ExpandedText, Placement, cut_outside_images, placements_of
from launcher.data.images.files import IMAGE_MARK
from launcher.data.readers.record import Record
from launcher.data.windows import WINDOW_CHARACTERS, added_around, tokenize_in_windows
from launcher.recipe.objectives import ExampleKind
from launcher.recipe.schema import DataSection, Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from launcher.data.images.processor import Processor


class Document(NamedTuple):
    """A tokenized document. The labels are not shifted, so label i belongs to token i."""

    ids: Sequence[int]
    labels: Sequence[int]
    images: Sequence[Placement] = ()

    @classmethod
    def cut_from(cls, tokens: Tokens, limit: int) -> "Document":
        """Keep at most the first `limit` tokens. An image that does not fit whole is left out."""
        images = placements_of(tokens)
        limit = cut_outside_images(limit, images)
        labels = tokens.labels or tokens.input_ids
        return cls(tokens.input_ids[:limit], labels[:limit], [image for image in images if image.stop <= limit])

    @property
    def has_target(self) -> bool:
        return any(label != NO_TARGET for label in self.labels[1:])


@dataclass
class Tally:
    """Statistics on the examples that have been encoded."""

    # The number of examples with each outcome, such as `cut` or `dropped`. `notes.py` describes the outcomes.
    counts: Counter[str] = field(default_factory=Counter)
    # The number of examples of each length in tokens, before truncation. Raw text is not counted, because it is split
    # and never truncated.
    lengths: Counter[int] = field(default_factory=Counter)


def _pieces(ids: Sequence[int], length: int) -> list[Sequence[int]]:
    starts = list(range(0, len(ids), length))
    # If the last slice of `ids` had only one token, it would have no next token to predict. In that case, start that
    # slice one token earlier.
    starts[-1] = min(starts[-1], len(ids) - 2)
    return [ids[start : start + length] for start in starts]


class Encoder:
    """Tokenizes examples into documents.

    `tokenizer` is a function that returns the tokenizer. `declared_stops` is a function that returns the stop token ids
    in the model's generation config. They are called only if the data holds raw text or conversations, so data that is
    already tokenized needs no tokenizer. `processor` is needed only if the data has images.
    """

    def __init__(
        self,
        data: DataSection,
        tokenizer: Callable[[], "PreTrainedTokenizerBase"],
        declared_stops: Callable[[], Sequence[int]] = tuple,
        trained_length: int | None = None,
        processor: "Processor | None" = None,
    ) -> None:
        self.processor = processor
        self._data = data
        self._tokenizer = tokenizer
        self._declared_stops = declared_stops
        # A conversation is truncated to `max_length` tokens. Raw text is split into pieces of `packed_length` tokens.
        self.max_length = data.length_limit(trained_length)
        self.packed_length = data.packed_length(trained_length)

    def signature(self, with_tokenizer: bool) -> str:
        """Hash every setting that affects how examples are tokenized, for the cache key."""
        data = self._data
        parts: list[Any] = [self.max_length, self.packed_length, data.train_on, data.template_args, data.date]
        parts.append(data.start_each_piece)
        if data.system_prompt:
            parts.append(data.system_prompt)
        if processor := self.processor:
            parts += [processor.settings, processor.budget, processor.expansion(640, 480).text]
        if with_tokenizer:
            tokenizer = self._tokenizer()
            backend = getattr(tokenizer, "backend_tokenizer", None)
            rules = backend.to_str() if backend else tokenizer.get_vocab()
            parts += [rules, tokenizer.chat_template or DEFAULT_TEMPLATE, self._declared_stops()]
            parts += [tokenizer.all_special_tokens, tokenizer.bos_token_id, tokenizer.eos_token_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def parse(self, record: Record, source: Source, vocabulary: int, kind: ExampleKind) -> Example:
        """Return the example in a row, for `documents` to tokenize."""
        return parse_example(record, source, vocabulary, kind)

    def documents(self, example: Example, tally: Tally) -> list[Document]:
        """Tokenize an example, and record in `tally` whether the example was truncated, split or dropped.

        A conversation gives one document, a preference pair gives two, and a long raw text gives several. A text with
        images is truncated like a conversation, and is not split. A dropped example gives no document.
        """
        counts = tally.counts
        first = example.chosen if isinstance(example, Pair) else example
        if isinstance(first, Conversation) and first.asks_nothing:
            counts["unasked"] += 1
            return []
        if isinstance(example, Pair):
            return self._pair(example, tally)
        notes: set[str] = set()
        tokens = self._tokenize(example, notes)
        counts.update(notes)
        ids = tokens.input_ids
        limit = self.max_length
        if tokens.labels is None and len(ids) > 1:
            pieces = self._text_pieces(ids, example) if isinstance(example, Text) else _pieces(ids, self.packed_length)
            counts["split"] += len(pieces) > 1
            return [Document(piece, piece) for piece in pieces]
        tally.lengths[len(ids)] += 1
        document = Document.cut_from(tokens, limit)
        if tokens.labels and document.has_target:
            counts["cut"] += len(ids) > limit
            return [document]
        has_later_target = any(label != NO_TARGET for label in (tokens.labels or ())[limit:])
        counts["dropped" if has_later_target else "no target"] += 1
        return []

    def _text_pieces(self, ids: Sequence[int], text: Text) -> list[Sequence[int]]:
        """Split a text's token ids into pieces of at most `packed_length` tokens.

        A piece cannot attend to earlier pieces, so to the model it is a new text. If `data.start_each_piece` is set,
        every piece therefore begins with the tokenizer's start token (BOS).
        """
        start = self._start_tokens[: self.packed_length - 1]
        if not start or not self._data.start_each_piece or (text.begins and len(ids) <= self.packed_length):
            return _pieces(ids, self.packed_length)
        body = array("i", ids[len(start) :] if text.begins else ids)
        room = self.packed_length - len(start)
        return [start + body[first : first + room] for first in range(0, len(body), room)]

    @cached_property
    def _start_tokens(self) -> "array[int]":
        return array("i", added_around(self._tokenizer())[0])

    def _pair(self, pair: Pair, tally: Tally) -> list[Document]:
        """Tokenize a preference pair into two documents, chosen first, each truncated to `max_length` tokens.

        Returns an empty list if the pair is dropped.
        """
        notes: set[str] = set()
        sides = [self._tokenize(side, notes) for side in (pair.chosen, pair.rejected)]
        limit = self.max_length
        counts = tally.counts
        counts.update(notes)
        tally.lengths[max(len(side.input_ids) for side in sides)] += 1
        documents = [Document.cut_from(side, limit) for side in sides]
        if sides[0] == sides[1]:
            counts["identical"] += 1
        elif not all(document.has_target for document in documents):
            counts["dropped" if any(len(side.input_ids) > limit for side in sides) else "no target"] += 1
        elif documents[0] == documents[1]:
            counts["identical when cut"] += 1
        else:
            counts["cut"] += any(len(side.input_ids) > limit for side in sides)
            return documents
        return []

    def _tokenize(self, example: Text | Conversation | Tokens, notes: set[str]) -> Tokens:
        if not isinstance(example, Tokens) and example.images and not self.processor:
            raise ValueError("it has an image, and this model takes only text")
        if isinstance(example, Text) and example.images and self.processor:
            text = example.text.replace(IMAGE_MARK, self._chat.image_text())
            expanded = ExpandedText(text, example.images, self.processor)
            return expanded.with_placements(self._encode_text(replace(example, text=expanded.text), notes))
        if isinstance(example, Conversation):
            return self._chat.encode(with_system_prompt(example, self._data.system_prompt), notes)
        return self._encode_text(example, notes) if isinstance(example, Text) else example

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer(), self._data, self._declared_stops(), self.processor)

    @cached_property
    def _heading_tokens(self) -> set[int]:
        """The ids of the special tokens that the chat template writes, such as <|im_start|>.

        A raw text that starts with one of these is probably a rendered conversation. Tokens that the tokenizer puts
        before every text, such as <s>, are excluded.
        """
        tokenizer = self._tokenizer()
        written = {token for token, text in control_tokens(tokenizer).items() if text in str(tokenizer.chat_template)}
        return written - set(added_around(tokenizer)[0])

    def _encode_text(self, example: Text, notes: set[str]) -> Tokens:
        text = example.text
        tokenizer = self._tokenizer()
        if not text or text.isspace():
            return Tokens([])
        if tokenizer.eos_token and text[-64:].rstrip().endswith(tokenizer.eos_token):
            text = text.rstrip()
        if len(text) <= WINDOW_CHARACTERS:
            ids = array("i", tokenizer(text, add_special_tokens=example.begins, verbose=False)["input_ids"])
        else:
            before, after = added_around(tokenizer) if example.begins else ([], [])
            ids = array("i", before) + array("i", tokenize_in_windows(tokenizer, text)[0].tobytes()) + array("i", after)
        # The text already had a start token and the tokenizer added another, so remove one.
        if list(ids[:2]) == [tokenizer.bos_token_id] * 2:
            del ids[0]
        if example.begins and self._heading_tokens.intersection(ids[:2]):
            notes.add("chat as text")
        has_end = list(ids[-1:]) == [tokenizer.eos_token_id]
        if example.ends and tokenizer.eos_token_id is not None and not has_end:
            ids.append(tokenizer.eos_token_id)
        elif has_end and not example.ends:
            del ids[-1]
        return Tokens(ids)
