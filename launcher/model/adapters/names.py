"""Translating a parameter's name between the adapted model, the stock model and PEFT's files.

In the adapted model:  model.layers.0.mlp.up_proj.base_layer.weight, model.layers.0.mlp.up_proj.lora_A.default.weight
In the stock model:    model.layers.0.mlp.up_proj.weight
In PEFT's files:       base_model.model.model.layers.0.mlp.up_proj.lora_A.weight
"""

import re
from collections.abc import Callable

from transformers import PreTrainedModel

from launcher.model.adapters.dora import MAGNITUDE
from launcher.model.experts.lora import factors_in_peft

_SAVED_PREFIX = "base_model.model."


def is_adapter(name: str) -> bool:
    """Return whether a parameter name, or a key of PEFT's files, belongs to a LoRA or DoRA tensor."""
    return ".lora_" in name


def stock_name(name: str) -> str:
    """Return the name that a parameter had before adapters and quantization wrapped its module."""
    return re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name).replace(".base_layer.", ".")


def saved_name(name: str) -> str:
    """Return a parameter's key in PEFT's files."""
    return _SAVED_PREFIX + stock_name(name).replace(".default.", ".").replace(f"{MAGNITUDE}.weight", MAGNITUDE)


def peft_keys(model: PreTrainedModel) -> Callable[[str], str]:
    """Return a function that maps a parameter's name to its key in PEFT's files.

    The function works like `saved_name`, but also handles the LoRA A and B matrices of `model`'s fused experts.
    """
    factors = factors_in_peft(model)
    return lambda name: _SAVED_PREFIX + factors[name].name if name in factors else saved_name(name)


def module_of_key(key: str) -> str:
    """Given the key of a LoRA tensor in PEFT's files, return the name of the module that the tensor adapts."""
    return key.removeprefix(_SAVED_PREFIX).partition(".lora_")[0].replace(".base_layer", "")
