"""A model's parameters, counted by the units in which engines place and gather them."""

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

# The size of the caches on `Unit`: enough for one plan, and bounded so that a long sweep does not keep growing.
_REMEMBERED_UNITS = 2048


@dataclass(frozen=True)
class ParameterShape:
    """One parameter, seen as a matrix that FSDP shards by rows."""

    rows: int
    row_elements: int
    item_bytes: int
    is_trainable: bool
    # Whether the rows belong to a mixture's experts, so that expert parallelism divides them among ranks.
    is_by_expert: bool = False

    @property
    def elements(self) -> int:
        return self.rows * self.row_elements


@dataclass(frozen=True)
class UnitSize:
    """The size of an unsharded unit, with the padding that sharding adds. Trainable parameters count in elements."""

    frozen_bytes: int
    trainable: int
    largest_trainable: int

    def bytes(self, trainable_item_bytes: int) -> int:
        return self.frozen_bytes + self.trainable * trainable_item_bytes


@dataclass(frozen=True, eq=False)
class Unit:
    """Parameters that an engine places or gathers together, such as a decoder layer's."""

    parameters: tuple[ParameterShape, ...]
    # Above 1, the unit holds one rank's share of a layer's experts, and is sharded only over ranks with the same share.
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
        """Return a layer's FSDP units: under expert parallelism, one rank's experts form a second unit."""
        experts = [shape for shape in self.parameters if shape.is_by_expert]
        if expert_parallel_size == 1 or not experts:
            return (self,)
        others = tuple(shape for shape in self.parameters if not shape.is_by_expert)
        local_experts = tuple(replace(shape, rows=shape.rows // expert_parallel_size) for shape in experts)
        return Unit(others), Unit(local_experts, expert_parallel_size)

    @lru_cache(maxsize=_REMEMBERED_UNITS)  # noqa: B019
    def size(self, row_multiple: int = 1) -> UnitSize:
        """Return the unit's size, with each parameter's rows padded to a multiple of `row_multiple`."""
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
    """The sizes of a meta-device model's parameters, in total and by unit."""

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

        # Only 4-bit weights are quantized as they are loaded. The other formats are already quantized on disk.
        quantized = {
            name: weight_format.shape.numel()
            for name, weight_format in weight_formats(model).items()
            if isinstance(getattr(weight_format, "whole", weight_format), FourBit)
        }
        self.largest_quantized = max(quantized.values(), default=0)
        # The bytes of the parameters that are loaded after the last quantized weight of that largest size.
        self.bytes_loaded_later = 0
        for name, parameter in reversed(parameters.items()):
            if quantized.get(name, 0) == self.largest_quantized:
                break
            self.bytes_loaded_later += parameter.nbytes

        # Layers with the same shapes, traits and modules are of one kind, which is the index of the first such layer.
        units = [Unit.of(layer.parameters(), own_parameters(layer)) for layer in layers]
        signatures = zip((unit.parameters for unit in units), traits.layers, map(_module_classes, layers), strict=True)
        first_with: dict[object, int] = {}
        self.kinds = [first_with.setdefault(signature, index) for index, signature in enumerate(signatures)]
        self.layers = [units[kind] for kind in self.kinds]
        self.largest_layer = max(layer.elements for layer in self.layers)

        # The units outside the layers, as FSDP and ZeRO-3 gather them. With tied weights, the first two are empty.
        outer = {name: value for name, value in parameters.items() if not name.startswith(f"{self.layers_name}.")}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        self.is_tied = embedding.weight is head.weight
        embedding_parameters = [] if self.is_tied else list(embedding.parameters())
        head_parameters = [] if self.is_tied else list(head.parameters())
        self.embedding = Unit.of(embedding_parameters)
        self.head = Unit.of(head_parameters)
        self.tied = Unit.of(head.parameters() if self.is_tied else [])
        # All other parameters outside the layers, including a tied embedding.
        in_units = {*embedding_parameters, *head_parameters}
        self.rest = Unit.of(parameter for parameter in outer.values() if parameter not in in_units)

        # The parameters outside the layers again, as a pipeline places them.
        after_layers = {name for name in outer if stock_name(name) in traits.flow.after}
        self.first_stage = Unit.of(
            parameter for name, parameter in outer.items() if name not in after_layers or name in traits.flow.before
        )
        self.last_stage = Unit.of(parameter for name, parameter in outer.items() if name in after_layers)

    @property
    def whole(self) -> list[Unit]:
        """All of the model's units."""
        return [self.rest, self.embedding, self.head, *self.layers]

    @cached_property
    def distinct(self) -> Counter[Unit]:
        """Each distinct unit, with the number of times that the model has it."""
        return Counter(self.whole)

    def on_stage(self, layers: range, is_first: bool, is_last: bool) -> list[Unit]:
        """List the units on the pipeline stage that holds `layers`."""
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
    """List a layer's module classes by name, because each module with quantized experts gets a new class object."""
    return tuple(type(module).__name__ for module in layer.modules())
