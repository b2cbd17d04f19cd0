"""`data.system_prompt`: for the conversations that have no system turn, in training and in the saved template."""

import copy
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.data.chat.rendering import Rendering
from launcher.data.chat.template import DIALECTS, ChatTemplate
from launcher.data.examples import Conversation
from launcher.recipe.schema import DataSection

_WHERE_ABSENT = "{%- if messages and messages[0]['role'] not in ('system', 'developer') %}{%- set messages = "
# What the turns become, with the prompt for {0}. The last is for a template that has no system turn.
_REWRITES = (
    "[dict(role='system', content={0})] + messages",
    "[dict(role='system', content=[dict(type='text', text={0})])] + messages",
    "[dict(messages[0], content={0} + '\\n\\n' + messages[0]['content'])] + messages[1:]",
)
_TURNS = [{"role": role, "content": f"Turn {at}."} for at, role in enumerate(("user", "assistant", "user"))]


def with_system_prompt(conversation: Conversation, prompt: str | None) -> Conversation:
    if not prompt or conversation.messages[0]["role"] in ("system", "developer"):
        return conversation
    messages = [{"role": "system", "content": prompt}, *conversation.messages]
    return replace(conversation, messages=messages, replies=[turn + 1 for turn in conversation.replies])


def template_with_system_prompt(tokenizer: Any, data: DataSection) -> str | dict[str, str] | None:
    """Make a template that adds the prompt itself, as training did. None if this one cannot be made to."""
    conversation = with_system_prompt(Conversation([*_TURNS, _TURNS[1]], None, [1, 3]), data.system_prompt)
    trained, own = Rendering.of(ChatTemplate(tokenizer, data), conversation, set()).text, tokenizer.chat_template
    trial = copy.deepcopy(tokenizer)
    for rewrite in _REWRITES:
        # Jinja reads a JSON string as the same text, so nothing in the prompt is run.
        prelude = _WHERE_ABSENT + rewrite.format(json.dumps(data.system_prompt, ensure_ascii=False)) + " %}{%- endif %}"
        trial.chat_template = {name: prelude + own[name] for name in own} if isinstance(own, dict) else prelude + own
        for dialect in DIALECTS:
            with suppress(ValueError):
                if ChatTemplate(trial, data).render(dialect.translate([*_TURNS, _TURNS[1]]), None) == trained:
                    return trial.chat_template
    return None
