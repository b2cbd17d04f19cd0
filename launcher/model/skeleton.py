"""Building a transformers model on the meta device, and finding its decoder layers, experts, routers and embeddings."""

import copy
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from launcher.errors import Refusal
from launcher.model.towers import is_image_text

_LARGER_THAN_ANY_BUFFER = 2**26
_LARGE_BUFFER = 2**20
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")


class WithoutValues(TorchFunctionMode):
    """A torch function mode that creates huge tensors directly on the meta device.

    Accelerate's `init_empty_weights` alone would allocate each parameter on the CPU before moving it there.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            filled = args[0] if args else kwargs["tensor"]
            if filled.is_meta:
                # Skip random initialization of meta tensors. It runs in Python, and would take half of the build time.
                return filled
        if func in (torch.empty, torch.zeros, torch.randn):
            empty = func(*args, **(kwargs or {}) | {"device": "meta"})
            if empty.numel() > _LARGER_THAN_ANY_BUFFER:
                return empty
            has_plain_options = not {"device", "requires_grad"} & {*(kwargs or ())}
            if func is torch.zeros and empty.numel() > _LARGE_BUFFER and has_plain_options:
                # The model may register this large `torch.zeros` tensor as a buffer or as a parameter. A buffer needs
                # real values, but a parameter is moved to the meta device, so allocating it would waste memory.
                # `np.zeros` suits both cases, because it takes no memory until it is accessed.
                return torch.from_numpy(np.zeros(empty.nbytes, np.uint8)).view(empty.dtype).view(empty.shape)
        return func(*args, **(kwargs or {}))


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool, **implementations: str | None
) -> PreTrainedModel:
    """Build an unmodified transformers model with its parameters on the meta device.

    The buffers get real values, because some of them, such as RoPE's frequencies, cannot be loaded from a checkpoint.
    """
    options: dict[str, Any] = dict(implementations)
    attention = options.get("attn_implementation")
    if attention and is_image_text(config):
        # Leave vision and audio towers their default attention, usually SDPA. They may accept no other implementation.
        towers = (name for name in config.sub_configs if not _holds_text(getattr(config, name, None), config))
        everywhere = dict.fromkeys(["", *config.sub_configs], attention)
        options["attn_implementation"] = everywhere | dict.fromkeys(towers)
    with init_empty_weights(include_buffers=False), WithoutValues():
        model = auto_class_of(config).from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **options
        )
    model.tie_weights()
    inner = getattr(model, "language_model", None)
    if model.get_output_embeddings() is None and hasattr(inner, "get_output_embeddings"):
        # The outer model reports no output head, because the head belongs to the causal LM in `model.language_model`.
        model.get_output_embeddings = model.language_model.get_output_embeddings
    return model


def auto_class_of(config: PreTrainedConfig) -> Any:
    """Return `AutoModelForImageTextToText` for a multimodal checkpoint, and `AutoModelForCausalLM` otherwise."""
    has_no_causal_class = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if has_no_causal_class or is_image_text(config) else AutoModelForCausalLM


def _holds_text(part: PreTrainedConfig | None, config: PreTrainedConfig) -> bool:
    return part is not None and part.get_text_config() is config.get_text_config()


def decoder_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """Return the `ModuleList` of decoder layers with its name, as in `("model.layers", layers)`.

    Of all the `ModuleList`s inside the language model, we choose the one with the most parameters.
    """
    inside = set(model.get_decoder().modules())
    text = model.config.get_text_config()
    towers = {
        type(getattr(text, name, None)) for name in text.sub_configs if name.startswith(("vision", "audio", "vq"))
    }
    for tower in (module for module in model.modules() if type(getattr(module, "config", model)) in towers):
        inside -= set(tower.modules())
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [(name, module) for name, module in lists if any(True for _ in module.parameters())]
    if not lists:
        raise Refusal("unsupported", f"{type(model).__name__} has no list of decoder layers to shard or checkpoint.")
    lists = [(name, module) for name, module in lists if module in inside] or lists
    if len(lists) == 1:  # Counting a large model's parameters is slow.
        return lists[0]
    return max(lists, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """Return the submodules that are named `experts`."""
    return [module for name, module in model.named_modules() if name.rpartition(".")[2] == "experts"]


def expert_blocks(layer: nn.Module) -> list[nn.Module]:
    """Return a decoder layer's mixture-of-experts blocks, which are the modules that have an `experts` child.

    If the layer itself has the `experts` child, with no block around it, the `experts` module is returned instead.
    """
    blocks = [module for module in layer.modules() if isinstance(getattr(module, "experts", None), nn.Module)]
    return [block.get_submodule("experts") if block is layer else block for block in blocks]


def expert_weights(model: nn.Module) -> list[str]:
    """Return the names of the mixture-of-experts weight matrices that are not inside an `nn.Linear`.

    An example is `experts.gate_up_proj`, a single parameter that stacks the matrices of all of a layer's experts.
    """
    owners = {owner for experts in expert_modules(model) for owner in experts.modules()}
    return [
        f"{name}.{attribute}"
        for name, owner in model.named_modules()
        if owner in owners and not isinstance(owner, nn.Linear)
        for attribute, weight in owner.named_parameters(recurse=False)
        if weight.ndim > 1 and "bias" not in attribute
    ]


def embedding_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the parameters with a row per vocabulary token. Tied parameters are named once."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    modules += [module for name, module in model.named_modules() if name.endswith(".embed_tokens_per_layer")]
    ids = {id(parameter) for module in modules for parameter in module.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in ids]


def module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def parameter_aliases(model: nn.Module) -> dict[str, list[str]]:
    """Map each parameter's name in `named_parameters()` to all of its names. A tied parameter has several names."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return {aliases[0]: aliases for aliases in names.values()}


