"""Everything needed to build the model of a job, on any rank."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from transformers import AddedToken, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from launcher.data.images.budget import limit_image_tokens
from launcher.data.images.processor import Processor
from launcher.errors import BadInput, Refusal
from launcher.model.adapters.config import Adapter, existing_adapter, new_adapter, with_trained_vision
from launcher.model.adapters.names import is_adapter
from launcher.model.adapters.peft_limits import unloadable_targets
from launcher.model.configuration import configure, overlooked_rotary_base, rotary_reach
from launcher.model.experts.sites import find_experts, named_projections
from launcher.model.probing import find_traits
from launcher.model.probing.images import find_image_traits
from launcher.model.repository import Repository, adapter_repository
from launcher.model.skeleton import build_skeleton, drop_unused_masks, find_routers
from launcher.model.source import ModelSource
from launcher.model.towers import empty_towers, is_within, text_only_name
from launcher.model.traits import ImageTraits, Traits
from launcher.model.vision.loading import load_processor, processor_template, undo_earlier_budget
from launcher.model.weights.formats.base import Quantization
from launcher.model.weights.formats.storage import Storage, storage_of
from launcher.model.weights.pretrained import PublishedWeights
from launcher.model.weights.quantization import quantization_of, stored_settings
from launcher.recipe.schema import DataSection, MethodSection, ModelSection, Recipe


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Describes a job's model: where its files are, the features that it supports, and its adapter and quantization.

    The supported features, such as packing, are in `traits`. `builder.py` builds the model from this description.
    """

    source: ModelSource
    settings: ModelSection
    traits: Traits
    # The number of embedding rows, if added tokens enlarged the vocabulary.
    grown_vocabulary: int | None
    # The recipe's `model.special_tokens` maps keys such as `pad_token` to tokens. These are the keys whose tokens the
    # tokenizer did not already have.
    new_tokens: frozenset[str]
    adapter: Adapter | None = None
    trains_embeddings: bool = False
    quantization: Quantization | None = None
    # When a checkpoint is being loaded, these are the names of its trained parameters. The model is then built to train
    # the same parameters, even if `method.embeddings=auto` or `method.targets=all-linear` would now choose others.
    trained_names: frozenset[str] | None = None
    # Whether the data's targets include a special token that the base model never learnt to predict.
    has_unlearnt_targets: bool = False
    # The recipe's `method.vision`: which parts of the vision tower train.
    trained_vision: str = "frozen"
    # Whether to build the vision tower even if it does not train, in order to run it on images.
    has_vision: bool = False
    # Whether no weight trains, as in a teacher. All weights are then held in the compute dtype, or stay quantized.
    is_frozen: bool = False
    # The result of probing how the model takes images, once that has been done. All copies of a spec share this list.
    _image_traits: list[ImageTraits] = field(default_factory=list, repr=False)
    # The specs that `for_method` has returned, keyed by the recipe's `method` section as JSON.
    _variants: dict[str, "ModelSpec"] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, recipe: Recipe, source: ModelSource) -> "ModelSpec":
        """Make the spec for a recipe's model, running small experiments to find which training features it supports.

        The experiments need only the model's config, not its weights.
        """
        if recipe.model.adapter and not source.tokenizer_from:
            source = source.with_tokenizer_of(adapter_repository(recipe.model.adapter))
        vocabulary, new_tokens = _vocabulary(source, recipe.model)
        settings = recipe.model
        if recipe.objective.needs.compares_replies:
            settings = settings.model_copy(update={"dropout": 0.0})
        traits = find_traits(configure(source, settings, vocabulary), source.trust_remote_code)
        spec = cls(source, settings, traits, grown_vocabulary=vocabulary, new_tokens=frozenset(new_tokens))
        if recipe.train.router_loss:
            # Called only as a check: it raises an error if the model has no load-balancing loss.
            find_routers(spec.meta_model())
        return spec.for_method(recipe)

    def for_method(self, recipe: Recipe) -> "ModelSpec":
        """Return this spec with the adapter, trained embeddings and quantization that `recipe.method` asks for."""
        method = recipe.method
        key = method.model_dump_json()
        if key not in self._variants:
            self._check_has_vision(method.vision)
            model = replace(self, adapter=None, trained_vision="frozen", has_vision=False).meta_model()
            adapter = None if method.name == "full" else self._adapter_for(recipe, model)
            held_as = "lora" if self.is_frozen and method.name == "full" else method.name
            self._variants[key] = replace(
                self,
                adapter=adapter,
                trained_vision=method.vision,
                trains_embeddings=self._should_train_embeddings(method, adapter),
                quantization=quantization_of(self.source, held_as, model, self.traits.flow),
            )
        return self._variants[key]

    def _check_has_vision(self, vision: str) -> None:
        if vision != "frozen" and not self.traits.vision.trained_by(vision):
            part = "projector" if self.traits.vision.towers else "vision tower"
            name = self.source.repository.name
            raise BadInput(f"{name} has no {part} for method.vision={vision} to train. Use method.vision=frozen.")

    def _adapter_for(self, recipe: Recipe, model: PreTrainedModel) -> Adapter:
        if self.settings.adapter:
            adapter = existing_adapter(self.settings.adapter, model, self.traits.towers)
        else:
            adapter = new_adapter(model, recipe.method, self._excluded_linears(model))
        if recipe.objective.needs.compares_replies:
            adapter.config.lora_dropout = 0.0
        return with_trained_vision(adapter, model, self.traits.vision, recipe.method.vision)

    def _should_train_embeddings(self, method: MethodSection, adapter: Adapter | None) -> bool:
        if adapter and self.trained_names is not None:
            return not all(is_adapter(name) or is_within(name, self.traits.towers) for name in self.trained_names)
        if method.embeddings != "auto":
            return method.embeddings
        # A token added to the vocabulary has an untrained embedding, so adding one turns embedding training on. A new
        # padding token is the exception, because its embedding does not affect the loss.
        has_new_tokens = bool(self.new_tokens - {"pad_token"})
        return has_new_tokens or bool(adapter and adapter.trained_embeddings) or self.has_unlearnt_targets

    def _excluded_linears(self, model: PreTrainedModel) -> frozenset[str]:
        """Return the names of the linear modules that `method.targets=all-linear` skips.

        An adapter on one of these modules would never run, or PEFT could not load it.
        """
        adapted = {text_only_name(name.partition(".lora_")[0]) for name in self.trained_names or ()}
        unusable = self.traits.flow.uncalled | unloadable_targets(model)
        return frozenset(name for name in unusable if text_only_name(name) not in adapted)

    @property
    def towers(self) -> tuple[str, ...]:
        """The names of the vision and audio towers whose weights we do not load.

        A tower is loaded, and so is not listed, if it trains, if the adapter changes it, or if `has_vision` is set.
        """
        loaded = [*self.traits.vision.trained_by(self.trained_vision)]
        if self.has_vision:
            loaded += self.traits.vision.towers
        if self.adapter:
            loaded += [*self.adapter.modules, *self.adapter.whole_modules]
        return tuple(tower for tower in self.traits.towers if not any(is_within(name, [tower]) for name in loaded))

    @property
    def loaded_towers(self) -> tuple[str, ...]:
        """The names of the vision and audio towers that `build_model` keeps. These are the ones not in `towers`."""
        return tuple(tower for tower in self.traits.towers if tower not in self.towers)

    def frozen(self, recipe: Recipe) -> "ModelSpec":
        """Return a copy of this spec whose weights are all held as an adapter's base model would hold them."""
        return replace(self, is_frozen=True, _variants={}).for_method(recipe)

    def with_vision(self) -> "ModelSpec":
        """Return a copy of this spec whose model has its vision tower, and so can run on images."""
        return replace(self, has_vision=True, _variants={})

    @property
    def image_traits(self) -> ImageTraits:
        """How the model takes images, found by a trial run on first use.

        Raises `Refusal` if shardfit's forward pass on images does not match the unmodified transformers model's.
        """
        if not self._image_traits:
            traits = find_image_traits(self.config(), self.source.trust_remote_code, self.traits, self.processor())
            self._image_traits.append(traits)
        return self._image_traits[0]

    def processor(self, data: DataSection | None = None) -> Processor:
        """Load the model's processor. With `data`, it follows that section's `image_tokens` and `chat_template`."""
        if not self.traits.vision.towers:
            raise Refusal("unsupported", f"{self.source.repository.name} takes no images. Name an image-text model.")
        if self.source.is_shape:
            tokenizer = ModelSource(self.source.processor_repository, False).stored_tokenizer()
        else:
            template = data.chat_template if data else None
            tokenizer = self.tokenizer(template)
            if not template:
                tokenizer.chat_template = processor_template(self.source) or tokenizer.chat_template
        processor = load_processor(self.source, tokenizer)
        if data and data.image_tokens != "auto":
            undo_earlier_budget(processor, self.source)
            limit_image_tokens(processor, data.image_tokens)
        return processor

    def merged(self) -> "ModelSpec":
        """Return the spec of the unquantized stock model that results from merging the adapter into the weights."""
        towers = {tower: self.traits.towers[tower] for tower in self.towers}
        return replace(
            self, adapter=None, quantization=None, trained_vision="frozen", traits=replace(self.traits, towers=towers)
        )

    def with_unlearnt_targets(self, recipe: Recipe) -> "ModelSpec":
        """Return a copy of this spec that trains the embeddings and the output head if `method.embeddings=auto`.

        Call this when the data's labels include a special token that the base model never learnt to predict, such as a
        chat template's end-of-turn token.
        """
        return replace(self, has_unlearnt_targets=True, _variants={}).for_method(recipe)

    def as_trained(self, trained: Iterable[str], recipe: Recipe) -> "ModelSpec":
        """Return a copy of this spec that trains the same parameters as the run that saved a checkpoint.

        `trained` holds those parameters' names. If the spec has an adapter, the copy trains the embeddings only if they
        are in `trained`, even if `method.embeddings=auto` would choose differently for a new run.
        """
        return replace(self, trained_names=frozenset(trained), _variants={}).for_method(recipe)

    def with_adapter_in(self, folder: Path) -> "ModelSpec":
        """Return a copy of this spec that loads the initial adapter weights from `folder`, not from `model.adapter`."""
        assert self.adapter and self.adapter.weights
        source = self.source
        if source.tokenizer_from != source.repository:
            source = source.with_tokenizer_of(Repository("model.adapter", str(folder)))
        return replace(
            self,
            source=source,
            settings=self.settings.model_copy(update={"adapter": str(folder)}),
            adapter=replace(self.adapter, weights=folder / self.adapter.weights.name),
            _variants={},
        )

    def without_adapter_weights(self) -> "ModelSpec":
        """Return this spec with a freshly initialized adapter of the same shape.

        A fresh adapter changes nothing, so the model then gives the base model's outputs.
        """
        assert self.adapter
        return replace(self, adapter=replace(self.adapter, weights=None), _variants={})

    @property
    def stored_item_bytes(self) -> int:
        """The bytes per element of the checkpoint's unquantized tensors."""
        return getattr(self.config().dtype, "itemsize", 2)

    @cached_property
    def trained_length(self) -> int | None:
        """The longest sequence, in tokens, that the model was trained or scaled for, or None if that is unknown."""
        config = self.config().get_text_config()
        stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return self.traits.position_limit or rotary_reach(config) or (stated if stated and stated > 1 else None)

    @property
    def storage(self) -> Storage | None:
        """How the checkpoint stores its FP8 or MXFP4 tensors, or None if it is in neither format."""
        return storage_of(stored_settings(self.source))

    @cached_property
    def expert_counts(self) -> set[int]:
        """The set of the MoE layers' expert counts, such as {64} if every MoE layer has 64 experts.

        The set is empty if expert parallelism is impossible: the model has no experts, or their quantized weights
        cannot be split by expert.
        """
        model = self.meta_model()
        quantization = self.quantization
        all_experts = find_experts(model)
        for name, (experts, _) in named_projections(model, all_experts).items():
            if quantization and name in quantization.experts:
                weight_format = quantization.make_format(model.get_parameter(name).shape, torch.float32)
                if not weight_format.divides_among(experts.count):
                    return set()
        return {experts.count for experts in all_experts}

    @property
    def is_qlora(self) -> bool:
        return bool(self.quantization and self.quantization.is_qlora)

    @property
    def quantizes_its_base(self) -> bool:
        """Whether the base model is quantized to 4 bits while it loads, as opposed to being stored in 4 bits."""
        return self.is_qlora and not stored_settings(self.source).get("load_in_4bit")

    def published_weights(self, files: list[Path]) -> PublishedWeights:
        return PublishedWeights(self.meta_model(), files, self.storage)

    def published_bytes(self) -> int:
        """Estimate the size in bytes of the base model's weight files."""
        model = self.meta_model()
        item_bytes = self.stored_item_bytes
        sizes = {name: parameter.numel() * item_bytes for name, parameter in model.named_parameters()}
        if self.storage and (stored := quantization_of(self.source, "lora", model, self.traits.flow)):
            for name in (*(f"{linear}.weight" for linear in stored.linears), *stored.experts):
                sizes[name] = stored.make_format(model.get_parameter(name).shape, torch.float32).nbytes
        return sum(sizes.values()) + self.tower_bytes()

    def tower_bytes(self) -> int:
        """Estimate the bytes that the unloaded vision and audio towers take in the weight files."""
        parameters = sum(self.traits.towers[tower] for tower in self.towers)
        return parameters and parameters * self.stored_item_bytes

    def config(self) -> PreTrainedConfig:
        return configure(self.source, self.settings, self.grown_vocabulary)

    def changes_config(self) -> bool:
        """Return whether shardfit changes the RoPE settings that transformers reads from the base model's config.json.

        It does so if the recipe sets `model.rope_scaling`, or if transformers overlooks the file's `rope_theta`.
        """
        is_corrected = overlooked_rotary_base(self.source, self.source.config().get_text_config())
        return bool(self.settings.rope_scaling or is_corrected)

    def tokenizer(self, chat_template: str | None) -> PreTrainedTokenizerBase:
        tokenizer = self.source.tokenizer(chat_template)
        _add_tokens(tokenizer, self.settings)
        return tokenizer

    def meta_model(self) -> PreTrainedModel:
        """Return the base model on the meta device, without added tokens or adapter. It is cached: do not modify it."""
        return _meta_model(self.source.as_published(), self.settings.model_dump_json(), self.traits.unused, self.towers)


