"""LoRA: which layers get it, their forward pass, and its first values."""

import copy
import math
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft import LoraConfig, PeftConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from launcher.data.chat.runaway import limited_to
from launcher.errors import BadInput, Refusal, did_you_mean
from launcher.model.adapters.dora import MAGNITUDE, dora_forward
from launcher.model.adapters.keys import as_peft_reads, keys_for_peft
from launcher.model.experts.lora import adopt_factors, factors_in_peft
from launcher.model.experts.sites import experts_in, find_experts, named_projections
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.skeleton import WithoutValues, decoder_layers, expert_modules, module_name
from launcher.model.source import Repository, adapter_repository
from launcher.model.towers import is_image_text, published_names, text_only_name
from launcher.model.weights.files import TensorFiles
from launcher.recipe.schema import MethodSection
from launcher.utils.libraries import load_bitsandbytes
from launcher.utils.model_files import ADAPTER_CONFIG

_SAVED_PREFIX = "base_model.model."
_REGEX_SECONDS = 5
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, False, "gaussian")}
_BEYOND_PLAIN = ("trainable_token_indices", "layer_replication", "use_qalora", "megatron_config")


@dataclass(frozen=True)
class Adapter:
    """A LoRA config. `weights` is the file of an existing adapter to start from."""

    config: Any
    weights: Path | None = None
    trained_embeddings: bool = False
    # The modules that the existing one adapts.
    modules: tuple[str, ...] = ()
    # Its keys that are spelt as in the model's checkpoint, with what they stand for.
    respelt: dict[str, str] = field(default_factory=dict)

    def targets(self, module: str) -> bool:
        return any(_ends_with(module, target) for target in self.config.target_modules)


def new_adapter(model: Any, method: MethodSection, useless: Collection[str]) -> Adapter:
    """Configure an adapter. `all-linear` leaves the `useless` modules out."""
    linears = _linears(model)
    if method.targets == "all-linear":
        chosen = [name for name in layer_linears(model) if name not in useless]
        if not chosen:
            names = ", ".join(sorted({name.rpartition(".")[2] for name in linears})) or "it has none"
            raise BadInput(
                f"{type(model).__name__} has linear modules only beside its experts, where they may be routers. "
                f"Choose method.targets among them ({names}), or use method=full."
            )
    elif isinstance(method.targets, str):
        chosen = _matching_regex(method.targets, model, list(linears))
    else:
        chosen = [name for target in method.targets for name in _matching(target, model, list(linears))]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=method.rank,
        lora_alpha=int(method.alpha) if float(method.alpha).is_integer() else method.alpha,
        lora_dropout=method.dropout,
        use_rslora=method.rslora,
        use_dora=method.dora,
        target_modules=_shortest_names(chosen, model),
        fan_in_fan_out=all(isinstance(linears[name], Conv1D) for name in chosen),
        target_parameters=_expert_targets(model) if method.experts else None,
    )
    return Adapter(config)


def _expert_targets(model: Any) -> list[str]:
    if not (matrices := expert_matrices(model)):
        raise BadInput(f"{type(model).__name__} has no fused experts to adapt. Use method.experts=false.")
    endings = {re.sub(r"^.*\.\d+\.", "", name) for name in matrices}
    found = [name for name, _ in model.named_parameters() if any(_ends_with(name, ending) for ending in endings)]
    # A tower may have experts too, and no parameters to show it.
    return sorted(endings if set(found) == set(matrices) and not is_image_text(model.config) else matrices)


def expert_matrices(model: Any) -> list[str]:
    return list(named_projections(model, find_experts(model)))


@lru_cache(maxsize=1)
def unloadable_targets(model: Any) -> frozenset[str]:
    """Name the layers' linear modules on which PEFT would refuse an adapter, or not find it in the file."""
    is_taken, config = cache(partial(_peft_takes, model.config)), LoraConfig(target_modules=layer_linears(model))
    keys = {name: saved_name(f"{name}.lora_A.weight") for name in layer_linears(model)}
    written = keys_for_peft(model, config, keys.values())
    read = as_peft_reads(model, config, written.values())
    return frozenset(
        name
        for name, key in keys.items()
        if not is_taken(name.rpartition(".")[2]) or read.get(written[key], key) != key
    )


def _peft_takes(config: Any, target: str) -> bool:
    """Ask PEFT whether it takes an adapter on modules of this name. In some Mamba models it refuses `out_proj`."""
    load_bitsandbytes()  # Or PEFT would import it.
    holder: Any = nn.ModuleDict({target: nn.Linear(1, 1, device="meta")})
    holder.config = config
    try:
        inject_adapter_in_model(LoraConfig(r=1, target_modules=[target]), holder, low_cpu_mem_usage=True)
    except ValueError as error:
        return "incompatible" not in str(error)
    return True


