"""Converting a conversation to token ids and training labels."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from launcher.data.chat.intent import as_meant
from launcher.data.chat.literals import Literals
from launcher.data.chat.passages import mark
from launcher.data.chat.rendering import Rendering
from launcher.data.chat.spans import Span, target_spans
from launcher.data.chat.stops import Stops, find_stops
from launcher.data.chat.template import DIALECTS, ChatTemplate
from launcher.data.examples import NO_TARGET, Conversation, Tokens
from launcher.data.images.expanding import ExpandedText
from launcher.data.images.files import IMAGE_MARK
from launcher.data.windows import added_around, tokenize_in_windows
from launcher.recipe.schema import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from launcher.data.images.processor import Processor

# These two patterns detect a message whose text was already rendered by a chat template. The first matches a turn
# marker at the start, such as <|im_start|>. The second matches a generation prompt at the end, such as [/INST].
_HEADING = re.compile(r"\s*(<s>|<bos>)?\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>)")
_ASKS_FOR_A_REPLY = re.compile(r"(\[/INST\]|[>|\uff5c](assistant|model)\W*(end_header_id\W*)?)\s*\Z", re.IGNORECASE)


class ChatEncoder:
    """Tokenizes conversations. Raises ValueError for a conversation that the chat template cannot render."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        data: DataSection,
        declared_stops: Collection[int],
        processor: "Processor | None" = None,
    ) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, data)
        self._train_on = data.train_on
        self._stops = cache(lambda has_tools: find_stops(self._template, declared_stops, has_tools))
        self._literals = cache(lambda has_tools: Literals(tokenizer, self._stops(has_tools)))

    def encode(self, conversation: Conversation, notes: set[str]) -> Tokens:
        """Tokenize and label a conversation.

        For each warning that applies to the conversation, the warning's key from `notes.py` is added to the set
        `notes`.
        """
        has_tools = bool(conversation.tools)
        stops = self._stops(has_tools)
        literals = self._literals(has_tools)
        conversation = _without_trailing_stops(as_meant(conversation, notes), stops)
        if self._train_on == "last":
            conversation = replace(conversation, replies=conversation.replies[-1:])
        images = conversation.images
        if _is_rendered(conversation, stops) and not images:
            notes.add("rendered")
            text, spans = self._joined(conversation, stops, literals)
        else:
            hidden = literals.hidden(conversation)
            if any(_is_rendered_otherwise(message["content"]) for message in conversation.messages):
                notes.add("rendered otherwise")
            elif hidden is not conversation:
                notes.add("markers")
            rendering = Rendering.of(self._template, hidden, notes)
            notes.update(rendering.losses())
            conversation = rendering.conversation
            text = rendering.text
            spans = list(target_spans(conversation, text, rendering.located, stops, rendering.generation_prompt))
        last = spans[-1] if spans else None
        if last and last.missing_stop is not None and last.turn == len(conversation.messages) - 1:
            # The chat template wrote no stop token after the last reply, so append one.
            text = text[: last.end] + self._tokenizer.convert_ids_to_tokens(last.missing_stop)
            spans[-1] = Span(last.turn, last.start, len(text))
        if not self._processor:
            return self._labelled(text, spans, literals.tokenizer_for(text))
        start = start_added_by_processor(self._tokenizer, text)
        expanded = ExpandedText(start + text, images, self._processor)
        spans = [
            replace(span, start=expanded.shifted(len(start) + span.start), end=expanded.shifted(len(start) + span.end))
            for span in spans
        ]
        return expanded.with_placements(self._labelled(expanded.text, spans, literals.tokenizer_for(text)))

    def image_text(self) -> str:
        """Return what the chat template writes for an image, such as `<|vision_start|><|image_pad|><|vision_end|>`.

        If the template cannot write images, return only the processor's placeholder, such as `<|image_pad|>`.
        """
        assert self._processor
        placeholder = self._processor.placeholder
        with suppress(ValueError):
            message = {"role": "user", "content": f"{mark(0)}{IMAGE_MARK}{mark(1)}"}
            text = self._template.render(DIALECTS[0].translate([message]), None)
            written = text.partition(mark(0))[2].partition(mark(1))[0]
            if written.count(placeholder) == 1:
                return written
        return placeholder

    def _joined(self, conversation: Conversation, stops: Stops, literals: Literals) -> tuple[str, list[Span]]:
        """Append the reply to an already rendered prompt. Return the joined text and the reply's character span."""
        prompt, reply = (message["content"] for message in conversation.messages)
        if stops.has_start_token and not prompt.startswith(self._tokenizer.bos_token):
            prompt = self._tokenizer.bos_token + prompt
        text = prompt + literals.hidden_text(reply.removesuffix(stops.closing)) + stops.closing
        return text, [Span(1, len(prompt), len(text), stops.after_reply)]

    def _labelled(self, text: str, spans: list[Span], tokenizer: "PreTrainedTokenizerBase") -> Tokens:
        """Tokenize the text, and label the tokens that overlap the character spans."""
        # Tokenize the whole conversation and not each turn separately, so that the tokens are the same as at inference.
        # No start token is added, because the chat template writes its own.
        ids, offsets = tokenize_in_windows(tokenizer, text)
        if self._train_on == "all":
            return Tokens(ids.tolist(), ids.tolist())
        if offsets is None:
            raise ValueError("this tokenizer cannot say where its tokens lie; use data.train_on=all or give input_ids")
        starts, ends = np.ascontiguousarray(offsets.T)
        labels = np.full_like(ids, NO_TARGET)
        for span in spans:
            first = ends.searchsorted(span.start, "right")
            stop = starts.searchsorted(span.end)
            if stop > first and text[span.end : ends[stop - 1]].strip():
                # The reply's last token extends past the reply, into the next turn's header. The model must not learn
                # to write that header, so this token gets no label.
                labels[first : stop - 1] = ids[first : stop - 1]
                continue
            labels[first:stop] = ids[first:stop]
            if span.missing_stop is not None and stop < len(ids):
                labels[stop] = span.missing_stop
        return Tokens(ids.tolist(), labels.tolist())