@lru_cache(maxsize=4)
def _meta_model(source: ModelSource, settings: str, unused: frozenset[str], towers: tuple[str, ...]) -> PreTrainedModel:
    config = configure(source, ModelSection.model_validate_json(settings))
    model = build_skeleton(config, torch.float32, source.trust_remote_code)
    drop_unused_masks(model, unused)
    empty_towers(model, towers)
    return model


def _add_tokens(tokenizer: PreTrainedTokenizerBase, settings: ModelSection) -> set[str]:
    """Add the tokens in `model.special_tokens` to the tokenizer.

    That setting maps keys such as `pad_token` to tokens. Return the keys whose tokens were new to the tokenizer.
    """
    added: set[str] = set()
    for role, tokens in settings.special_tokens.items():
        count = len(tokenizer)
        listed = [tokens] if isinstance(tokens, str) else tokens
        if role == "additional_special_tokens":
            tokenizer.add_tokens(listed, special_tokens=True)
        elif role == "added_tokens":
            # The tokens under `added_tokens` are not marked special, so decoding with `skip_special_tokens` keeps them.
            tokenizer.add_tokens([AddedToken(token, normalized=False) for token in listed])
        elif isinstance(tokens, str):
            tokenizer.add_special_tokens({role: tokens})
        else:
            raise BadInput(f"model.special_tokens.{role} should be one token, not a list.")
        if len(tokenizer) > count:
            added.add(role)
    return added


