"""Placing a model's decoder layers on as few devices as possible, for generation."""

from collections import UserDict
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.errors import Refusal
from launcher.hardware.devices import Device, Hardware
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.traits import Traits
from launcher.model.weights.formats.modules import weight_formats
from launcher.utils.units import counted, format_bytes

# Bytes reserved on each GPU for the CUDA context and library workspaces.
_GPU_OVERHEAD = 2**30
# An estimate of the memory for a layer's temporary activations during prefill, as a multiple of the size of the hidden
# states.
_WORKING_STATES = 16


def place_layers(
    model: PreTrainedModel, traits: Traits, hardware: Hardware, dtype: torch.dtype, tokens: int
) -> list[Device]:
    """Return the device of each decoder layer, leaving room for a KV cache of `tokens` tokens.

    Devices are filled in turn, starting with the device that has the most memory. That device also holds everything
    outside the layers, such as the embeddings and the head. Raises `Refusal` if the layers do not fit.
    """
    layers = model.get_submodule(traits.layers_name)
    needs = []
    for layer, layer_traits in zip(layers, traits.layers, strict=True):
        kv_per_token = sum(2 * site.num_kv_heads * site.head_dim * dtype.itemsize for site in layer_traits.attention)
        needs.append(_bytes(layer) + tokens * kv_per_token)
    # Loading a quantized model briefly holds each weight unquantized, and a forward pass dequantizes at most one weight
    # at a time. So reserve enough memory for an unquantized copy of the largest quantized weight.
    largest = max((weight_format.shape.numel() for weight_format in weight_formats(model).values()), default=0)
    working = tokens * traits.hidden_size * _WORKING_STATES * dtype.itemsize + largest * (dtype.itemsize + 1)
    if hardware.on_gpus:
        working += _GPU_OVERHEAD
    devices = sorted(hardware.devices, key=lambda device: -device.memory_bytes)
    if traits.flow.shares_weights:  # Layers that share weights must be on the same device.
        devices = devices[:1]
    outside = _bytes(model) - _bytes(layers)
    placed: list[Device] = []
    for device in devices:
        room = device.memory_bytes - working - (outside if device is devices[0] else 0)
        while len(placed) < len(needs) and needs[len(placed)] <= room:
            room -= needs[len(placed)]
            placed.append(device)
    if len(placed) < len(needs) or placed[0] is not devices[0]:
        other = "Free some memory, or add --cpu-ranks 1 to use the CPU." if hardware.on_gpus else "Use more memory."
        raise Refusal(
            "does-not-fit",
            f"generating up to {tokens:,} tokens takes {format_bytes(outside + sum(needs) + working)} or more, and "
            f"{format_bytes(sum(device.memory_bytes for device in devices))} is free on "
            f"{counted(len(devices), hardware.noun)}.\n  {other}",
        )
    return placed


def run_on(layer: nn.Module, device: torch.device, home: torch.device) -> None:
    """Make a layer run on `device`: wrap its forward to move the inputs there, and the outputs back to `home`.

    The KV cache is not moved, since each layer's entries are created on that layer's device.
    """
    wrap_forward(layer, partial(_visiting, device, home))


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context manager that makes `device` the current CUDA device. It does nothing for the CPU.

    Triton launches kernels on the current device, regardless of which device holds the inputs.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _visiting(device: torch.device, home: torch.device, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with as_current(device):
        output = forward(*_moved(args, device), **{name: _moved(value, device) for name, value in kwargs.items()})
    return _moved(output, home)


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) is tuple:
        return tuple(_moved(part, device) for part in value)
    # Some models pass attention keys and values to later layers in a `UserDict`. Move that too if it has a `to` method.
    return value.to(device) if isinstance(value, Tensor | UserDict) and hasattr(value, "to") else value


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
