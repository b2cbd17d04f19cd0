"""What a server needs beside the weights: the tokenizer and template as trained, and the tokens to stop at."""

import logging
from dataclasses import dataclass
from typing import Any

from launcher.data.chat.stops import find_stops
from launcher.data.chat.system_prompt import (
    Template,
    system_prompt_in,
    template_with_arguments,
    template_with_system_prompt,
    without_system_prompt,
)
from launcher.data.chat.template import DEFAULT_TEMPLATE, ChatTemplate
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import DataSection

log = logging.getLogger(__name__)

_ROLES = ("bos_token", "eos_token", "pad_token")


@dataclass(frozen=True)
class Serving:
    # None if the model has none.
    tokenizer: Any
    # The stop tokens that the model came with, and those that training ended texts and replies with besides.
    declared_stops: list[int]
    added_stops: list[int]

    @classmethod
    def of(cls, spec: ModelSpec, data: DataSection, has_conversations: bool) -> "Serving":
        declared = spec.source.stop_tokens()
        if not spec.source.has_tokenizer():
            return cls(None, declared, [])
        tokenizer = spec.tokenizer(data.chat_template)
        trained = [tokenizer.eos_token_id]
        if has_conversations:
            tokenizer.chat_template = tokenizer.chat_template or DEFAULT_TEMPLATE
            for has_tools in (False, True):
                trained += find_stops(ChatTemplate(tokenizer, data), declared, has_tools).of_template
        # A chat model that goes on with plain text keeps the defaults of its template.
        has_defaults = spec.source.has_other_tokenizer or system_prompt_in(tokenizer.chat_template)
        if tokenizer.chat_template and (has_conversations or has_defaults):
            tokenizer.chat_template = with_defaults(tokenizer, tokenizer.chat_template, data)
        return cls(tokenizer, declared, [token for token in dict.fromkeys(trained) if token not in (None, *declared)])

    @property
    def stops(self) -> list[int]:
        return [*self.declared_stops, *self.added_stops]

    def new_token_ids(self, spec: ModelSpec) -> dict[str, int]:
        """Give the ids of the start, end and padding tokens that are not the base model's."""
        if self.tokenizer is None:
            return {}
        roles: list[str] = [role for role in _ROLES if role in spec.settings.special_tokens]
        if spec.source.has_other_tokenizer and (base := spec.source.as_published()).has_tokenizer():
            published = base.tokenizer(None)
            roles += [role for role in _ROLES if getattr(self.tokenizer, role) not in (None, getattr(published, role))]
        return {f"{role}_id": getattr(self.tokenizer, f"{role}_id") for role in roles}

    def generation_settings(self, spec: ModelSpec) -> dict[str, Any]:
        """Give the result's generation_config.json."""
        settings = spec.source.generation_settings()
        settings.pop("_from_model_config", None)  # With it, transformers lets the model's config outrank this one.
        stops = self.stops if self.added_stops else settings.get("eos_token_id")
        return settings | self.new_token_ids(spec) | {"eos_token_id": stops}


def with_defaults(tokenizer: Any, template: Template, data: DataSection) -> Template:
    """Make a template write what training did for a request that has no system turn and sets no variables."""
    data = data.model_copy(update={"system_prompt": data.system_prompt or system_prompt_in(template)})
    template = template_with_arguments(without_system_prompt(template), data.template_args)
    if not data.system_prompt:
        return template
    if with_prompt := template_with_system_prompt(tokenizer, template, data):
        return with_prompt
    log.warning("this chat template cannot be made to add data.system_prompt, so send it with each request.")
    return template
