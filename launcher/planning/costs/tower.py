"""The memory and work of a vision tower, found by running it on fake tensors for the data's largest image."""

import json
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from launcher.hardware.devices import DTYPES, trainable_dtype
from launcher.model.builder import build_model
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.spec import ModelSpec
from launcher.model.vision.tower import VisionTower
from launcher.parallel.plans import Precision
from launcher.planning.costs.tracing.fake_tensors import FakeExecution, fake_like, storage_of
from launcher.planning.costs.tracing.tracer import CudaAutocast
from launcher.planning.costs.tracing.work import work_of

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TowerCost:
    """The size of a vision tower, and what it takes to encode the largest image."""

    parameters: int
    trainable: int
    largest_trainable: int
    weight_bytes: int
    # The bytes of the processor's outputs, such as the pixels.
    input_bytes: int
    # The most bytes that are allocated at once, besides the weights, in the forward pass and in the backward pass.
    forward_peak: int
    backward_peak: int
    # The bytes per image token that a trainable tower keeps from its forward pass to its backward pass, such as the
    # cosines and sines of its rotary embeddings.
    saved_per_token: float
    # The remaining fields cover the forward pass and, if the tower trains, the backward pass.
    flops_per_token: float
    # The part of `flops_per_token` that is attention over the whole image, and so is lower for a smaller image.
    whole_image_flops_per_token: float
    traffic_per_token: float
    launches_per_image: int


class _Meter:
    """Adds up the allocated bytes and the work of the operators that run on fake tensors."""

    def __init__(self, image_tokens: int) -> None:
        self._image_tokens = image_tokens
        self.whole_image_flops = 0.0
        self.live = 0
        self.peak = 0
        self.flops = 0.0
        self.traffic = 0.0
        self.launches = 0

    def observe(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = operator.overloadpacket.__name__
        work = work_of(name, inputs, outputs)
        self.flops += work.flops or _other_flops(name, inputs, outputs)
        if "scaled_dot_product" in name:
            # Count only attention over the whole image. If the tower cuts an image into tiles or windows, either the
            # batch has several rows, or each call has fewer patches than the image has tokens.
            batch, _, patches, _ = inputs[0].shape
            if batch == 1 and patches >= self._image_tokens:
                self.whole_image_flops += _other_flops(name, inputs, outputs)
        self.traffic += sum(passes * tensor.numel() * tensor.element_size() for tensor, passes in work.moved)
        self.launches += work.launches
        for tensor in outputs:
            storage = storage_of(tensor)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes()).atexit = False

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _other_flops(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> float:
    """Count the FLOPs of an SDPA or convolution operator, and return 0 for any other operator.

    `work_of` does not count these two, because they do not occur in a language model's trace.
    """
    if name == "convolution":
        return 2 * outputs[0].numel() * inputs[1].shape[1:].numel()
    if "scaled_dot_product" not in name:
        return 0
    is_backward = name.endswith("backward")
    query, key = inputs[is_backward : is_backward + 2]  # [batch, heads, tokens, head_dim]
    return (10 if is_backward else 4) * query.numel() * key.shape[2]


def tower_cost(
    spec: ModelSpec, precision: Precision, on_gpus: bool, trains: bool, settings: str, size: tuple[int, int]
) -> TowerCost:
    """Trace the vision tower on an image whose width and height are `size`.

    `settings` has the image processor's settings, as JSON. If `trains` is False, as in an evaluation, no backward pass
    is traced.
    """
    model = build_model(spec.with_vision(), DTYPES[precision], trainable_dtype(precision))
    is_mixed = DTYPES[precision] != torch.float32
    if on_gpus and is_mixed:
        # Wrap the blocks in `CudaAutocast` before `VisionTower` wraps them in activation checkpointing, so that
        # `CudaAutocast` is also active when a block is recomputed.
        blocks = spec.traits.vision.blocks
        CudaAutocast().wrap([model, *(model.get_submodule(blocks).children() if blocks else ())])
    tower = VisionTower(model, spec.traits.vision, spec.image_traits, _CPU)
    parameters = [model.get_parameter(name) for name in tower.names]
    trainable = [parameter.numel() for parameter in parameters if parameter.requires_grad]
    aliases = parameter_aliases(model)
    for name, meta in zip(tower.names, parameters, strict=True):
        fake = replace_parameter(model, aliases[name], fake_like(meta, meta.dtype), meta.requires_grad)
        if meta.requires_grad:  # Training preallocates the gradients, so keep them out of the measured peaks.
            fake.grad = fake_like(meta, meta.dtype)

    processor = spec.processor()
    processor.use_settings(json.loads(settings))
    # The image is white, because some towers take a tile of zeros for padding and skip it.
    inputs = processor.model_inputs([Image.new("RGB", size, "white")], processor.placeholder)
    tokens = int((inputs["input_ids"] == processor.image_token_id).sum())
    input_bytes = sum(value.nbytes for value in inputs.values() if isinstance(value, Tensor))

    meter = _Meter(tokens)
    with FakeExecution(1, meter.observe), torch.set_grad_enabled(trains), torch.random.fork_rng(devices=[]):
        with torch.autocast("cpu", DTYPES[precision], is_mixed, cache_enabled=False):
            features = tower.encode(inputs)
        forward_peak = meter.peak
        vectors = [features.embeddings, *(level for levels in features.extras.values() for level in levels)]
        saved = meter.live - sum(vector.nbytes for vector in vectors)
        vectors = [vector for vector in vectors if vector.requires_grad]
        meter.peak = 0
        if vectors:
            torch.autograd.backward(vectors, [torch.empty_like(vector) for vector in vectors])
    on_device = input_bytes if on_gpus else 0
    return TowerCost(
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(trainable),
        largest_trainable=max(trainable, default=0),
        weight_bytes=sum(parameter.nbytes for parameter in parameters),
        input_bytes=input_bytes,
        forward_peak=forward_peak + on_device,
        backward_peak=meter.peak and meter.peak + on_device,
        saved_per_token=saved / tokens if vectors else 0,
        flops_per_token=meter.flops / tokens,
        whole_image_flops_per_token=meter.whole_image_flops / tokens,
        traffic_per_token=meter.traffic / tokens,
        launches_per_image=meter.launches,
    )