def replace_parameter(model: nn.Module, aliases: list[str], value: torch.Tensor, trainable: bool) -> nn.Parameter:
    """Register `value` as one new parameter under every name in `aliases`, and return that parameter."""
    parameter = nn.Parameter(value, requires_grad=trainable)
    for name in aliases:
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner).register_parameter(attribute, parameter)
    return parameter


def hidden_of(output: Any) -> torch.Tensor:
    """Take the hidden states from a layer's output. Older models return them first in a tuple."""
    return output if isinstance(output, torch.Tensor) else output[0]


def expert_counts(model: PreTrainedModel) -> tuple[int, int]:
    """Return the number of experts in a layer, and the number that each token is routed to.

    Both are 0 if transformers has no load-balancing loss for the model.
    """
    owner = model.config.get_text_config() if is_image_text(model.config) else model
    return getattr(owner, "num_experts", 0), getattr(owner, "num_experts_per_tok", 0)


def find_routers(model: PreTrainedModel) -> list[tuple[nn.Module, int]]:
    """Return each router module, paired with the index of the router logits in that module's output tuple.

    Refuse a model for which transformers has no load-balancing loss.
    """
    recorder = model.get_decoder().can_record_outputs.get("router_logits")
    kind = getattr(recorder, "target_class", recorder)
    part = getattr(recorder, "layer_name", None) or ""
    routers: list[Any] = [
        (module, getattr(recorder, "index", 0))
        for name, module in model.named_modules()
        if isinstance(kind, type) and isinstance(module, kind) and part in name
    ]
    if not routers or not all(expert_counts(model)):
        message = f"{type(model).__name__} has no load-balancing loss in transformers. Use train.router_loss=0."
        raise Refusal("unsupported", message)
    return routers


def drop_unused_masks(model: PreTrainedModel, unused: frozenset[str]) -> None:
    """Delete the [length, length] mask buffers that some models allocate but never read."""
    stored = model.state_dict()
    for name, buffer in list(model.named_buffers()):
        if name in unused and name not in stored and buffer.numel() > _LARGE_BUFFER:
            owner, _, attribute = name.rpartition(".")
            delattr(model.get_submodule(owner), attribute)
