"""Adding LoRA layers to a model: their forward pass and their initial values."""

import copy
import math
import zlib

import torch
from peft import inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.errors import BadInput, Refusal
from launcher.model.adapters.config import Adapter
from launcher.model.adapters.dora import dora_forward
from launcher.model.adapters.names import saved_name
from launcher.model.adapters.peft_limits import peft_would_misread
from launcher.model.experts.lora import adopt_factors
from launcher.model.experts.sites import experts_in
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.skeleton import WithoutValues, module_name
from launcher.utils.libraries import load_bitsandbytes


def add_adapter(model: PreTrainedModel, adapter: Adapter) -> None:
    """Add the adapter's parameters on the meta device, and freeze all other parameters."""
    # Import bitsandbytes through our helper before PEFT imports it. PEFT's ordinary import of bitsandbytes would also
    # load PyTorch's compiler, which is slow.
    load_bitsandbytes()
    experts = experts_in(model)
    seen_by_peft = model
    if peft_would_misread(model, adapter):
        # When the model's config names an MoE architecture, PEFT mistakes dense targets such as `up_proj` for fused
        # experts, and renames them. So give PEFT a shallow copy of the model with a blank config.
        seen_by_peft = copy.copy(model)
        seen_by_peft.config = PreTrainedConfig()
    try:
        with WithoutValues():
            inject_adapter_in_model(copy.deepcopy(adapter.config), seen_by_peft, low_cpu_mem_usage=True)
    except ValueError as error:
        raise BadInput(f"the adapter does not fit this model: {error}") from None
    adopt_factors(model, experts)
    head = model.get_output_embeddings()
    for module in model.modules():
        if isinstance(module, LoraLayer):
            if module is head or not isinstance(module.get_base_layer(), nn.Linear | Conv1D):
                raise Refusal(
                    "unsupported",
                    f"LoRA goes on the layers' linear modules, and not on {module_name(model, module)}. "
                    "To train the embeddings and the head, use method.embeddings=true.",
                )
            use_lean_forward(module)


def is_adapter_on(layer: LoraLayer) -> bool:
    """Return whether a LoRA layer runs our adapter as usual: enabled, not merged, and the only active adapter."""
    return not layer.disable_adapters and not layer.merged and layer.active_adapters == ["default"]


def use_lean_forward(layer: LoraLayer) -> None:
    """Replace PEFT's forward pass of a LoRA layer with a cheaper equivalent.

    Our version makes no fp32 copy of the input. It also applies LoRA's scaling to the small [tokens, rank]
    intermediate, where PEFT scales the full-width output.
    """

    def lean(forward_of_peft: Forward, inputs: Tensor) -> Tensor:
        if not is_adapter_on(layer):
            return forward_of_peft(inputs)
        down = layer.lora_A["default"]
        dropped = layer.lora_dropout["default"](inputs)
        # When autocast is off, as it is during generation, the code below must cast the input to the adapter's dtype.
        is_cast = torch.is_autocast_enabled(inputs.device.type)
        update = layer.lora_B["default"](
            down(dropped if is_cast else dropped.to(down.weight.dtype)) * layer.scaling["default"]
        )
        if layer.use_dora["default"]:
            return dora_forward(layer, inputs, dropped, update)
        # Run the frozen base layer last. Activation checkpointing stops recomputing once it has every activation that
        # the backward pass needs, and a frozen matmul needs none. So if this LoRA layer is the last operation in a
        # checkpointed block, the base layer's matmul is not recomputed.
        frozen = layer.base_layer(inputs)
        return (frozen + update).to(frozen.dtype)

    wrap_forward(layer, lean)


def first_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return a LoRA parameter's initial value, by PEFT's default: uniform for A, and zeros for B.

    The random seed depends on the parameter's name, so the value is the same however the model is sharded.
    """
    if ".lora_A." not in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {saved_name(name)}".encode()))
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
