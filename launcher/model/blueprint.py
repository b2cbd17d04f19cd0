"""Everything needed to build the model of a job, on any rank."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch

from launcher.attention.interface import IMPLEMENTATION, WINDOW_ATTRIBUTE
from launcher.errors import BadInput, Refusal
from launcher.model.adapters import Adapter, add_adapter, existing_adapter, layer_linears, new_adapter
from launcher.model.configuration import configure, overlooked_rotary_base
from launcher.model.probing import find_traits
from launcher.model.quantization import Quantization, quantize_skeleton
from launcher.model.routing import find_routers
from launcher.model.skeleton import build_skeleton, parameter_aliases, replace_parameter
from launcher.model.source import ModelSource
from launcher.model.traits import Traits
from launcher.recipe.schema import ModelSection, Recipe

_LARGE_BUFFER = 2**20


@dataclass(frozen=True, eq=False)
class Blueprint:
    source: ModelSource
    settings: ModelSection
    traits: Traits
    # The number of embeddings, if added tokens made it grow.
    grown_vocabulary: int | None
    # The roles of the special tokens that the tokenizer did not have.
    new_tokens: frozenset[str]
    adapter: Adapter | None = None
    trains_embeddings: bool = False
    quantization: Quantization | None = None
    _variants: dict[str, "Blueprint"] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, recipe: Recipe, source: ModelSource) -> "Blueprint":
        """Needs the model's config, and no weights."""
        vocabulary, new_tokens = _vocabulary(source, recipe.model)
        traits = find_traits(configure(source, recipe.model, vocabulary), source.trust_remote_code)
        blueprint = cls(source, recipe.model, traits, vocabulary, frozenset(new_tokens))
        if recipe.train.router_loss:
            find_routers(blueprint.published())
        return blueprint.for_method(recipe)

    def for_method(self, recipe: Recipe) -> "Blueprint":
        """The same model, trained as `recipe` says."""
        method = recipe.method
        key = method.model_dump_json()
        if key not in self._variants:
            model, adapter = self.published(), None
            if method.name != "full":
                adapter = (
                    existing_adapter(self.settings.adapter, model)
                    if self.settings.adapter
                    else new_adapter(model, method)
                )
            # A new token means nothing until its embedding is trained; padding never has to.
            needs_embeddings = bool(self.new_tokens - {"pad_token"}) or bool(adapter and adapter.trained_embeddings)
            embeddings = needs_embeddings if method.embeddings == "auto" else method.embeddings
            quantization = _quantization(self.source, method.name, model, self.traits)
            self._variants[key] = replace(
                self, adapter=adapter, trains_embeddings=embeddings, quantization=quantization
            )
        return self._variants[key]

    def config(self) -> Any:
        return configure(self.source, self.settings, self.grown_vocabulary)

    def changes_config(self) -> bool:
        """Whether the published config would give another model than the one trained."""
        is_corrected = overlooked_rotary_base(self.source, self.source.config().get_text_config())
        return bool(self.settings.rope_scaling or is_corrected)

    def tokenizer(self, chat_template: str | None) -> Any:
        tokenizer = self.source.tokenizer(chat_template)
        _add_tokens(tokenizer, self.settings)
        return tokenizer

    def published(self) -> Any:
        """The model as its checkpoint has it, without weights. It is shared, so leave it as it is."""
        return _published(self.source, self.settings.model_dump_json(), self.traits.unused)

    def build(self, dtype: torch.dtype, trained_dtype: torch.dtype = torch.float32) -> Any:
        """The model to train, without weights: frozen parameters are in `dtype` or in 4 bits."""
        attention = IMPLEMENTATION if self.traits.attention else None
        model = build_skeleton(self.config(), dtype, self.source.trust_remote_code, attn_implementation=attention)
        if model.get_experts_implementation().get("") == "auto":  # Which for a short row copies an expert per token.
            model.set_experts_implementation("grouped_mm")
        for name, site in self.traits.attention.items():
            setattr(model.get_submodule(name), WINDOW_ATTRIBUTE, site.window)
        _drop_masks(model, self.traits.unused)
        if self.adapter:
            add_adapter(model, self.adapter)
            for module in (model.get_input_embeddings(), model.get_output_embeddings()):
                module.requires_grad_(self.trains_embeddings)
        if self.quantization:
            quantize_skeleton(model, self.quantization, dtype)
        for name, aliases in parameter_aliases(model).items():
            parameter = model.get_parameter(name)
            if parameter.requires_grad:
                replace_parameter(model, aliases, parameter.detach().to(trained_dtype), trainable=True)
        return model.train()


@lru_cache(maxsize=1)
def _published(source: ModelSource, settings: str, unused: frozenset[str]) -> Any:
    config = configure(source, ModelSection.model_validate_json(settings))
    model = build_skeleton(config, torch.float32, source.trust_remote_code)
    _drop_masks(model, unused)
    return model


def _drop_masks(model: Any, unused: frozenset[str]) -> None:
    """Some models carry a length × length mask that they never read."""
    stored = model.state_dict()
    for name, buffer in list(model.named_buffers()):
        if name in unused and name not in stored and buffer.numel() > _LARGE_BUFFER:
            owner, _, attribute = name.rpartition(".")
            delattr(model.get_submodule(owner), attribute)


def _add_tokens(tokenizer: Any, settings: ModelSection) -> set[str]:
    """Returns the roles that brought a token which the tokenizer did not have."""
    added: set[str] = set()
    for role, tokens in settings.special_tokens.items():
        if role == "additional_special_tokens":
            count = len(tokenizer)
            tokenizer.add_tokens([tokens] if isinstance(tokens, str) else tokens, special_tokens=True)
        elif isinstance(tokens, str):
            count = len(tokenizer)
            tokenizer.add_special_tokens({role: tokens})
        else:
            raise BadInput(f"model.special_tokens.{role} should be one token, not a list.")
        if len(tokenizer) > count:
            added.add(role)
    return added


def _vocabulary(source: ModelSource, settings: ModelSection) -> tuple[int | None, set[str]]:
    if not settings.special_tokens:
        return None, set()
    rows = source.config().get_text_config().vocab_size
    if not source.has_tokenizer():  # As when planning from a config alone: take each token to be new.
        count = sum(1 if isinstance(tokens, str) else len(tokens) for tokens in settings.special_tokens.values())
        return rows + count, set(settings.special_tokens)
    tokenizer = source.tokenizer(None)
    added = _add_tokens(tokenizer, settings)
    return len(tokenizer) if len(tokenizer) > rows else None, added


def _quantization(source: ModelSource, method: str, model: Any, traits: Traits) -> Quantization | None:
    stored = getattr(source.config(), "quantization_config", None)
    name = source.repository.name
    if not stored:
        called = tuple(linear for linear in layer_linears(model) if linear not in traits.flow.uncalled)
        return Quantization(called) if method == "qlora" else None
    if not stored.get("load_in_4bit"):
        kind = "8 bits" if stored.get("load_in_8bit") else stored.get("quant_method")
        raise Refusal("unsupported", f"{name} is quantized to {kind}. Name the model that it was made from.")
    if method != "qlora":
        raise BadInput(f"{name} is stored in 4 bits, so it needs method=qlora.")
    skipped = stored.get("llm_int8_skip_modules") or []
    linears = [linear for linear in layer_linears(model) if not any(f".{part}." in f".{linear}." for part in skipped)]
    nested = bool(stored.get("bnb_4bit_use_double_quant"))
    return Quantization(tuple(linears), stored.get("bnb_4bit_quant_type", "fp4"), nested)
