"""An adapter's keys in its file. PEFT passes them through a model's renaming of checkpoint keys as it loads them.

For a few families that spoils a key which is already right, and PEFT then leaves that module untrained. Such a key is
written as the checkpoint would spell it.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

from launcher.model.weights.checkpoint_keys import other_spellings


def as_peft_reads(model: Any, config: Any, keys: Collection[str]) -> dict[str, str]:
    """Map the keys of an adapter's file to those that PEFT makes of them. It leaves out any that PEFT would fuse."""
    marks = {key: torch.empty(1, 1, device="meta") for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, marks)
    by_mark = {id(mark): key for key, mark in converted.items()}
    return {key: by_mark[id(mark)] for key, mark in marks.items() if id(mark) in by_mark}


def keys_for_peft(model: Any, config: Any, keys: Collection[str]) -> dict[str, str]:
    """Map each key to one of which PEFT makes that key: itself, unless it would be spoilt and another would not."""
    spoilt = [key for key, read in as_peft_reads(model, config, keys).items() if read != key]
    spellings = other_spellings(model, spoilt) if spoilt else []
    # A renaming that adds a level above the experts would add it twice.
    spellings += [re.sub(r"\.\w+\.experts\.", ".experts.", key) for key in spoilt if ".experts." in key]
    found = {read: spelling for spelling, read in as_peft_reads(model, config, spellings).items()}
    return {key: found.get(key, key) if key in spoilt else key for key in keys}
