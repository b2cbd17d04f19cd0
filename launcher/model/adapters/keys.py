"""Choosing the keys of an adapter's file so that PEFT loads each tensor into the right module.

When PEFT loads an adapter, it applies the model's renaming of checkpoint keys to the adapter's keys. For a few model
families that corrupts a key which was already right, and PEFT then leaves that module untrained. We write such a key
as the base checkpoint would spell it, so that the renaming produces the right name.
"""

import re
from collections.abc import Collection

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from transformers import PreTrainedModel

from launcher.model.weights.checkpoint_keys import other_spellings


def as_peft_reads(model: PreTrainedModel, config: LoraConfig, keys: Collection[str]) -> dict[str, str]:
    """Map each key of an adapter's file to the key that PEFT renames it to. Keys that PEFT would fuse are omitted."""
    # Each key gets a distinct tensor, whose identity shows where the key ended up.
    markers = {key: torch.empty(1, 1, device="meta") for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, markers)
    by_marker = {id(marker): key for key, marker in converted.items()}
    return {key: by_marker[id(marker)] for key, marker in markers.items() if id(marker) in by_marker}


def keys_for_peft(model: PreTrainedModel, config: LoraConfig, keys: Collection[str]) -> dict[str, str]:
    """Map each key to the spelling to write: the key itself, unless only another spelling survives PEFT's renaming."""
    corrupted = [key for key, read in as_peft_reads(model, config, keys).items() if read != key]
    spellings = other_spellings(model, corrupted) if corrupted else []
    # If the renaming inserts a module above `experts`, drop that module from the key, or it would appear twice.
    spellings += [re.sub(r"\.\w+\.experts\.", ".experts.", key) for key in corrupted if ".experts." in key]
    spelling_of = {read: spelling for spelling, read in as_peft_reads(model, config, spellings).items()}
    return {key: spelling_of.get(key, key) if key in corrupted else key for key in keys}
