"""Choosing the keys of an adapter's file so that PEFT loads each tensor into the right module.

For some model families, transformers renames a checkpoint's keys while loading it. PEFT applies the same renaming to an
adapter's keys. In a few families this corrupts a key that was already right, so PEFT never loads that tensor. We write
such a key as the base checkpoint would spell it, so that the renaming produces the right name.
"""

import re
from collections.abc import Collection

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from transformers import PreTrainedModel

from launcher.model.weights.checkpoint_keys import other_spellings


def as_peft_reads(model: PreTrainedModel, config: LoraConfig, keys: Collection[str]) -> dict[str, str]:
    """Map each key of an adapter's file to the key that PEFT renames it to while loading the file.

    A key is omitted if PEFT would combine its tensor with other tensors.
    """
    # Give each key its own dummy tensor. Finding that tensor after PEFT's conversion reveals the key's new name.
    markers = {key: torch.empty(1, 1, device="meta") for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, markers)
    by_marker = {id(marker): key for key, marker in converted.items()}
    return {key: by_marker[id(marker)] for key, marker in markers.items() if id(marker) in by_marker}


def keys_for_peft(model: PreTrainedModel, config: LoraConfig, keys: Collection[str]) -> dict[str, str]:
    """Map each of an adapter's keys to the key to write in the file, so that PEFT loads the tensor correctly.

    PEFT renames some keys while loading, even keys that were already right. In place of such a key, we write a
    different key that PEFT's renaming turns into the right one. All other keys are written unchanged.
    """
    corrupted = [key for key, read in as_peft_reads(model, config, keys).items() if read != key]
    spellings = other_spellings(model, corrupted) if corrupted else []
    # In some models, PEFT's loader inserts the parent module's name before `.experts.`, even if the key already has it.
    # So also try each key without that name: for example, `0.experts.` in place of `0.mlp.experts.`.
    spellings += [re.sub(r"\.\w+\.experts\.", ".experts.", key) for key in corrupted if ".experts." in key]
    spelling_of = {read: spelling for spelling, read in as_peft_reads(model, config, spellings).items()}
    return {key: spelling_of.get(key, key) if key in corrupted else key for key in keys}
