"""Keeping a turn marker such as <|im_end|> as plain text when a message mentions it.

A tokenizer turns the text of a special token into that token wherever the text appears. To prevent this, a Unicode
noncharacter is inserted after the first character of each marker that a message mentions. Neither the tokenizer nor our
search for stop tokens then recognises the marker. A copy of the tokenizer removes the noncharacter during
normalization, and tokenizes the marker like any other word.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, normalizers

from launcher.data.chat.stops import Stops, control_tokens
from launcher.data.examples import Conversation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HIDER = "\ufdd0"
_NAMES_A_BOUNDARY = re.compile(
    r"(start|begin|end)[\W_]*(of)?[\W_]*(text|turn|sentence|header)|im_(start|end|sep)"
    r"|^\W*(system|developer|user|assistant|tool|observation|eo[stm](_id)?|bos|start|end|return|call|/?inst)\W*$",
    re.IGNORECASE,
)
# Matches special tokens such as <think>, which are part of a reply and do not separate turns. When a message contains
# such a token, it stays a special token and is not escaped as plain text.
_NAMES_A_PART_OF_A_REPLY = re.compile("think|thought|reason|channel", re.IGNORECASE)


class Literals:
    """Makes turn markers such as <|im_end|> tokenize as plain text when they occur inside a message.

    `hidden` escapes the markers, and `tokenizer_for` returns a tokenizer that can read the escaped text.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stops: Stops) -> None:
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
        """Escape every turn marker, such as <|im_end|>, in a conversation, so that it is tokenized as plain text.

        A conversation that contains no marker is returned as the same object.
        """
        has_only_words = not conversation.tools and all(len(message) == 2 for message in conversation.messages)
        if has_only_words and not any(self._pattern.search(message["content"]) for message in conversation.messages):
            return conversation
        parts = [conversation.messages, conversation.tools, list(conversation.written_arguments)]
        hidden = self._hidden_within(parts)
        if hidden == parts:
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

    def tokenizer_for(self, text: str) -> "PreTrainedTokenizerBase":
        return self._spelling_tokenizer if _HIDER in text else self._tokenizer

    @cached_property
    def _spelling_tokenizer(self) -> "PreTrainedTokenizerBase":
        if not self._tokenizer.is_fast:
            raise ValueError("a message mentions one of the template's markers, which this tokenizer cannot spell out")
        tokenizer = copy.deepcopy(self._tokenizer)
        backend = tokenizer.backend_tokenizer
        # To tokenize a marker such as <|im_end|> as plain text, we insert `_HIDER` into it, and the tokenizer's
        # normalizer removes `_HIDER` again. But an added token with `normalized=True` is matched after the normalizer
        # has run, and would still be recognised. So add such tokens again with `normalized=False`.
        for token in backend.get_added_tokens_decoder().values():
            if token.normalized and token.content in self._markers:
                edges = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
                backend.add_tokens([AddedToken(token.content, normalized=False, special=token.special, **edges)])
        existing = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_HIDER, ""), *existing])
        return tokenizer


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
