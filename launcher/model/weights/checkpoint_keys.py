"""transformers' translation between a checkpoint's keys and a model's. It is not public, so it is used only here."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


@dataclass
class Origin:
    """The checkpoint keys behind some of a model's tensors. With no converter, one key gives one tensor unchanged."""

    names: list[str]
    converter: Any = None
    keys: list[tuple[str, str]] = field(default_factory=list)  # Each with the converter's pattern that it matched.

    @property
    def moves_whole_matrices(self) -> bool:
        """Whether one key's matrices are at most transposed, or several keys' are stacked and joined by their rows."""
        steps = self.converter.operations if self.converter else []
        if len(steps) == 1 and isinstance(steps[0], loading.Transpose):
            return {steps[0].dim0, steps[0].dim1} == {1, 2}
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        return [(type(step), getattr(step, "dim", None)) for step in steps] == stacking[: len(steps)]

    def convert(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.names[0], key, pattern, read(key))
        converted = converter.convert(self.names[0], model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def find_origins(model: Any, keys: Iterable[str]) -> dict[str, Origin]:
    """Find the checkpoint keys behind each of the model's tensors. Keys that it has no use for are left out."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix
    origins: dict[str, Origin] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            continue
        if name not in origins:
            converter = by_pattern.get(pattern)
            targets = converter.target_patterns if converter else [name]
            origin = Origin([name.replace(targets[0], target) for target in targets], converter)
            origins |= dict.fromkeys(origin.names, origin)
        origins[name].keys.append((key, pattern))
    return origins


def other_spellings(model: Any, keys: Iterable[str]) -> list[str]:
    """List what the keys become when any one of the model's renamings is undone."""
    transforms = get_model_conversion_mapping(model)
    undoings = [one.reverse_transform() for one in transforms if isinstance(one, loading.WeightRenaming)]
    return [spelling for key in keys for one in undoings if (spelling := one.rename_source_key(key)[0]) != key]


def to_checkpoint_keys(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name and shape tensors as `save_pretrained` would, which is what other tools read."""
    return loading.revert_weight_conversion(model, tensors)
