"""Dealing a model's layers to as few devices as hold them, for generating."""

from collections import UserDict
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import Refusal
from launcher.hardware.devices import Device, Hardware
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.traits import Traits
from launcher.model.weights.formats.modules import weight_formats
from launcher.utils.units import counted, format_bytes

# CUDA's context and workspaces.
_GPU_OVERHEAD = 2**30
# The hidden states' worth that a layer holds while it reads a prompt.
_WORKING_STATES = 16


def place_layers(model: Any, traits: Traits, hardware: Hardware, dtype: torch.dtype, tokens: int) -> list[Device]:
    """Give each layer its device, with room for the keys and values of so many tokens. All else is on the first."""
    layers = model.get_submodule(traits.layers_name)
    needs = [
        _bytes(layer) + tokens * sum(2 * site.num_kv_heads * site.head_dim * dtype.itemsize for site in own.attention)
        for layer, own in zip(layers, traits.layers, strict=True)
    ]
    # The largest weight in a format is whole in 16 bits while it is quantized, and at most that while it is used.
    largest = max((one.shape.numel() for one in weight_formats(model).values()), default=0)
    working = tokens * traits.hidden_size * _WORKING_STATES * dtype.itemsize + largest * (dtype.itemsize + 1)
    working += _GPU_OVERHEAD if hardware.on_gpus else 0
    devices = sorted(hardware.devices, key=lambda device: -device.memory_bytes)[
        : 1 if traits.flow.shares_weights else None
    ]
    outside, placed = _bytes(model) - _bytes(layers), list[Device]()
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
    """Have a layer take its inputs to its device, and its outputs back. The cache follows each layer by itself."""
    wrap_forward(layer, partial(_visiting, device, home))


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make a card the current one within a block, since Triton's kernels run on that, wherever their inputs are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _visiting(device: torch.device, home: torch.device, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with as_current(device):
        output = forward(*_moved(args, device), **{name: _moved(value, device) for name, value in kwargs.items()})
    return _moved(output, home)


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) is tuple:
        return tuple(_moved(part, device) for part in value)
    # Some layers leave their keys for later ones in a mapping that can be moved.
    return value.to(device) if isinstance(value, Tensor | UserDict) and hasattr(value, "to") else value


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
