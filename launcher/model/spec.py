"""Everything needed to build the model of a job, on any rank."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AddedToken

from launcher.errors import BadInput
from launcher.model.adapters.config import Adapter, existing_adapter, new_adapter
from launcher.model.adapters.names import is_adapter
from launcher.model.adapters.peft_limits import unloadable_targets
from launcher.model.configuration import configure, overlooked_rotary_base, rotary_reach
from launcher.model.experts.sites import find_experts, named_projections
from launcher.model.probing import find_traits
from launcher.model.repository import Repository, adapter_repository
from launcher.model.skeleton import build_skeleton, drop_unused_masks, find_routers
from launcher.model.source import ModelSource
from launcher.model.towers import empty_towers, is_within, text_only_name
from launcher.model.traits import Traits
from launcher.model.weights.formats.base import Quantization
from launcher.model.weights.formats.storage import Storage, storage_of
from launcher.model.weights.pretrained import PublishedWeights
from launcher.model.weights.quantization import quantization_of, stored_settings
from launcher.recipe.schema import ModelSection, Recipe


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A model's source and traits, and how the recipe adapts it. `builder.py` makes modules from it."""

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
    # The parameters that a checkpoint has. They outrank what `auto` and `all-linear` would choose today.
    trained_names: frozenset[str] | None = None
    # Whether the data has a special token among its targets that the model never learnt.
    has_unlearnt_targets: bool = False
    _variants: dict[str, "ModelSpec"] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, recipe: Recipe, source: ModelSource) -> "ModelSpec":
        """Probe the recipe's model. This needs its config, and no weights."""
        if recipe.model.adapter and not source.tokenizer_from:
            source = source.with_tokenizer_of(adapter_repository(recipe.model.adapter))
        vocabulary, new_tokens = _vocabulary(source, recipe.model)
        settings = (
            recipe.model.model_copy(update={"dropout": 0.0})
            if recipe.objective.needs.compares_replies
            else recipe.model
        )
        traits = find_traits(configure(source, settings, vocabulary), source.trust_remote_code)
        spec = cls(source, settings, traits, vocabulary, frozenset(new_tokens))
        if recipe.train.router_loss:
            find_routers(spec.meta_model())
        return spec.for_method(recipe)

    def for_method(self, recipe: Recipe) -> "ModelSpec":
        """Return the same model, trained as `recipe` says."""
        method = recipe.method
        key = method.model_dump_json()
        if key not in self._variants:
            model, adapter = self.meta_model(), None
            if method.name != "full":
                start = self.settings.adapter
                adapter = existing_adapter(start, model) if start else new_adapter(model, method, self._useless(model))
                if recipe.objective.needs.compares_replies:
                    adapter.config.lora_dropout = 0.0
            # A new token means nothing until its embedding is trained; padding never has to.
            needs_embeddings = bool(self.new_tokens - {"pad_token"}) or bool(adapter and adapter.trained_embeddings)
            needs_embeddings |= self.has_unlearnt_targets
            embeddings = needs_embeddings if method.embeddings == "auto" else method.embeddings
            if adapter and self.trained_names is not None:
                embeddings = not all(map(is_adapter, self.trained_names))
            flow = self.traits.flow
            quantization = quantization_of(self.source, method.name, model, flow.uncalled | flow.cast_to_weight)
            self._variants[key] = replace(
                self, adapter=adapter, trains_embeddings=embeddings, quantization=quantization
            )
        return self._variants[key]

    def _useless(self, model: Any) -> frozenset[str]:
        """Name the linear modules that `all-linear` leaves out."""
        adapted = {text_only_name(name.partition(".lora_")[0]) for name in self.trained_names or ()}
        useless = self.traits.flow.uncalled | unloadable_targets(model)
        return frozenset(name for name in useless if text_only_name(name) not in adapted)

    @property
    def towers(self) -> tuple[str, ...]:
        """The parts that are not loaded. A starting adapter on one of them needs it, to be saved and merged."""
        adapted = self.adapter.modules if self.adapter else ()
        return tuple(tower for tower in self.traits.towers if not any(is_within(name, [tower]) for name in adapted))

    def merged(self) -> "ModelSpec":
        """Describe the stock model that has this one's adapter folded into its weights."""
        towers = {tower: self.traits.towers[tower] for tower in self.towers}
        return replace(self, adapter=None, quantization=None, traits=replace(self.traits, towers=towers))

    def with_unlearnt_targets(self, recipe: Recipe) -> "ModelSpec":
        return replace(self, has_unlearnt_targets=True, _variants={}).for_method(recipe)

    def as_trained(self, trained: Iterable[str], recipe: Recipe) -> "ModelSpec":
        """Return the model as a checkpoint with these trained parameters has it, whatever `auto` would now choose."""
        return replace(self, trained_names=frozenset(trained), _variants={}).for_method(recipe)

    def with_adapter_in(self, folder: Path) -> "ModelSpec":
        """Return the same model, which reads its starting adapter from a copy."""
        assert self.adapter and self.adapter.weights
        copy = Repository("model.adapter", str(folder))
        return replace(
            self,
            source=self.source
            if self.source.tokenizer_from == self.source.repository
            else self.source.with_tokenizer_of(copy),
            settings=self.settings.model_copy(update={"adapter": str(folder)}),
            adapter=replace(self.adapter, weights=folder / self.adapter.weights.name),
            _variants={},
        )

    def without_adapter_weights(self) -> "ModelSpec":
        """Return the model with a new adapter of the same form, which changes nothing yet."""
        assert self.adapter
        return replace(self, adapter=replace(self.adapter, weights=None), _variants={})

    @property
    def stored_item_bytes(self) -> int:
        """The size of an element in the checkpoint, apart from those in a weight format."""
        return getattr(self.config().dtype, "itemsize", 2)

    @cached_property
    def trained_length(self) -> int | None:
        """The longest sequence that the model was trained or scaled for, if its config says."""
        config = self.config().get_text_config()
        stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return self.traits.position_limit or rotary_reach(config) or (stated if stated and stated > 1 else None)

    @property
    def storage(self) -> Storage | None:
        return storage_of(stored_settings(self.source))

    @cached_property
    def expert_counts(self) -> set[int]:
        """How many experts each kind of layer has that could go to different devices. It is empty if none could."""
        model, quantization = self.meta_model(), self.quantization
        found = find_experts(model)
        for name, (experts, _) in named_projections(model, found).items():
            if quantization and name in quantization.experts:
                weight_format = quantization.make_format(model.get_parameter(name).shape, torch.float32)
                if not weight_format.divides_among(experts.count):
                    return set()
        return {experts.count for experts in found}

    @property
    def is_qlora(self) -> bool:
        return bool(self.quantization and self.quantization.is_qlora)

    @property
    def quantizes_its_base(self) -> bool:
        """Whether the base is put into 4 bits as it is loaded, and is not stored so."""
        return self.is_qlora and not stored_settings(self.source).get("load_in_4bit")

    def published_weights(self, files: list[Path]) -> PublishedWeights:
        return PublishedWeights(self.meta_model(), files, self.storage)

    def published_bytes(self) -> int:
        """Estimate the size of the checkpoint."""
        model, item_bytes = self.meta_model(), self.stored_item_bytes
        sizes = {name: parameter.numel() * item_bytes for name, parameter in model.named_parameters()}
        if self.storage and (stored := quantization_of(self.source, "lora", model, ())):
            for name in (*(f"{linear}.weight" for linear in stored.linears), *stored.experts):
                sizes[name] = stored.make_format(model.get_parameter(name).shape, torch.float32).nbytes
        return sum(sizes.values()) + self.tower_bytes()

    def tower_bytes(self) -> int:
        """Estimate what the parts that are not loaded take in the checkpoint."""
        parameters = sum(self.traits.towers[tower] for tower in self.towers)
        return parameters and parameters * self.stored_item_bytes

    def config(self) -> Any:
        return configure(self.source, self.settings, self.grown_vocabulary)

    def changes_config(self) -> bool:
        """Say whether the published config would give another model than the one trained."""
        is_corrected = overlooked_rotary_base(self.source, self.source.config().get_text_config())
        return bool(self.settings.rope_scaling or is_corrected)

    def tokenizer(self, chat_template: str | None) -> Any:
        tokenizer = self.source.tokenizer(chat_template)
        _add_tokens(tokenizer, self.settings)
        return tokenizer

    def meta_model(self) -> Any:
        """Return the model as its checkpoint has it, without weights. It is shared, so leave it as it is."""
        return _published(self.source.as_published(), self.settings.model_dump_json(), self.traits.unused, self.towers)


