"""What an inference server needs besides the weights: the run's tokenizer, chat template and stop tokens."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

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
    """A trained model's tokenizer and stop tokens, as `generate` uses them and as `export` writes them."""

    spec: ModelSpec
    # The tokenizer with the run's added tokens and chat template, or None if the model has no tokenizer.
    tokenizer: Any
    # The stop tokens in the model's generation config.
    declared_stops: list[int]
    # The ids of stop tokens that are missing from the model's generation config. Training used these tokens to end a
    # plain-text document or an assistant's reply.
    added_stops: list[int]

    @classmethod
    def of(cls, spec: ModelSpec, data: DataSection, has_conversations: bool) -> "Serving":
        declared = spec.source.stop_tokens()
        if not spec.source.has_tokenizer():
            return cls(spec, tokenizer=None, declared_stops=declared, added_stops=[])
        tokenizer = spec.tokenizer(data.chat_template)
        trained = [tokenizer.eos_token_id]
        if has_conversations:
            tokenizer.chat_template = tokenizer.chat_template or DEFAULT_TEMPLATE
            for has_tools in (False, True):
                trained += find_stops(ChatTemplate(tokenizer, data), declared, has_tools).of_template
        # A tokenizer that came from an earlier fine-tune may have a default system prompt, or default arguments, built
        # into its chat template. Keep those defaults, even if the present training data is plain text.
        has_defaults = spec.source.has_other_tokenizer or system_prompt_in(tokenizer.chat_template)
        if tokenizer.chat_template and (has_conversations or has_defaults):
            tokenizer.chat_template = with_defaults(tokenizer, tokenizer.chat_template, data)
        added = [token for token in dict.fromkeys(trained) if token not in (None, *declared)]
        return cls(spec, tokenizer=tokenizer, declared_stops=declared, added_stops=added)

    @property
    def stops(self) -> list[int]:
        return [*self.declared_stops, *self.added_stops]

    @cached_property
    def replaced_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The base model's tokenizer, if the run replaced it with another tokenizer.

        The replacement comes from an adapter, or from a model that shardfit trained earlier. The value is None if there
        was no replacement, or if the base model has no tokenizer.
        """
        base = self.spec.source.as_published()
        return base.tokenizer(None) if self.spec.source.has_other_tokenizer and base.has_tokenizer() else None

    def new_token_ids(self) -> dict[str, int]:
        """Return the BOS, EOS and padding ids that differ from the base model's, under keys like `eos_token_id`."""
        if self.tokenizer is None:
            return {}
        roles: list[str] = [role for role in _ROLES if role in self.spec.settings.special_tokens]
        base = self.replaced_tokenizer
        if base is not None:
            roles += [role for role in _ROLES if getattr(self.tokenizer, role) not in (None, getattr(base, role))]
        return {f"{role}_id": getattr(self.tokenizer, f"{role}_id") for role in roles}

    def generation_settings(self) -> dict[str, Any]:
        """Return the content of the trained model's generation_config.json."""
        settings = self.spec.source.generation_settings()
        # Remove this key, because it would make transformers let config.json override generation_config.json.
        settings.pop("_from_model_config", None)
        stops = self.stops if self.added_stops else settings.get("eos_token_id")
        return settings | self.new_token_ids() | {"eos_token_id": stops}


def with_defaults(tokenizer: PreTrainedTokenizerBase, template: Template, data: DataSection) -> Template:
    """Return a chat template that uses the run's system prompt and template arguments when a request gives none."""
    data = data.model_copy(update={"system_prompt": data.system_prompt or system_prompt_in(template)})
    template = template_with_arguments(without_system_prompt(template), data.template_args)
    if not data.system_prompt:
        return template
    if with_prompt := template_with_system_prompt(tokenizer, template, data):
        return with_prompt
    log.warning("this chat template cannot be made to add data.system_prompt, so send it with each request.")
    return template
