"""Counting a model's parameters by unit: a group, such as one layer, that an engine places or gathers together."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from torch import nn
from transformers import PreTrainedModel

from launcher.model.adapters.names import is_adapter, stock_name
from launcher.model.experts.lora import adapted_projections
from launcher.model.experts.sites import own_parameters
from launcher.model.skeleton import decoder_layers
from launcher.model.traits import Traits
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.modules import count_parameters, weight_formats

# The number of entries in each `lru_cache` on `Unit`. It is enough for making one plan, and stops the caches from
# growing without limit when a process makes many plans.
_REMEMBERED_UNITS = 2048


@dataclass(frozen=True)
class ParameterShape:
    """One parameter, seen as a matrix that FSDP shards by rows."""

    rows: int
    row_elements: int
    item_bytes: int
    is_trainable: bool
    # Whether this parameter holds the weights of an MoE layer's experts. If so, expert parallelism divides the
    # parameter's rows among the ranks.
    is_by_expert: bool = False

    @property
    def elements(self) -> int:
        return self.rows * self.row_elements


@dataclass(frozen=True)
class UnitSize:
    """The all-gathered size of a group of parameters, such as one layer's, including padding added to shard evenly.

    `frozen_bytes` is the size of the frozen parameters. `trainable` counts the elements of all trainable parameters,
    and `largest_trainable` counts those of the largest one.
    """

    frozen_bytes: int
    trainable: int
    largest_trainable: int

    def bytes(self, trainable_item_bytes: int) -> int:
        return self.frozen_bytes + self.trainable * trainable_item_bytes


@dataclass(frozen=True, eq=False)
class Unit:
    """A group of parameters that an engine places or gathers together, such as those of one decoder layer."""

    parameters: tuple[ParameterShape, ...]
    # If this unit holds one rank's share of an MoE layer's experts, this is the number of ranks among which the experts
    # are divided. FSDP then shards the unit only over the ranks that hold the same experts. For any other unit, it is
    # 1.
    expert_parallel_size: int = 1

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter], by_expert: Collection[nn.Parameter] = frozenset()) -> "Unit":
        def shape_of(parameter: nn.Parameter) -> ParameterShape:
            rows = len(parameter) if parameter.ndim else 1
            return ParameterShape(
                rows=rows,
                row_elements=parameter.numel() // max(rows, 1),
                item_bytes=parameter.element_size(),
                is_trainable=parameter.requires_grad,
                is_by_expert=parameter in by_expert,
            )

        return cls(tuple(map(shape_of, parameters)))

    @lru_cache(maxsize=_REMEMBERED_UNITS)  # noqa: B019
    def split_off_experts(self, expert_parallel_size: int) -> tuple["Unit", ...]:
        """Return the FSDP units of this layer: one unit, or two under expert parallelism.

        The second unit holds one rank's share of the experts, and the first holds the layer's other parameters.
        """
        experts = [shape for shape in self.parameters if shape.is_by_expert]
        if expert_parallel_size == 1 or not experts:
            return (self,)
        others = tuple(shape for shape in self.parameters if not shape.is_by_expert)
        local_experts = tuple(replace(shape, rows=shape.rows // expert_parallel_size) for shape in experts)
        return Unit(others), Unit(local_experts, expert_parallel_size)

    @lru_cache(maxsize=_REMEMBERED_UNITS)  # noqa: B019
    def size(self, row_multiple: int = 1) -> UnitSize:
        """Return the size of these parameters, after rounding each one's row count up to a multiple of `row_multiple`.

        This models the padding that FSDP adds so that every rank gets the same number of rows.
        """
        frozen_bytes = 0
        trainable = []
        for shape in self.parameters:
            padded_elements = -(-shape.rows // row_multiple) * row_multiple * shape.row_elements
            if shape.is_trainable:
                trainable.append(padded_elements)
            else:
                frozen_bytes += padded_elements * shape.item_bytes
        return UnitSize(frozen_bytes, trainable=sum(trainable), largest_trainable=max(trainable, default=0))

    @property
    def elements(self) -> int:
        return sum(shape.elements for shape in self.parameters)


class ParameterCounts:
    """The sizes of a meta-device model's parameters: in total, and for each layer, the embedding and the head."""

    def __init__(self, model: PreTrainedModel, traits: Traits) -> None:
        self.layers_name, layers = decoder_layers(model)
        self._feeds_layers = traits.flow.feeds_layers
        self.parameters = count_parameters(model)
        parameters = dict(model.named_parameters())
        self.trained_tensors = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.trainable = sum(parameter.numel() for parameter in self.trained_tensors.values())
        self.reached_share = _reached_share(model)
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self.largest_bytes = max(parameter.nbytes for parameter in parameters.values())

        # The number of elements in each weight that is quantized while the model loads. Only 4-bit weights are
        # quantized then. Weights in any other quantized format, such as FP8, are already quantized on disk.
        quantized = {
            name: weight_format.shape.numel()
            for name, weight_format in weight_formats(model).items()
            if isinstance(getattr(weight_format, "whole", weight_format), FourBit)
        }
        self.largest_quantized = max(quantized.values(), default=0)
        # Parameters are loaded one at a time, and the largest weight needs the most temporary memory to quantize.
        # `bytes_loaded_later` is the total size of the parameters that are loaded after that weight. If several weights
        # tie for largest, the last of them is used.
        self.bytes_loaded_later = 0
        for name, parameter in reversed(parameters.items()):
            if quantized.get(name, 0) == self.largest_quantized:
                break
            self.bytes_loaded_later += parameter.nbytes

        # Two layers are of the same kind if they have the same parameter shapes, module classes, and attention or
        # recurrent operations (`traits.layers`). Such layers take the same memory and time. `kinds[i]` is the index of
        # the first layer that is of the same kind as layer i.
        units = [Unit.of(layer.parameters(), own_parameters(layer)) for layer in layers]
        signatures = zip((unit.parameters for unit in units), traits.layers, map(_module_classes, layers), strict=True)
        first_with: dict[object, int] = {}
        self.kinds = [first_with.setdefault(signature, index) for index, signature in enumerate(signatures)]
        self.layers = [units[kind] for kind in self.kinds]
        self.largest_layer = max(layer.elements for layer in self.layers)

        # Group the parameters outside the decoder layers as FSDP and ZeRO-3 gather them. If the embedding and the head
        # are tied, `self.embedding` and `self.head` are empty, and `self.tied` has their weight.
        outer = {name: value for name, value in parameters.items() if not name.startswith(f"{self.layers_name}.")}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        self.is_tied = embedding.weight is head.weight
        embedding_parameters = [] if self.is_tied else list(embedding.parameters())
        head_parameters = [] if self.is_tied else list(head.parameters())
        self.embedding = Unit.of(embedding_parameters)
        self.head = Unit.of(head_parameters)
        self.tied = Unit.of(head.parameters() if self.is_tied else [])
        # `self.rest` has the final norm and any other parameter outside the decoder layers, the embedding and the head.
        # If the embedding and the head are tied, their shared weight is in `self.rest` too, as well as in `self.tied`.
        in_units = {*embedding_parameters, *head_parameters}
        self.rest = Unit.of(parameter for parameter in outer.values() if parameter not in in_units)

        # For pipeline parallelism, group the parameters outside the decoder layers by whether the first or the last
        # stage holds them.
        after_layers = {name for name in outer if stock_name(name) in traits.flow.after}
        self.first_stage = Unit.of(
            parameter for name, parameter in outer.items() if name not in after_layers or name in traits.flow.before
        )
        self.last_stage = Unit.of(parameter for name, parameter in outer.items() if name in after_layers)

    @property
    def whole(self) -> list[Unit]:
        """All of the model's parameters, in groups.

        The first group has the leftover parameters, such as the final norm. Then come the embedding, the head, and one
        group per decoder layer.
        """
        return [self.rest, self.embedding, self.head, *self.layers]

    @cached_property
    def distinct(self) -> Counter[Unit]:
        """How often each group of parameters occurs. For example, 32 identical layers are one key with the count 32."""
        return Counter(self.whole)

    def on_stage(self, layers: range, is_first: bool, is_last: bool) -> list[Unit]:
        """List the groups of parameters on the pipeline stage that holds the decoder layers `layers`."""
        if is_first and is_last:
            return self.whole
        layer_units = self.layers[layers.start : layers.stop]
        if self._feeds_layers and is_last:
            return [self.rest, self.embedding, self.head, *layer_units]
        if is_first or self._feeds_layers:
            return [self.first_stage, *layer_units]
        return [self.last_stage, *layer_units] if is_last else layer_units


def _reached_share(model: PreTrainedModel) -> float:
    """Return the share of the base model's weights that are trained, either directly or through an adapter."""
    formats = weight_formats(model)
    adapted_experts = adapted_projections(model)
    reached = 0
    total = 0
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            continue
        elements = (formats[name].shape if name in formats else parameter.shape).numel()
        total += elements
        if parameter.requires_grad or ".base_layer." in name or stock_name(name) in adapted_experts:
            reached += elements
    return reached / total


def _module_classes(layer: nn.Module) -> tuple[str, ...]:
    """List the class names of a layer's modules, for comparing one layer with another.

    The classes themselves would not compare equal, because each module with quantized experts gets its own class.
    """
    return tuple(type(module).__name__ for module in layer.modules())