def read_adapter_config(repository: Repository) -> Any:
    with repository.reading("config"):
        config = PeftConfig.from_pretrained(str(repository.require(ADAPTER_CONFIG).parent))
    if not isinstance(config, LoraConfig):
        raise Refusal("unsupported", f"{repository.key}={repository.name} is not a LoRA adapter.")
    return config


def existing_adapter(name: str, model: Any) -> Adapter:
    repository = adapter_repository(name)
    config = read_adapter_config(repository)
    variants = [one.name for one in fields(config) if one.metadata.get("is_lora_variant") and one.name != "use_dora"]
    extras = [option for option in (*_BEYOND_PLAIN, *variants) if getattr(config, option, None)]
    extras += [option for option, plain in _PLAIN_VALUES.items() if getattr(config, option) not in plain]
    ends = [module_name(model, end) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    whole = config.modules_to_save or []
    extras += [f"modules_to_save={target}" for target in whole if not any(_ends_with(end, target) for end in ends)]
    if extras:
        raise Refusal(
            "unsupported", f"model.adapter={name} sets {extras[0]}; only LoRA, rsLoRA and DoRA can be continued."
        )
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    copied = [end for end in ends if any(_ends_with(end, target) for target in whole)]
    if is_tied and len(copied) == 1 and not config.ensure_weight_tying:
        raise Refusal(
            "unsupported",
            f"model.adapter={name} has its own {copied[0]}, which unties {' and '.join(ends)}. Merge it with PEFT, "
            'set "tie_word_embeddings": false in the result, and give that as model.name.',
        )
    config.inference_mode, config.modules_to_save, config.ensure_weight_tying = False, None, False
    weights = repository.find("adapter_model.safetensors") or repository.find("adapter_model.bin")
    weights = weights or repository.require("adapter_model.safetensors")
    # The weights say which modules are adapted. The config's shortened names can match more than those.
    keys = list(filter(is_adapter, TensorFiles([weights]).shapes))
    published = published_names(dict(model.named_modules()))
    unknown = [key for key in keys if _module_of(key) not in published]
    respelt = {
        key: read for key, read in as_peft_reads(model, config, unknown).items() if _module_of(read) in published
    }
    adapted = {published.get(module := _module_of(respelt.get(key, key)), module) for key in keys}
    # PEFT itself finds the experts' parameters, by the config.
    modules = sorted(adapted - {name.rpartition(".")[0] for name in expert_matrices(model)})
    config.target_modules = _shortest_names(modules, model)
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    return Adapter(config, weights, bool(whole), tuple(modules), respelt)


def _module_of(key: str) -> str:
    return key.removeprefix(_SAVED_PREFIX).partition(".lora_")[0].replace(".base_layer", "")


def peft_would_misread(model: Any, adapter: Adapter) -> bool:
    """Say whether PEFT is older than 0.22, and would take this mixture's dense projections for its fused experts."""
    is_old = tuple(map(int, peft.__version__.split(".")[:2])) < (0, 22)
    is_ambiguous = any(
        target.endswith(("gate_proj", "up_proj", "down_proj")) for target in adapter.config.target_modules
    )
    return is_old and is_ambiguous and bool(expert_modules(model))


def peft_can_only_merge(model: Any, adapter: Adapter) -> bool:
    """Say whether the adapter is on matrices that the experts read from another module, past PEFT's wrapper on it."""
    found = find_experts(model) if adapter.config.target_parameters else []
    return any(experts.down.owner is not experts.module for experts in found)


def add_adapter(model: Any, adapter: Adapter) -> None:
    """Add empty adapter weights, and freeze all else."""
    load_bitsandbytes()  # Or PEFT would import it.
    seen_by_peft, experts = model, experts_in(model)
    if peft_would_misread(model, adapter):  # The same modules, under a type of model for which it renames nothing.
        seen_by_peft = copy.copy(model)
        seen_by_peft.config = PreTrainedConfig()
    try:
        with WithoutValues():
            inject_adapter_in_model(copy.deepcopy(adapter.config), seen_by_peft, low_cpu_mem_usage=True)
    except ValueError as error:
        raise BadInput(f"the adapter does not fit this model: {error}") from None
    adopt_factors(model, experts)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            if module is model.get_output_embeddings() or not isinstance(module.get_base_layer(), nn.Linear | Conv1D):
                raise Refusal(
                    "unsupported",
                    f"LoRA goes on the layers' linear modules, and not on {module_name(model, module)}. "
                    "To train the embeddings and the head, use method.embeddings=true.",
                )
            use_lean_forward(module)


def is_adapter_on(layer: Any) -> bool:
    """Say whether a LoRA layer runs our one adapter beside its frozen weight, as it does unless PEFT is told not to."""
    return not layer.disable_adapters and not layer.merged and layer.active_adapters == ["default"]


def use_lean_forward(layer: Any) -> None:
    """Give a LoRA layer PEFT's sum with less work: no copy of the input in fp32, and the narrow tensor scaled."""

    def lean(forward_of_peft: Forward, inputs: Tensor) -> Tensor:
        if not is_adapter_on(layer):
            return forward_of_peft(inputs)
        down = layer.lora_A["default"]
        dropped = layer.lora_dropout["default"](inputs)
        is_cast = torch.is_autocast_enabled(inputs.device.type)  # It is not while generating.
        update = layer.lora_B["default"](
            down(dropped if is_cast else dropped.to(down.weight.dtype)) * layer.scaling["default"]
        )
        if layer.use_dora["default"]:
            return dora_forward(layer, inputs, dropped, update)
        # Last, because recomputation stops once it has all that is saved, and so skips a block's final product.
        frozen = layer.base_layer(inputs)
        return (frozen + update).to(frozen.dtype)

    wrap_forward(layer, lean)


def holds_embeddings(weights: Path) -> bool:
    return not all(map(is_adapter, TensorFiles([weights]).shapes))


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def stock_name(name: str) -> str:
    """Give a parameter's name before adapters and quantization wrapped it."""
    return re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name).replace(".base_layer.", ".")


