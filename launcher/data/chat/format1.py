"""Conversations as the runs of format 1 tokenized them. They resume only on the same tokens: leave this be."""

import bisect
from typing import Any

from launcher.data.chat.rendering import with_system_as_user
from launcher.data.chat.template import ChatTemplate
from launcher.data.examples import NO_TARGET, Conversation, Tokens
from launcher.recipe.schema import DataSection

# Private-use characters, which no template treats specially and no reply begins or ends with.
_MARKER = "\ue000\ue001"


class Format1Encoder:
    """Tokenizes conversations. Raises ValueError for one that the template cannot express."""

    def __init__(self, tokenizer: Any, data: DataSection) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, data)
        self._render = self._template.render
        self._replies_only = data.train_on == "replies"
        added = tokenizer.added_tokens_decoder.items()
        self._end_tokens = {index for index, token in added if token.special} | set(tokenizer.all_special_ids)

    def encode(self, conversation: Conversation, notes: set[str]) -> Tokens:
        try:
            text = self._whole_text(conversation)
        except ValueError:
            if not (moved := with_system_as_user(self._template, conversation)):
                raise
            conversation, text = moved, self._whole_text(moved)
            notes.add("moved")
        # The template writes its own start token, and the text is tokenized whole, as it is at inference.
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = list(encoding["input_ids"])
        if not self._replies_only:
            return Tokens(ids, list(ids))
        if "offset_mapping" not in encoding:
            raise ValueError("this tokenizer cannot say where its tokens lie; use data.train_on=all or give input_ids")
        starts = [start for start, _ in encoding["offset_mapping"]]
        ends = [end for _, end in encoding["offset_mapping"]]
        labels = [NO_TARGET] * len(ids)
        for turn in conversation.replies:
            start, end, is_closed = self._reply_span(conversation, turn, text)
            first, stop = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            if is_closed:
                labels[first:stop] = ids[first:stop]
                continue
            closer = stop
            while closer < len(ids) and not text[starts[closer] : ends[closer]].strip():
                closer += 1
            if closer < len(ids) and ids[closer] in self._end_tokens:
                stop = closer + 1
            elif turn == len(conversation.messages) - 1 and self._tokenizer.eos_token_id is not None:
                # The template ends the last reply with nothing, and the model must still learn to stop.
                ids[stop:] = [self._tokenizer.eos_token_id]
                stop += 1
                labels[stop - 1 :] = [NO_TARGET]
            labels[first:stop] = ids[first:stop]
        return Tokens(ids, labels)

    def _whole_text(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, conversation.tools
        text = self._render(messages, tools)
        given = [message for message in messages if message["role"] in ("system", "developer", "tool")]
        lost = [f"the {message['role']} turn" for message in given if not self._shows(message, conversation, text)]
        lost += ["the tools"] if tools and self._render(messages, None) == text else []
        if any(message.get("tool_calls") for message in messages) and not self._differs_without_calls(
            conversation, text
        ):
            lost.append("the tool calls")
        if lost:
            raise ValueError(f"the chat template leaves out {lost[0]}; set data.chat_template to one that has it")
        return text

    def _shows(self, message: dict[str, Any], conversation: Conversation, text: str) -> bool:
        if message["content"].strip() in text:
            return True
        marked = [other | {"content": _MARKER} if other is message else other for other in conversation.messages]
        return self._render(marked, conversation.tools) != text

    def _differs_without_calls(self, conversation: Conversation, text: str) -> bool:
        bare = [
            {key: value for key, value in message.items() if key != "tool_calls"} for message in conversation.messages
        ]
        try:
            return self._render(bare, conversation.tools) != text
        except ValueError:
            return True

    def _reply_span(self, conversation: Conversation, turn: int, text: str) -> tuple[int, int, bool]:
        """Find the characters that change when a reply is swapped for a marker, and whether they hold its end token."""
        messages, tools = list(conversation.messages), conversation.tools
        if messages[turn].get("tool_calls") and turn:
            # A call may be written and ended otherwise than a reply, and what follows may depend on it.
            before, upto = self._render(messages[:turn], tools, True), self._render(messages[: turn + 1], tools)
            if text.startswith(upto) and upto.startswith(before):
                return len(before), len(upto.rstrip()), True
        messages[turn] = {"role": "assistant", "content": _MARKER}
        before, found, after = self._render(messages, tools).partition(_MARKER)
        if not found:
            raise ValueError(f"the chat template leaves out the reply in messages[{turn}]; set data.chat_template")
        start, opening = _shared_start(before, text), conversation.messages[turn]["content"].strip()[:64]
        end = len(text) - _shared_start(after[::-1], text[start:][::-1])
        # A reasoning template writes <think> for every reply, and this one may itself begin with it.
        own = text.find(opening, max(0, start - len(opening) + 1), start + len(opening) - 1)
        return (own if 0 <= own < start and not text.startswith(opening, start) else start), end, False


def _shared_start(one: str, other: str) -> int:
    """Count the characters that two texts begin with alike."""
    return bisect.bisect(range(min(len(one), len(other))), False, key=lambda at: one[: at + 1] != other[: at + 1])
