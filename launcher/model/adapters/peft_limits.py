"""Detecting adapters that the PEFT library cannot use as they are.

PEFT may reject an adapter, apply it to the wrong modules, or run it only once it is merged into the base weights."""

from functools import cache, lru_cache, partial
from typing import Any

import peft
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from launcher.model.adapters.config import Adapter
from launcher.model.adapters.keys import as_peft_reads, keys_for_peft
from launcher.model.adapters.names import saved_name
from launcher.model.adapters.targets import layer_linears
from launcher.model.experts.sites import find_experts
from launcher.model.skeleton import expert_modules
from launcher.utils.libraries import load_bitsandbytes


@lru_cache(maxsize=1)
def unloadable_targets(model: PreTrainedModel) -> frozenset[str]:
    """Return the names of the decoder layers' linear modules for which PEFT could not load an adapter.

    Either PEFT refuses to adapt the module, or it would not find the module's tensors in the adapter's file.
    """
    is_accepted = cache(partial(_peft_accepts, model.config))
    config = LoraConfig(target_modules=layer_linears(model))
    keys = {name: saved_name(f"{name}.lora_A.weight") for name in layer_linears(model)}
    written = keys_for_peft(model, config, keys.values())
    read = as_peft_reads(model, config, written.values())
    return frozenset(
        name
        for name, key in keys.items()
        if not is_accepted(name.rpartition(".")[2]) or read.get(written[key], key) != key
    )


def _peft_accepts(config: PreTrainedConfig, target: str) -> bool:
    """Return whether PEFT accepts an adapter on modules named `target`. It refuses `out_proj` in some Mamba models."""
    # Import bitsandbytes through our helper before PEFT imports it. PEFT's ordinary import of bitsandbytes would also
    # load PyTorch's compiler, which is slow.
    load_bitsandbytes()
    holder: Any = nn.ModuleDict({target: nn.Linear(1, 1, device="meta")})
    holder.config = config
    try:
        inject_adapter_in_model(LoraConfig(r=1, target_modules=[target]), holder, low_cpu_mem_usage=True)
    except ValueError as error:
        return "incompatible" not in str(error)
    return True


def peft_would_misread(model: PreTrainedModel, adapter: Adapter) -> bool:
    """Return whether the installed PEFT would mistake some of the adapter's target modules for fused experts.

    In a mixture-of-experts model, PEFT before 0.22 does that to dense `gate_proj`, `up_proj` and `down_proj` modules.
    """
    is_old = tuple(map(int, peft.__version__.split(".")[:2])) < (0, 22)
    is_ambiguous = any(
        target.endswith(("gate_proj", "up_proj", "down_proj")) for target in adapter.config.target_modules
    )
    return is_old and is_ambiguous and bool(expert_modules(model))


def peft_can_only_merge(model: PreTrainedModel, adapter: Adapter) -> bool:
    """Return whether PEFT can run this adapter only after merging it into the base weights.

    That happens if the adapter targets MoE experts whose weights belong to a child module, as in DBRX. PEFT wraps that
    child module, but the experts' forward pass uses the weights without calling it, so PEFT's wrapper never runs.
    """
    if not adapter.config.target_parameters:
        return False
    return any(experts.down.owner is not experts.module for experts in find_experts(model))
