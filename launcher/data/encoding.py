"""From an example to documents of at most `max_length` tokens."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from launcher.data.chat.encoder import ChatEncoder
from launcher.data.chat.stops import control_tokens
from launcher.data.chat.system_prompt import with_system_prompt
from launcher.data.chat.template import DEFAULT_TEMPLATE
from launcher.data.examples import NO_TARGET, Conversation, Example, Pair, Text, Tokens
from launcher.data.windows import WINDOW_CHARACTERS, added_around, tokenize_in_windows
from launcher.recipe.schema import DataSection


class Encoder:
    """Turns examples into documents.

    `tokenizer` and `declared_stops` are called only for text and conversations, so token ids need neither.
    """

    def __init__(
        self,
        data: DataSection,
        tokenizer: Callable[[], Any],
        declared_stops: Callable[[], Sequence[int]] = tuple,
    ) -> None:
        self._data = data
        self._tokenizer, self._declared_stops = tokenizer, declared_stops
        self.max_length = data.max_length

    def signature(self, with_tokenizer: bool) -> str:
        """Hash all that decides which documents the same examples give."""
        data = self._data
        parts: list[Any] = [data.max_length, data.train_on, data.template_args, data.date]
        parts += [data.system_prompt] if data.system_prompt else []
        if with_tokenizer:
            tokenizer = self._tokenizer()
            backend = getattr(tokenizer, "backend_tokenizer", None)
            rules = backend.to_str() if backend else tokenizer.get_vocab()
            parts += [rules, tokenizer.chat_template or DEFAULT_TEMPLATE, self._declared_stops()]
            parts += [tokenizer.all_special_tokens, tokenizer.bos_token_id, tokenizer.eos_token_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def documents(self, example: Example, counts: Counter[str]) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """Yield an example's documents as ids and labels. `counts` tallies the kinds that `notes.py` describes."""
        first = example.chosen if isinstance(example, Pair) else example
        if isinstance(first, Conversation) and first.asks_nothing:
            counts["unasked"] += 1
            return
        if isinstance(example, Pair):
            yield from self._pair(example, counts)
            return
        notes: set[str] = set()
        tokens = self._tokenize(example, notes)
        counts.update(notes)
        ids, limit = tokens.input_ids, self._data.max_length
        if tokens.labels is None and len(ids) > 1:
            counts["split"] += len(ids) > limit
            starts = list(range(0, len(ids), limit))
            # A lone last token would be no target, so it takes its predecessor along.
            starts[-1] = min(starts[-1], len(ids) - 2)
            yield from ((ids[start : start + limit], ids[start : start + limit]) for start in starts)
        elif tokens.labels and any(label != NO_TARGET for label in tokens.labels[1:limit]):
            counts["cut"] += len(ids) > limit
            yield ids[:limit], tokens.labels[:limit]
        else:
            counts["dropped"] += 1

    def _pair(self, pair: Pair, counts: Counter[str]) -> list[tuple[Sequence[int], Sequence[int]]]:
        """Give a pair's two documents, the chosen first, or none. `max_length` bounds each by itself."""
        notes: set[str] = set()
        sides, limit = [self._tokenize(side, notes) for side in (pair.chosen, pair.rejected)], self.max_length
        counts.update(notes)
        documents = [(side.input_ids[:limit], (side.labels or side.input_ids)[:limit]) for side in sides]
        if sides[0] == sides[1]:
            counts["identical"] += 1
        elif not all(any(label != NO_TARGET for label in labels[1:]) for _, labels in documents):
            counts["dropped"] += 1
        elif documents[0] == documents[1]:
            counts["identical when cut"] += 1
        else:
            counts["cut"] += any(len(side.input_ids) > limit for side in sides)
            return documents
        return []

    def _tokenize(self, example: Text | Conversation | Tokens, notes: set[str]) -> Tokens:
        if isinstance(example, Conversation):
            return self._chat.encode(with_system_prompt(example, self._data.system_prompt), notes)
        return self._encode_text(example, notes) if isinstance(example, Text) else example

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer(), self._data, self._declared_stops())

    @cached_property
    def _heading_tokens(self) -> set[int]:
        """The special tokens that the chat template writes, and that a plain text does not begin with."""
        tokenizer = self._tokenizer()
        written = {token for token, text in control_tokens(tokenizer).items() if text in str(tokenizer.chat_template)}
        return written - set(added_around(tokenizer)[0])

    def _encode_text(self, example: Text, notes: set[str]) -> Tokens:
        text, tokenizer = example.text, self._tokenizer()
        if not text or text.isspace():
            return Tokens([])
        if tokenizer.eos_token and text[-64:].rstrip().endswith(tokenizer.eos_token):
            text = text.rstrip()
        if len(text) <= WINDOW_CHARACTERS:
            ids = array("i", tokenizer(text, add_special_tokens=example.begins, verbose=False)["input_ids"])
        else:
            before, after = added_around(tokenizer) if example.begins else ([], [])
            ids = array("i", before) + array("i", tokenize_in_windows(tokenizer, text)[0].tobytes()) + array("i", after)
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