def _vocabulary(source: ModelSource, settings: ModelSection) -> tuple[int | None, set[str]]:
    """Work out how the tokens in `model.special_tokens` change the vocabulary. Return `(size, keys)`.

    `size` is the number of embedding rows needed, or None if the base model already has enough. `keys` holds the
    setting's keys, such as `pad_token`, whose tokens are new to the tokenizer.
    """
    inherited = _inherited_vocabulary(source)
    if not settings.special_tokens and not inherited:
        return None, set()
    rows = source.config().get_text_config().vocab_size
    size = inherited or rows
    added: set[str] = set()
    if settings.special_tokens and source.has_tokenizer():
        tokenizer = source.tokenizer(None)
        added = _add_tokens(tokenizer, settings)
        size = max(size, len(tokenizer))
    elif settings.special_tokens:  # Without a tokenizer, as when planning from a config, assume every token is new.
        size += sum(1 if isinstance(tokens, str) else len(tokens) for tokens in settings.special_tokens.values())
        added = set(settings.special_tokens)
    return size if size > rows else None, added


def _inherited_vocabulary(source: ModelSource) -> int | None:
    """Return the vocabulary size of the earlier fine-tune whose tokenizer this job uses (`source.tokenizer_from`).

    The fine-tune is an adapter or a full model. Return None if there is none, or if its vocabulary is no larger than
    the base model's.
    """
    if source.tokenizer_from and (record := source.tokenizer_from.record()):
        return record.vocabulary
    if not source.has_other_tokenizer:
        return None
    size = len(source.stored_tokenizer())
    base = source.as_published()
    return size if not base.has_tokenizer() or size > len(base.stored_tokenizer()) else None
