"""A model's parameters, counted by the units that engines place and gather."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from torch import nn

from launcher.model.adapters.lora import is_adapter, stock_name
from launcher.model.experts.lora import adapted_projections
from launcher.model.experts.sites import own_parameters
from launcher.model.skeleton import decoder_layers
from launcher.model.traits import Traits
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.modules import count_parameters, weight_formats

# More than one plan has, and few enough that a long sweep does not grow.
_REMEMBERED_UNITS = 2048


@dataclass(frozen=True)
class Entry:
    """One parameter, as a matrix that FSDP shards by its rows."""

    rows: int
    row_elements: int
    item_bytes: int
    is_trainable: bool
    # Whether each expert has its own rows of it.
    is_by_expert: bool = False


@dataclass(frozen=True)
class Size:
    """The size of a whole unit, with the padding that sharding adds."""

    frozen_bytes: int
    trainable: int
    largest_trainable: int

    def bytes(self, trainable_item_bytes: int) -> int:
        return self.frozen_bytes + self.trainable * trainable_item_bytes


@dataclass(frozen=True, eq=False)
class Unit:
    """Parameters that are placed or gathered together, such as a layer's."""

    entries: tuple[Entry, ...]
    # The ranks that each have such a unit of their own, and shard it only with those in the same place of other groups.
    owners: int = 1

    @classmethod
    def of(cls, parameters: Any, by_expert: Collection[nn.Parameter] = frozenset()) -> "Unit":
        def entry(p: nn.Parameter) -> Entry:
            rows = len(p) if p.ndim else 1
            return Entry(rows, p.numel() // max(rows, 1), p.element_size(), p.requires_grad, p in by_expert)

        return cls(tuple(map(entry, parameters)))

    @lru_cache(maxsize=_REMEMBERED_UNITS)  # noqa: B019
    def divided(self, owners: int) -> tuple["Unit", ...]:
        """Give the units that FSDP makes of this one, when so many ranks divide its experts among them."""
        own = tuple(replace(entry, rows=entry.rows // owners) for entry in self.entries if entry.is_by_expert)
        if owners == 1 or not own:
            return (self,)
        return Unit(tuple(entry for entry in self.entries if not entry.is_by_expert)), Unit(own, owners)

    @lru_cache(maxsize=_REMEMBERED_UNITS)  # noqa: B019
    def size(self, row_multiple: int = 1) -> Size:
        counts = [-(-entry.rows // row_multiple) * row_multiple * entry.row_elements for entry in self.entries]
        trainable = [count for count, entry in zip(counts, self.entries, strict=True) if entry.is_trainable]
        frozen = [n * entry.item_bytes for n, entry in zip(counts, self.entries, strict=True) if not entry.is_trainable]
        return Size(sum(frozen), sum(trainable), max(trainable, default=0))

    @property
    def elements(self) -> list[int]:
        return [entry.rows * entry.row_elements for entry in self.entries]


class ParameterCounts:
    def __init__(self, model: Any, traits: Traits) -> None:
        prefix, layers = decoder_layers(model)
        self.parameters = count_parameters(model)
        self.layers_name, self._feeds_layers = prefix, traits.flow.feeds_layers
        self.trained_tensors = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.trainable = sum(parameter.numel() for parameter in self.trained_tensors.values())
        self.reached = _reached(model)
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self.largest_bytes = max(parameter.nbytes for parameter in model.parameters())
        # Of the weights that are quantized as they are loaded. The other formats come so.
        formats = weight_formats(model).items()
        quantized = {
            name: one.shape.numel() for name, one in formats if isinstance(getattr(one, "whole", one), FourBit)
        }
        self.largest_quantized = max(quantized.values(), default=0)
        # Of the parameters that come after the last of the largest.
        self.bytes_loaded_later = 0
        for name, parameter in reversed(list(model.named_parameters())):
            if quantized.get(name, 0) == self.largest_quantized:
                break
            self.bytes_loaded_later += parameter.nbytes
        # Each layer's kind is the number of the first one like it.
        units = [Unit.of(layer.parameters(), own_parameters(layer)) for layer in layers]
        first_like: dict[object, int] = {}
        likeness = zip((unit.entries for unit in units), traits.layers, map(_structure, layers), strict=True)
        self.kinds = [first_like.setdefault(like, index) for index, like in enumerate(likeness)]
        self.layers = [units[kind] for kind in self.kinds]
        self.largest_layer = max(sum(layer.elements) for layer in self.layers)

        outer = {name: parameter for name, parameter in model.named_parameters() if not name.startswith(f"{prefix}.")}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.is_tied = embedding.weight is head.weight
        ends = [[] if self.is_tied else list(module.parameters()) for module in (embedding, head)]
        self.embedding, self.head = map(Unit.of, ends)
        self.tied = Unit.of(head.parameters() if self.is_tied else [])
        # With the tied embedding, if there is one.
        self.rest = Unit.of(p for p in outer.values() if not any(p is end for end in ends[0] + ends[1]))
        is_after = {name: stock_name(name) in traits.flow.after for name in outer}
        self.first_stage = Unit.of(p for name, p in outer.items() if not is_after[name] or name in traits.flow.before)
        self.last_stage = Unit.of(p for name, p in outer.items() if is_after[name])

    @property
    def whole(self) -> list[Unit]:
        return [self.rest, self.embedding, self.head, *self.layers]

    @cached_property
    def distinct(self) -> Counter[Unit]:
        return Counter(self.whole)

    def on_stage(self, layers: range, is_first: bool, is_last: bool) -> list[Unit]:
        if is_first and is_last:
            return self.whole
        if self._feeds_layers and is_last:
            return [self.rest, self.embedding, self.head, *self.layers[layers.start :]]
        ends = [self.first_stage] if is_first or self._feeds_layers else [self.last_stage] if is_last else []
        return ends + self.layers[layers.start : layers.stop]


def _reached(model: Any) -> float:
    """Give the share of the stock model's weights that are trained, themselves or through an adapter."""
    formats, on_experts = weight_formats(model), adapted_projections(model)
    sizes = {True: 0, False: 0}
    for name, parameter in model.named_parameters():
        if not is_adapter(name):
            is_reached = parameter.requires_grad or ".base_layer." in name or stock_name(name) in on_experts
            sizes[is_reached] += (formats[name].shape if name in formats else parameter.shape).numel()
    return sizes[True] / sum(sizes.values())


def _structure(layer: nn.Module) -> tuple[str, ...]:
    """Name the classes of a layer's modules. A module with quantized experts has a class of its own, by one name."""
    return tuple(type(module).__name__ for module in layer.modules())
