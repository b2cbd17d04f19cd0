"""Applying `data.system_prompt` and `data.template_args` in training, and building them into the saved chat template.

The Jinja that is added to a template uses only literals, `if` and `set`, so that llama.cpp can run it too.
"""

import copy
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.data.chat.rendering import Rendering
from launcher.data.chat.template import DIALECTS, ChatTemplate
from launcher.data.examples import Conversation
from launcher.data.images.files import IMAGE_MARK, ImageFile
from launcher.data.messages import Message
from launcher.recipe.schema import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A chat template's Jinja text or, for a model that has several templates, a dict from name to Jinja text.
Template = str | dict[str, str]

_WHERE_ABSENT = "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}{%- set messages = "
_END = " %}{%- endif %}"
# Jinja expressions for the first turn's content, for the text that it opens with (if any), and for its other parts.
_FIRST = "messages[0]['content']"
_OPENING_TEXT = f"({_FIRST} if {_FIRST} is string else ({_FIRST}[0]['text'] if {_FIRST}[0]['type'] == 'text' else ''))"
_OTHER_PARTS = f"([] if {_FIRST} is string else ({_FIRST}[1:] if {_FIRST}[0]['type'] == 'text' else {_FIRST}))"
# Jinja expressions that add a system prompt to a chat template's `messages`. They are tried in order until one works.
# PROMPT is a placeholder for the prompt. The last two are for a chat template that has no system role. They put the
# prompt into the user's first turn, whose content is a string or, with images, a list of parts.
_REWRITES = (
    "[{'role': 'system', 'content': PROMPT}] + messages",
    "[{'role': 'system', 'content': [{'type': 'text', 'text': PROMPT}]}] + messages",
    "[{'role': 'user', 'content': PROMPT + '\\n\\n' + messages[0]['content']}] + messages[1:]",
    f"[{{'role': 'user', 'content': [{{'type': 'text', 'text': PROMPT + '\\n\\n' + {_OPENING_TEXT}}}]"
    f" + {_OTHER_PARTS}}}] + messages[1:]",
)
_ARGUMENT = re.compile(r'\{%- if (\w+) is not defined %\}\{%- set \1 = (?:"(?:[^"\\]|\\.)*"|[^"%])*? %\}\{%- endif %\}')
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_TURNS = [{"role": role, "content": f"Turn {at}."} for at, role in enumerate(("user", "assistant", "user"))]


def with_system_prompt(conversation: Conversation, prompt: str | None) -> Conversation:
    if not prompt or conversation.messages[0]["role"] in ("system", "developer"):
        return conversation
    messages = [{"role": "system", "content": prompt}, *conversation.messages]
    return replace(conversation, messages=messages, replies=[turn + 1 for turn in conversation.replies])


def template_with_system_prompt(
    tokenizer: "PreTrainedTokenizerBase", template: Template, data: DataSection
) -> Template | None:
    """Return a copy of a chat template with `data.system_prompt` built in as the default system prompt.

    In training, shardfit adds the system prompt to each conversation that has no system turn. The copy must render such
    a conversation as the same text that the model was trained on. Returns None if no such copy can be made.
    """
    trial = copy.copy(tokenizer)
    plain = without_system_prompt(template)
    trial.chat_template = plain
    chats = [[*_TURNS, _TURNS[1]], *_chats_with_images(ChatTemplate(trial, data))]
    try:
        trained = [_as_trained(ChatTemplate(trial, data), messages, data.system_prompt) for messages in chats]
    except ValueError:
        return None
    for rewrite in _REWRITES:
        prelude = _WHERE_ABSENT + rewrite.replace("PROMPT", _literal(data.system_prompt)) + _END
        trial.chat_template = _beginning_with(prelude, plain)
        if all(_can_render_as(ChatTemplate(trial, data), *pair) for pair in zip(chats, trained, strict=True)):
            return trial.chat_template
    return None


def _chats_with_images(template: ChatTemplate) -> list[list[Message]]:
    """Return trial conversations with an image before and after the text, or none if the template takes only text."""
    question, reply = _TURNS[:2]
    contents = (IMAGE_MARK + question["content"], question["content"] + IMAGE_MARK)
    chats = [[question | {"content": content}, reply] for content in contents]
    with suppress(ValueError):
        text = _as_trained(template, chats[0], None)
        if "'type': 'image'" not in text and text != _as_trained(template, [question, reply], None):
            return chats
    return []


def _as_trained(template: ChatTemplate, messages: list[Message], system_prompt: str | None) -> str:
    """Render a trial conversation as training would. Rendering opens no image, so its images need not exist."""
    images = (ImageFile("", Path()),) * messages[0]["content"].count(IMAGE_MARK)
    conversation = Conversation(messages, None, list(range(1, len(messages), 2)), images=images)
    return Rendering.of(template, with_system_prompt(conversation, system_prompt), set()).text


def _can_render_as(template: ChatTemplate, messages: list[Message], text: str) -> bool:
    """Return whether the template renders `messages` as `text` in at least one of the message formats, `DIALECTS`."""
    for dialect in DIALECTS:
        with suppress(ValueError):
            if template.render(dialect.translate(messages), None) == text:
                return True
    return False


def template_with_arguments(template: Template, arguments: dict[str, Any]) -> Template:
    """Return a copy of a chat template in which `arguments` are the default values of the template's variables."""
    if isinstance(template, dict):
        return {name: str(template_with_arguments(text, arguments)) for name, text in template.items()}
    preludes = {}
    while earlier := _ARGUMENT.match(template):
        preludes[earlier[1]] = earlier[0]
        template = template[earlier.end() :]
    for name, value in arguments.items():
        if name.isidentifier() and name in template:
            preludes[name] = f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)}{_END}"
    return "".join(preludes.values()) + template


def system_prompt_in(template: Template | None) -> str | None:
    """Return the system prompt that `template_with_system_prompt` built into a chat template, or None."""
    return _split(_default_of(template))[0] if template else None


def without_system_prompt(template: Template) -> Template:
    if isinstance(template, dict):
        return {name: _split(text)[1] for name, text in template.items()}
    return _split(template)[1]


def _split(template: str) -> tuple[str | None, str]:
    """Return a chat template's built-in system prompt (or None), and the template with that prompt removed."""
    if template.startswith(_WHERE_ABSENT.partition("[0]")[0]) and _END in template:
        opening, quote, rest = template.partition('"')
        if "{%- set messages = [" in opening and _END not in opening:
            with suppress(ValueError):
                prompt, length = json.JSONDecoder(strict=False).raw_decode(quote + rest)
                return prompt, rest[length - 1 :].partition(_END)[2]
    return None, template


def _default_of(template: Template) -> str:
    return template.get("default", "") if isinstance(template, dict) else template


def _beginning_with(prelude: str, template: Template) -> Template:
    if isinstance(template, dict):
        return {name: prelude + text for name, text in template.items()}
    return prelude + template


def _literal(value: Any) -> str:
    """Return a value as a Jinja literal. Strings are escaped, so that nothing in them is executed."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    return "none" if value is None else json.dumps(value)