def start_added_by_processor(tokenizer: "PreTrainedTokenizerBase", text: str) -> str:
    """Return the start token (BOS) that an image-text model's processor would add to a rendered conversation, or "".

    The processor lets the tokenizer add a start token only if the conversation, `text`, does not already begin with
    one. For example, Gemma's chat template writes the start token itself.
    """
    start = "".join(tokenizer.convert_ids_to_tokens(added_around(tokenizer)[0]))
    return "" if text.startswith(start) else start


def _without_trailing_stops(conversation: Conversation, stops: Stops) -> Conversation:
    """Remove any stop token that a reply's text ends with, since the chat template would add a second one."""
    messages = list(conversation.messages)
    for turn in conversation.replies:
        content = messages[turn]["content"].rstrip()
        matches = list(stops.pattern.finditer(content, max(0, len(content) - 64)))
        if matches and matches[-1].end() == len(content) and content[: matches[-1].start()].strip():
            messages[turn] = messages[turn] | {"content": content[: matches[-1].start()]}
    return replace(conversation, messages=messages)


def _is_rendered(conversation: Conversation, stops: Stops) -> bool:
    """Return whether the conversation has just two messages: an already rendered prompt, and a reply.

    A prompt counts as already rendered if it ends with this chat template's generation prompt, such as
    `<|im_start|>assistant`.
    """
    first = conversation.messages[0]
    ending = stops.generation_prompt.strip()
    is_pair = len(conversation.messages) == 2 and conversation.replies == [1] and not conversation.tools
    is_plain = is_pair and first["role"] == "user" and len(conversation.messages[1]) == 2
    return is_plain and bool(re.search(r"<[^<>\s]+>|\[/INST\]", ending)) and first["content"].rstrip().endswith(ending)


def _is_rendered_otherwise(content: str) -> bool:
    """Return whether a message's text looks like the output of another model's chat template.

    An example is `[INST] Hello [/INST]`, which opens with a turn marker and ends by prompting for a reply.
    """
    return bool(_HEADING.match(content) and _ASKS_FOR_A_REPLY.search(content[-64:]))
