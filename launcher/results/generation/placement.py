"""Placing copies of a model on the devices, for generation.

A device holds a whole copy if the model and one reply's cache fit on it. Otherwise several devices of a node each hold
a share of the layers. The memory that the weights leave is for the cache, and decides how many replies a copy decodes
at a time.
"""

import bisect
import itertools
from collections import UserDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.errors import Refusal
from launcher.hardware.devices import Device, Hardware
from launcher.model.cache_size import MAX_ROWS, CacheSize
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.traits import Traits
from launcher.model.weights.formats.modules import weight_formats
from launcher.utils.units import counted, format_bytes

# Bytes reserved on each GPU for the CUDA context and library workspaces.
_GPU_OVERHEAD = 2**30
# The memory that PyTorch's allocator reserves for the cache, as a multiple of the cache's size.
_FRAGMENTATION = 1.1


@dataclass(frozen=True)
class Demand:
    """The size of a generation job. Lengths are in tokens."""

    prompts: int
    longest_prompt: int
    max_new_tokens: int
    has_images: bool
    most_copies: int | None = None

    @property
    def tokens(self) -> int:
        return self.longest_prompt + self.max_new_tokens


@dataclass(frozen=True)
class Copy:
    """Where one copy of the model is. The first layer's device also holds everything outside the layers."""

    layer_devices: tuple[Device, ...]
    # How many replies of the greatest length the copy has room for, and the memory for them.
    rows: int
    cache_bytes: int

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(self.layer_devices))