def saved_name(name: str) -> str:
    """Give a parameter's key in PEFT's files."""
    return _SAVED_PREFIX + stock_name(name).replace(".default.", ".").replace(f"{MAGNITUDE}.weight", MAGNITUDE)


def peft_keys(model: Any) -> Callable[[str], str]:
    """Return `saved_name` for a model that may have factors on its experts."""
    factors = factors_in_peft(model)
    return lambda name: _SAVED_PREFIX + factors[name].name if name in factors else saved_name(name)


def first_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Draw PEFT's usual first value of a parameter, by its name so that it is the same on every layout."""
    if ".lora_A." not in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {saved_name(name)}".encode()))
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def layer_linears(model: Any) -> list[str]:
    """Name the linear modules of the decoder layers, less the routers of a mixture of experts."""
    prefix = decoder_layers(model)[0] + "."
    mixtures = {
        name for name, module in model.named_modules() if isinstance(getattr(module, "experts", None), nn.Module)
    }
    inside = [name for name in _linears(model) if name.startswith(prefix)]
    return [name for name in inside if name.rpartition(".")[0] not in mixtures and "router" not in name]


def _linears(model: Any) -> dict[str, nn.Module]:
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        # A tower's modules have no parameters.
        if isinstance(module, nn.Linear | Conv1D) and module is not head and isinstance(module.weight, nn.Parameter)
    }


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _matching(target: str, model: Any, linears: list[str]) -> list[str]:
    matches = [name for name in linears if _ends_with(name, target) or _ends_with(text_only_name(name), target)]
    if not matches:
        hint = did_you_mean(target, {name.rpartition(".")[2] for name in linears})
        raise BadInput(
            f"method.targets names {target}, which is no linear layer in {type(model).__name__}'s body. {hint}"
        )
    return matches


def _matching_regex(pattern: str, model: Any, linears: list[str]) -> list[str]:
    """Match whole names, as PEFT does: those of an image-text model, or of its language model alone."""
    with limited_to(
        _REGEX_SECONDS, f"method.targets={pattern:.200} takes over {_REGEX_SECONDS} s to match. Simplify it."
    ):
        matches = [
            name for name in linears if re.fullmatch(pattern, name) or re.fullmatch(pattern, text_only_name(name))
        ]
    if not matches:
        raise BadInput(
            f"method.targets={pattern:.200} matches no linear layer in {type(model).__name__}'s body. A regular "
            f"expression has to match a whole name, such as {next(iter(linears), 'model.layers.0.mlp.up_proj')}."
        )
    return matches


def _shortest_names(chosen: list[str], model: Any) -> list[str]:
    """Shorten module names to their last parts, if PEFT would find just these modules by those."""
    endings = {name.rpartition(".")[2] for name in chosen}
    # Beside fused experts, PEFT takes a name such as down_proj to mean their parameter too.
    found = {
        name for name, _ in [*model.named_modules(), *model.named_parameters()] if name.rpartition(".")[2] in endings
    }
    return sorted(endings if found == set(chosen) else chosen)
