"""Keeping a turn marker such as <|im_end|> as text, where a message mentions it.

A tokenizer finds its special tokens before anything else, wherever they stand. So each mention gets a noncharacter
after its first letter, which hides it from that search and from ours for stop tokens. A copy of the tokenizer takes
the noncharacter out again when it normalizes, and then spells the marker like any other word in that place.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, normalizers

from launcher.data.chat.stops import Stops, control_tokens
from launcher.data.examples import Conversation

_HIDER = "\ufdd0"
_NAMES_A_BOUNDARY = re.compile(
    r"(start|begin|end)[\W_]*(of)?[\W_]*(text|turn|sentence|header)|im_(start|end|sep)"
    r"|^\W*(system|developer|user|assistant|tool|observation|eo[stm](_id)?|bos|start|end|return|call|/?inst)\W*$",
    re.IGNORECASE,
)
# A template may write these around a reply, but they are the reply's own.
_NAMES_A_PART_OF_A_REPLY = re.compile("think|thought|reason|channel", re.IGNORECASE)


class Literals:
    def __init__(self, tokenizer: Any, stops: Stops) -> None:
        self._tokenizer = tokenizer
        controls = set(control_tokens(tokenizer).values()) | ({tokenizer.unk_token} - {None})
        self._markers = {
            text
            for text in controls
            if text in (*stops.separators, tokenizer.bos_token, tokenizer.eos_token)
            or stops.pattern.fullmatch(text)
            or _NAMES_A_BOUNDARY.search(text)
            if len(text) > 1 and not _NAMES_A_PART_OF_A_REPLY.search(text)
        }
        self._pattern = _any_of(self._markers)

    def hidden(self, conversation: Conversation) -> Conversation:
        """Hide the markers in all of a conversation's text. If there are none, it is returned itself."""
        has_only_words = not conversation.tools and all(len(message) == 2 for message in conversation.messages)
        if has_only_words and not any(self._pattern.search(message["content"]) for message in conversation.messages):
            return conversation
        parts = [conversation.messages, conversation.tools, list(conversation.written_arguments)]
        if (hidden := self._hidden_within(parts)) == parts:
            return conversation
        return replace(conversation, messages=hidden[0], tools=hidden[1], written_arguments=hidden[2])

    def hidden_text(self, text: str) -> str:
        return self._pattern.sub(lambda marker: f"{marker[0][0]}{_HIDER}{marker[0][1:]}", text)

    def _hidden_within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._hidden_within(child) for key, child in value.items()}
        if isinstance(value, list):
            return list(map(self._hidden_within, value))
        return self.hidden_text(value) if isinstance(value, str) else value

    def tokenizer_for(self, text: str) -> Any:
        return self._spelling_tokenizer if _HIDER in text else self._tokenizer

    @cached_property
    def _spelling_tokenizer(self) -> Any:
        if not self._tokenizer.is_fast:
            raise ValueError("a message mentions one of the template's markers, which this tokenizer cannot spell out")
        tokenizer = copy.deepcopy(self._tokenizer)
        backend = tokenizer.backend_tokenizer
        # A token that is looked for after normalizing would be found all the same.
        for token in backend.get_added_tokens_decoder().values():
            if token.normalized and token.content in self._markers:
                edges = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
                backend.add_tokens([AddedToken(token.content, normalized=False, special=token.special, **edges)])
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_HIDER, ""), *own])
        return tokenizer


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