@lru_cache(maxsize=1)
def _published(source: ModelSource, settings: str, unused: frozenset[str], towers: tuple[str, ...]) -> Any:
    config = configure(source, ModelSection.model_validate_json(settings))
    model = build_skeleton(config, torch.float32, source.trust_remote_code)
    drop_unused_masks(model, unused)
    empty_towers(model, towers)
    return model


def _add_tokens(tokenizer: Any, settings: ModelSection) -> set[str]:
    """Add the special tokens, and return the roles that brought one which the tokenizer did not have."""
    added: set[str] = set()
    for role, tokens in settings.special_tokens.items():
        count, listed = len(tokenizer), [tokens] if isinstance(tokens, str) else tokens
        if role == "additional_special_tokens":
            tokenizer.add_tokens(listed, special_tokens=True)
        elif role == "added_tokens":  # Words, which decoding keeps where it skips special tokens.
            tokenizer.add_tokens([AddedToken(token, normalized=False) for token in listed])
        elif isinstance(tokens, str):
            tokenizer.add_special_tokens({role: tokens})
        else:
            raise BadInput(f"model.special_tokens.{role} should be one token, not a list.")
        if len(tokenizer) > count:
            added.add(role)
    return added


def _vocabulary(source: ModelSource, settings: ModelSection) -> tuple[int | None, set[str]]:
    """Give the number of embeddings if that must grow, and the roles that the recipe brings new tokens for."""
    inherited = _inherited_vocabulary(source)
    if not settings.special_tokens and not inherited:
        return None, set()
    rows = source.config().get_text_config().vocab_size
    size, added = inherited or rows, set[str]()
    if settings.special_tokens and source.has_tokenizer():
        tokenizer = source.tokenizer(None)
        added = _add_tokens(tokenizer, settings)
        size = max(size, len(tokenizer))
    elif settings.special_tokens:  # As when planning from a config alone: take each token to be new.
        size += sum(1 if isinstance(tokens, str) else len(tokens) for tokens in settings.special_tokens.values())
        added = set(settings.special_tokens)
    return size if size > rows else None, added


def _inherited_vocabulary(source: ModelSource) -> int | None:
    """Give the size that the embeddings grew to for the tokenizer of a starting adapter or a result."""
    if source.tokenizer_from and (record := source.tokenizer_from.record()):
        return record.vocabulary
    if not source.has_other_tokenizer:
        return None
    size, base = len(source.stored_tokenizer()), source.as_published()
    return size if not base.has_tokenizer() or size > len(base.stored_tokenizer()) else None