def place_copies(
    model: PreTrainedModel, traits: Traits, hardware: Hardware, dtype: torch.dtype, demand: Demand
) -> list[Copy]:
    """Return as many copies as fit the hardware, but no more than there are prompts. `model` needs no weights.

    Raises `Refusal` if not even one copy fits.
    """
    fitting = _Fitting(model, traits, dtype, demand, hardware.on_gpus)
    groups = []
    for _, of_node in itertools.groupby(hardware.devices, key=lambda device: device.host):
        groups += fitting.groups(list(of_node))
    groups = groups[: min(demand.prompts, demand.most_copies or demand.prompts)]
    if not groups:
        node = [device for device in hardware.devices if device.host == hardware.devices[0].host]
        other = "Free some memory, or add --cpu-ranks 1 to use the CPU." if hardware.on_gpus else "Use more memory."
        if not _share_a_view(node):
            other = "Each task sees only its own GPU. Ask SLURM for --gpus-per-node, and not --gpus-per-task."
        raise Refusal(
            "does-not-fit",
            f"generating up to {demand.tokens:,} tokens takes about {format_bytes(fitting.spread_bytes(len(node)))}, "
            f"of which {format_bytes(fitting.size.row_bytes(demand.tokens))} is one reply's cache, and "
            f"{format_bytes(sum(device.memory_bytes for device in node))} is free on "
            f"{counted(len(node), hardware.noun)}.\n  {other} A lower --max-new-tokens needs less cache.",
        )
    wanted_rows = min(MAX_ROWS, -(-demand.prompts // len(groups)))
    return [fitting.largest_batch(group, wanted_rows) for group in groups]


def describe_copies(copies: Sequence[Copy], noun: str) -> str:
    """Say where the copies are and how large their batches are. `noun` is what a device is called."""
    spread = max(len(copy.devices) for copy in copies)
    where = f"spread over {counted(spread, noun)}" if spread > 1 else f"on one {noun}"
    held = f"{len(copies)} copies, each {where}" if len(copies) > 1 else f"one copy, {where}"
    rows = sum(copy.rows for copy in copies)
    cache = format_bytes(max(copy.cache_bytes for copy in copies))
    return f"{held}, {rows} at a time, with up to {cache} of cache{' each' if len(copies) > 1 else ''}"


class _Fitting:
    """Finds whether a copy of the model fits some devices, with a cache for some number of rows."""

    def __init__(
        self, model: PreTrainedModel, traits: Traits, dtype: torch.dtype, demand: Demand, on_gpus: bool
    ) -> None:
        layers = model.get_submodule(traits.layers_name)
        self.size = CacheSize.of(model, traits, dtype)
        self._demand = demand
        self._can_spread = not traits.flow.shares_weights
        self._layer_bytes = [_bytes(layer) for layer in layers]
        self._outside_bytes = _bytes(model) - _bytes(layers)
        # Loading a quantized model briefly holds each weight unquantized, and a forward pass dequantizes at most one
        # weight at a time. So reserve enough memory for an unquantized copy of the largest quantized weight.
        largest = max((weight_format.shape.numel() for weight_format in weight_formats(model).values()), default=0)
        self._fixed_bytes = largest * (dtype.itemsize + 1) + (_GPU_OVERHEAD if on_gpus else 0)

    def spread_bytes(self, devices: int) -> int:
        """Return the memory that the model and one reply need, if they are spread over this many devices.

        Each device needs its own working memory. A layer cannot be split, so each device but the last may also leave
        nearly a layer's memory unused.
        """
        needs = self._layer_needs(rows=1)
        unused = (devices - 1) * max(needs)
        return self._outside_bytes + sum(needs) + devices * self._working_bytes(rows=1) + unused

    def groups(self, node: list[Device]) -> list[list[Device]]:
        """Divide a node's devices into the smallest groups that each hold a copy, the largest devices first."""
        groups: list[list[Device]] = []
        group: list[Device] = []
        for device in sorted(node, key=lambda device: -device.memory_bytes):
            group = [*group, device] if self._can_spread and _share_a_view(node) else [device]
            if self._placed(group, rows=1):
                groups.append(group)
                group = []
        # The devices that are left over give the copies that are already spread more room for their caches.
        spread = [held for held in groups if len(held) > 1]
        for held, device in zip(itertools.cycle(spread), group, strict=False):
            held.append(device)
        return groups

    def largest_batch(self, devices: list[Device], wanted_rows: int) -> Copy:
        rows = bisect.bisect_left(range(1, wanted_rows + 1), True, key=lambda rows: not self._placed(devices, rows))
        return Copy(tuple(self._placed(devices, rows)), rows, rows * self.size.row_bytes(self._demand.tokens))

    def _placed(self, devices: list[Device], rows: int) -> list[Device]:
        """Fill the devices in turn, and return each layer's device. The list is empty if the layers do not fit."""
        needs = self._layer_needs(rows)
        placed: list[Device] = []
        for device in devices:
            room = device.memory_bytes - self._working_bytes(rows) - (0 if placed else self._outside_bytes)
            while len(placed) < len(needs) and needs[len(placed)] <= room:
                room -= needs[len(placed)]
                placed.append(device)
        return placed if len(placed) == len(needs) else []

    def _layer_needs(self, rows: int) -> list[int]:
        caches = (rows * layer.row_bytes(self._demand.tokens) for layer in self.size.layers)
        return [weights + int(_FRAGMENTATION * cache) for weights, cache in zip(self._layer_bytes, caches, strict=True)]

    def _working_bytes(self, rows: int) -> int:
        demand = self._demand
        # A batch of short prompts has more rows than a batch of the longest, but no more tokens than its cache holds.
        prefill_tokens = min(demand.prompts * demand.longest_prompt, rows * demand.tokens)
        prefill = self.size.prefill_bytes(demand.longest_prompt, -(-prefill_tokens // demand.longest_prompt))
        # The vision tower's activations are taken to be as large as the prefill's.
        activations = 2 * prefill if demand.has_images else prefill
        return self._fixed_bytes + activations + rows * self.size.working_row_bytes(demand.tokens)


def _share_a_view(node: list[Device]) -> bool:
    """Return whether one process can use all of a node's devices. It cannot if each task sees its own GPU as GPU 0."""
    return len({device.index for device in node}) == len(node)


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
