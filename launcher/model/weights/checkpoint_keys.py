"""Translating between the keys in a checkpoint and the tensor names in a model.

This relies on transformers' private weight-conversion API, which no other file uses.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


@dataclass
class Origin:
    """The checkpoint keys from which one or more of the model's tensors are made.

    `converter` turns the stored tensors into the model's. If it is None, a single stored tensor is used unchanged.
    """

    names: list[str]  # The tensors' names in the model.
    converter: loading.WeightConverter | None = None
    # Pairs of a checkpoint key and the pattern in `converter.source_patterns` that the key matched.
    keys: list[tuple[str, str]] = field(default_factory=list)

    @property
    def moves_whole_matrices(self) -> bool:
        """Whether `converter` keeps each of the checkpoint's matrices whole, so that they can stay quantized.

        Two kinds of converter do. One transposes each MoE expert's matrix. The other stacks the experts' matrices into
        one tensor, and may then concatenate such tensors by rows, as when fusing the gate and up projections.
        """
        steps = self.converter.operations if self.converter else []
        if len(steps) == 1 and isinstance(steps[0], loading.Transpose):
            return {steps[0].dim0, steps[0].dim1} == {1, 2}
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        return [(type(step), getattr(step, "dim", None)) for step in steps] == stacking[: len(steps)]

    def convert(self, model: PreTrainedModel, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Read the checkpoint keys with `read`, and return the model's tensors by name."""
        assert self.converter is not None
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.names[0], key, pattern, read(key))
        converted = converter.convert(self.names[0], model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def find_origins(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, Origin]:
    """Map each of the model's tensor names to its checkpoint keys. Keys that the model does not use are ignored."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted = model.state_dict()
    prefix = model.base_model_prefix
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


def other_spellings(model: PreTrainedModel, keys: Iterable[str]) -> list[str]:
    """Return the other names under which a checkpoint might store the tensors `keys`.

    transformers has rules that rename a checkpoint's keys while loading. Each returned name is the result of applying
    one of those rules to one key in reverse.
    """
    transforms = get_model_conversion_mapping(model)
    inverses = [renaming.reverse_transform() for renaming in transforms if isinstance(renaming, loading.WeightRenaming)]
    spellings = []
    for key in keys:
        for inverse in inverses:
            spelling = inverse.rename_source_key(key)[0]
            if spelling != key:
                spellings.append(spelling)
    return spellings


def to_checkpoint_keys(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and reshape the model's tensors as `save_pretrained` would, which is the form that other tools read."""
    return loading.revert_weight_conversion(model, tensors)
