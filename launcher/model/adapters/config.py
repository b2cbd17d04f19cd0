"""A LoRA adapter's configuration. It comes from the recipe for a new adapter, and from files for an existing one."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from peft import LoraConfig, PeftConfig
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.errors import Refusal
from launcher.model.adapters.keys import as_peft_reads
from launcher.model.adapters.names import is_adapter, module_of_key
from launcher.model.adapters.targets import (
    choose_linears,
    expert_matrices,
    expert_targets,
    linear_modules,
    matches_target,
    shortest_names,
)
from launcher.model.repository import Repository, adapter_repository
from launcher.model.skeleton import module_name
from launcher.model.towers import is_within, published_names
from launcher.model.vision.parts import VisionParts
from launcher.model.weights.files import TensorFiles
from launcher.recipe.schema import MethodSection
from launcher.utils.model_files import ADAPTER_CONFIG

# An existing adapter can be trained further only if each of these `LoraConfig` options has one of the listed values.
_SUPPORTED_VALUES = {"bias": ("none",), "init_lora_weights": (True, False, "gaussian")}
_UNSUPPORTED_OPTIONS = ("trainable_token_indices", "layer_replication", "use_qalora", "megatron_config")


@dataclass(frozen=True)
class Adapter:
    """Describes a LoRA adapter. The fields after `config` are set only when an existing adapter is trained further."""

    config: LoraConfig
    # The existing adapter's weights file.
    weights: Path | None = None
    # Whether the existing adapter includes trained embeddings or a trained output head.
    trained_embeddings: bool = False
    # The full names of the modules that the existing adapter adapts.
    modules: tuple[str, ...] = ()
    # transformers renames some modules when it loads a checkpoint, and a key in the adapter's file may use the old name
    # (`keys.py` explains why). This dict maps each key that has an old module name to the same key with the new name.
    respelt: dict[str, str] = field(default_factory=dict)
    # The modules of a vision tower, such as the projector, that the adapter stores whole and not as LoRA matrices.
    # Unlike the fields above, this is also set for a new adapter.
    whole_modules: tuple[str, ...] = ()

    def targets(self, module: str) -> bool:
        return any(matches_target(module, target) for target in self.config.target_modules)


def new_adapter(model: PreTrainedModel, method: MethodSection, excluded: Collection[str]) -> Adapter:
    """Describe the new adapter that the recipe's `method` section asks for.

    With `method.targets=all-linear`, the modules named in `excluded` get no adapter.
    """
    linears = linear_modules(model)
    chosen = choose_linears(model, method, excluded)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=method.rank,
        lora_alpha=int(method.alpha) if float(method.alpha).is_integer() else method.alpha,
        lora_dropout=method.dropout,
        use_rslora=method.rslora,
        use_dora=method.dora,
        target_modules=shortest_names(chosen, model),
        fan_in_fan_out=all(isinstance(linears[name], Conv1D) for name in chosen),
        target_parameters=expert_targets(model) if method.experts else None,
    )
    return Adapter(config)


def read_adapter_config(repository: Repository) -> LoraConfig:
    with repository.reading("config"):
        config = PeftConfig.from_pretrained(str(repository.require(ADAPTER_CONFIG).parent))
    if not isinstance(config, LoraConfig):
        raise Refusal("unsupported", f"{repository.key}={repository.name} is not a LoRA adapter.")
    return config


def with_trained_vision(adapter: Adapter, model: PreTrainedModel, parts: VisionParts, vision: str) -> Adapter:
    """Extend an adapter to the parts of the vision tower that `vision`, the value of `method.vision`, trains.

    The projector is trained whole, because it is small and may have no linear module. The vision encoder's blocks get
    LoRA. A part on which an existing adapter already has LoRA is left as that adapter has it.
    """
    if vision == "frozen":
        return adapter

    def has_lora(part: str) -> bool:
        return any(is_within(module, [part]) for module in adapter.modules)

    config = adapter.config
    if vision == "all" and parts.blocks and not has_lora(parts.blocks):
        chosen = [name for name, _ in model.named_modules() if adapter.targets(name)]
        config = replace(config, target_modules=shortest_names([*chosen, *parts.block_linears], model))
    whole = [part for part in parts.projector if not has_lora(part) and not is_within(part, adapter.whole_modules)]
    return replace(adapter, config=config, whole_modules=(*adapter.whole_modules, *whole))


def existing_adapter(name: str, model: PreTrainedModel, towers: Collection[str] = ()) -> Adapter:
    """Describe the adapter in a folder or on the Hub, ready to be trained further on `model`.

    `towers` names the model's vision and audio towers. The adapter may store full weights for modules of those towers,
    through PEFT's `modules_to_save`.
    """
    repository = adapter_repository(name)
    config = read_adapter_config(repository)
    in_towers = [module for module, _ in model.named_modules() if is_within(module, towers)]
    saved_whole = config.modules_to_save or []
    whole = [module for module in in_towers if any(matches_target(module, target) for target in saved_whole)]
    config.modules_to_save = [target for target in saved_whole if not any(matches_target(one, target) for one in whole)]
    _check_can_be_continued(name, config, model)
    trained_embeddings = bool(config.modules_to_save)
    config.inference_mode = False
    # Clear `modules_to_save`, or PEFT would make trainable copies of the embeddings and head that it lists. We train
    # those modules in place instead.
    config.modules_to_save = None
    config.ensure_weight_tying = False
    weights = repository.find("adapter_model.safetensors") or repository.find("adapter_model.bin")
    weights = weights or repository.require("adapter_model.safetensors")

    # Read the names of the adapted modules from the keys of the weights file. The adapter's config cannot tell us: it
    # lists only short names, such as `q_proj`, which may also match modules that have no adapter.
    keys = list(filter(is_adapter, TensorFiles([weights]).shapes))
    published = published_names(dict(model.named_modules()))
    unknown = [key for key in keys if module_of_key(key) not in published]
    respelt = {
        key: read for key, read in as_peft_reads(model, config, unknown).items() if module_of_key(read) in published
    }
    modules_in_file = {module_of_key(respelt.get(key, key)) for key in keys}
    adapted = {published.get(module, module) for module in modules_in_file}
    # Keep fused MoE experts out of `target_modules`, because PEFT finds them through `config.target_parameters`.
    modules = sorted(adapted - {name.rpartition(".")[0] for name in expert_matrices(model)})
    config.target_modules = shortest_names(modules, model)
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    return Adapter(
        config, weights, trained_embeddings, modules=tuple(modules), respelt=respelt, whole_modules=tuple(whole)
    )


def _check_can_be_continued(name: str, config: LoraConfig, model: PreTrainedModel) -> None:
    """Refuse an existing adapter that we cannot train further.

    We support LoRA, rsLoRA and DoRA. The adapter may also include trained embeddings and a trained output head.
    """
    variants = [
        option.name for option in fields(config) if option.metadata.get("is_lora_variant") and option.name != "use_dora"
    ]
    extras = [option for option in (*_UNSUPPORTED_OPTIONS, *variants) if getattr(config, option, None)]
    extras += [option for option, values in _SUPPORTED_VALUES.items() if getattr(config, option) not in values]
    ends = [module_name(model, end) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    saved_whole = config.modules_to_save or []
    extras += [
        f"modules_to_save={target}" for target in saved_whole if not any(matches_target(end, target) for end in ends)
    ]
    if extras:
        raise Refusal(
            "unsupported", f"model.adapter={name} sets {extras[0]}; only LoRA, rsLoRA and DoRA can be continued."
        )
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    copied = [end for end in ends if any(matches_target(end, target) for target in saved_whole)]
    if is_tied and len(copied) == 1 and not config.ensure_weight_tying:
        raise Refusal(
            "unsupported",
            f"model.adapter={name} has its own {copied[0]}, which unties {' and '.join(ends)}. Merge it with PEFT, "
            'set "tie_word_embeddings": false in the result, and give that as model.name.',
        )


def holds_embeddings(adapter: Adapter) -> bool:
    """Return whether an existing adapter's weights file also holds embeddings or an output head."""
    keys = TensorFiles([adapter.weights]).shapes if adapter.weights else {}
    return not all(is_adapter(key) or is_within(module_of_key(key), adapter.whole_modules) for key in keys)
