"""The sizes of the stock copy of a model, with which a rank generates replies during a run."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from transformers import PreTrainedModel

from launcher.hardware.devices import DTYPES, trainable_dtype
from launcher.model.adapters.names import stock_name
from launcher.model.cache_size import CacheSize
from launcher.model.spec import ModelSpec
from launcher.model.stock_copy import build_stock_copy, streamable_parameters
from launcher.model.towers import is_within
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.model.weights.formats.modules import weight_formats
from launcher.parallel.plans import Precision

# Which pipeline stage holds some parameters: that of the layer with this index, the first stage, the last, or both.
Place = int | Literal["first", "last", "both"]


@dataclass(frozen=True)
class Weights:
    """The size of some of the copy's parameters, such as those of one layer."""

    place: Place
    tensors: int
    bytes: int
    # The bytes of the parameters whose dtype is the same in training. The copy can use the engine's tensors for those.
    shareable_bytes: int
    largest_bytes: int

    def is_on_stage(self, layers: range, is_first: bool, is_last: bool) -> bool:
        if isinstance(self.place, int):
            return self.place in layers
        return {"first": is_first, "last": is_last, "both": is_first or is_last}[self.place]


@dataclass(frozen=True)
class StockCopySizes:
    # The parameters of each layer that can be streamed.
    layers: tuple[Weights, ...]
    # The language model's other parameters, which are always resident.
    outside: tuple[Weights, ...]
    tower: Weights
    buffer_bytes: int
    # The most bytes of quantized weights that are dequantized at a time.
    dequantized_bytes: int
    cache: CacheSize


@lru_cache(maxsize=4)
def stock_copy_sizes(spec: ModelSpec, precision: Precision, has_images: bool) -> StockCopySizes:
    traits = spec.traits
    model = build_stock_copy(spec, DTYPES[precision], has_images)
    parameters = dict(model.named_parameters())

    def is_shareable(name: str) -> bool:
        parameter = parameters[name]
        return not parameter.requires_grad or parameter.dtype == trainable_dtype(precision)

    def weights_of(place: Place, names: list[str]) -> Weights:
        tensors = [parameters[name] for name in names]
        return Weights(
            place=place,
            tensors=len(tensors),
            bytes=sum(tensor.nbytes for tensor in tensors),
            shareable_bytes=sum(parameters[name].nbytes for name in names if is_shareable(name)),
            largest_bytes=max((tensor.nbytes for tensor in tensors), default=0),
        )

    def place_of(name: str) -> Place:
        if name.startswith(f"{traits.layers_name}."):
            return traits.layer_of(name)
        if stock_name(name) not in traits.flow.after:
            return "first"
        return "both" if stock_name(name) in traits.flow.before else "last"

    by_layer = streamable_parameters(model, traits)
    in_towers = [name for name in parameters if is_within(name, traits.towers)]
    outside: dict[Place, list[str]] = {}
    for name in sorted(parameters.keys() - set(in_towers).union(*by_layer)):
        outside.setdefault(place_of(name), []).append(name)
    return StockCopySizes(
        layers=tuple(weights_of(layer, names) for layer, names in enumerate(by_layer)),
        outside=tuple(weights_of(place, names) for place, names in outside.items()),
        tower=weights_of("first", in_towers),
        buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
        dequantized_bytes=_dequantized_bytes(model, DTYPES[precision]),
        cache=CacheSize.of(model, traits, DTYPES[precision]),
    )


def _dequantized_bytes(model: PreTrainedModel, dtype: torch.dtype) -> int:
    elements = [
        weight.shape.numel() * weight.at_once // weight.count if isinstance(weight, ByExpert) else weight.shape.numel()
        for weight in weight_formats(model).values()
    ]
    return max(elements, default=0) * dtype.itemsize
