"""What a server needs beside the weights: the tokenizer as trained, the tokens to stop at, and what it cannot load."""

import logging
from dataclasses import dataclass
from typing import Any

from launcher.data.chat.stops import find_stops
from launcher.data.chat.system_prompt import template_with_system_prompt
from launcher.data.chat.template import DEFAULT_TEMPLATE, ChatTemplate
from launcher.model.adapters import holds_embeddings, peft_can_only_merge
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import DataSection

log = logging.getLogger(__name__)

# The values of vLLM's --max-lora-rank, from its default on.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Serving:
    # None if the model has none.
    tokenizer: Any
    # The base model's stop tokens, and those that training ended texts and replies with besides.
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
            if data.system_prompt and (template := template_with_system_prompt(tokenizer, data)):
                tokenizer.chat_template = template
            elif data.system_prompt:
                log.warning(
                    "this chat template cannot be made to add data.system_prompt, so send it with each request."
                )
        return cls(tokenizer, declared, [token for token in dict.fromkeys(trained) if token not in (None, *declared)])

    @property
    def stops(self) -> list[int]:
        return [*self.declared_stops, *self.added_stops]

    def new_token_ids(self, spec: ModelSpec) -> dict[str, int]:
        roles = spec.settings.special_tokens.keys() & {"bos_token", "eos_token", "pad_token"}
        return {} if self.tokenizer is None else {f"{role}_id": getattr(self.tokenizer, f"{role}_id") for role in roles}

    def generation_settings(self, spec: ModelSpec) -> dict[str, Any]:
        """Give the result's generation_config.json."""
        settings = spec.source.generation_settings()
        settings.pop("_from_model_config", None)  # With it, transformers lets the model's config outrank this one.
        stops = self.stops if self.added_stops else settings.get("eos_token_id")
        return settings | self.new_token_ids(spec) | {"eos_token_id": stops}

    def adapter_notes(self, spec: ModelSpec) -> list[str]:
        """Say what a server must be told to load this adapter, or why it must be merged first."""
        if not spec.adapter:
            return []
        if reason := _why_vllm_cannot_load(spec):
            return [f"To serve this result, merge it first, with `shardfit export --merge`: {reason}."]
        notes, rank = [], _highest_rank(spec.adapter.config)
        if rank > _VLLM_RANKS[0]:
            notes.append(f"vLLM loads this adapter with --max-lora-rank {min(r for r in _VLLM_RANKS if r >= rank)}.")
        if spec.adapter.config.target_parameters:
            notes.append(
                "vLLM loads an adapter on fused experts only for some families. For the others, start it with "
                "--enable-mixed-moe-lora-format and load this with is_3d_lora_weight, or use `shardfit export --merge`."
            )
        if self.added_stops:
            added = ", ".join(self.tokenizer.convert_ids_to_tokens(self.added_stops))
            notes.append(
                f"Replies end with {added}, where the base model does not stop, and an adapter's "
                f"generation_config.json is not loaded with it. Pass that to `generate`, give vLLM "
                f"stop_token_ids={self.stops}, or merge with `shardfit export --merge`."
            )
        return notes


def has_whole_embeddings(spec: ModelSpec) -> bool:
    """Say whether the adapter's file holds the embeddings or the head."""
    is_inherited = spec.adapter and spec.adapter.weights and holds_embeddings(spec.adapter.weights)
    return bool(spec.trains_embeddings or spec.grown_vocabulary or is_inherited)


def _why_vllm_cannot_load(spec: ModelSpec) -> str | None:
    assert spec.adapter
    if has_whole_embeddings(spec):
        return "vLLM rejects an adapter that holds the embeddings or the head"
    if spec.changes_config():
        return "it was trained with other rotary settings than the base model's, which vLLM would use"
    if peft_can_only_merge(spec.published(), spec.adapter):
        return "PEFT runs an adapter on this model's experts only once it is merged"
    if spec.adapter.config.use_dora:
        return "vLLM has no DoRA"
    if spec.adapter.config.lora_bias:
        return "vLLM rejects an adapter with biases"
    if _highest_rank(spec.adapter.config) > _VLLM_RANKS[-1]:
        return f"vLLM takes a rank of at most {_VLLM_RANKS[-1]}"
    return None


def _highest_rank(config: Any) -> int:
    return max([config.r, *(config.rank_pattern or {}).values()])
