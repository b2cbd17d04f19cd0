"""From an example to documents of at most `max_length` tokens."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from launcher.data.chat import DEFAULT_TEMPLATE, ChatEncoder
from launcher.data.examples import NO_TARGET, Conversation, Example, Text, Tokens
from launcher.recipe.schema import DataSection


class Encoder:
    """Turns examples into documents. `tokenizer` is called only for text and conversations, so token ids need none."""

    def __init__(self, data: DataSection, tokenizer: Callable[[], Any], drops_unasked: bool = True) -> None:
        self._drops_unasked = drops_unasked
        self._data = data
        self._tokenizer = tokenizer
        self.max_length = data.max_length

    def signature(self, with_tokenizer: bool) -> str:
        """Hash all that decides which documents the same examples give."""
        parts = [
            self._data.max_length,
            self._data.train_on,
            self._data.template_args,
            self._data.date,
            self._drops_unasked,
        ]
        if with_tokenizer:
            tokenizer = self._tokenizer()
            backend = getattr(tokenizer, "backend_tokenizer", None)
            rules = backend.to_str() if backend else tokenizer.get_vocab()
            parts += [rules, tokenizer.chat_template or DEFAULT_TEMPLATE]
            parts += [tokenizer.all_special_tokens, tokenizer.bos_token_id, tokenizer.eos_token_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def documents(self, example: Example, counts: Counter[str]) -> Iterator[tuple[list[int], list[int]]]:
        """Yield an example's documents as ids and labels. `counts` tallies those that were split, cut or dropped."""
        if self._drops_unasked and isinstance(example, Conversation) and example.asks_nothing:
            counts["unasked"] += 1
            return
        tokens = self._tokenize(example, counts)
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

    def _tokenize(self, example: Example, counts: Counter[str]) -> Tokens:
        if isinstance(example, Conversation):
            return self._chat.encode(example, counts)
        return self._encode_text(example) if isinstance(example, Text) else example

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer(), self._data)

    def _encode_text(self, example: Text) -> Tokens:
        if not example.text.strip():
            return Tokens([])
        tokenizer = self._tokenizer()
        ids = list(tokenizer(example.text, add_special_tokens=example.begins, verbose=False)["input_ids"])
        if ids[:2] == [tokenizer.bos_token_id] * 2:
            del ids[0]
        has_end = ids[-1:] == [tokenizer.eos_token_id]
        if example.ends and tokenizer.eos_token_id is not None and not has_end:
            ids.append(tokenizer.eos_token_id)
        elif has_end and not example.ends:
            del ids[-1]
        return Tokens(ids)
