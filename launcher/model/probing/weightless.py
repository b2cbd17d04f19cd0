"""Running a model of any size on real numbers, without its weights.

Each matrix is one number broadcast to the matrix's shape, and a product with it is replaced by a cheap random map of
the same shape. Tokens mix exactly where the real model mixes them, and nowhere else.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.model.skeleton import parameter_aliases, replace_parameter

aten = torch.ops.aten
_RANK = 8
_POOL = 2**16


class Weightless(TorchDispatchMode):
    """Gives `model` stand-in parameters. They act as weights only inside the `with` block."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))
        self._maps: dict[tuple[int, int], Tensor] = {}
        self._seeds: dict[int, int] = {}
        self._names: dict[int, str] = {}
        for seed, (name, aliases) in enumerate(parameter_aliases(model).items()):
            old = model.get_parameter(name)
            if old.ndim == 2 or (old.ndim > 2 and old.numel() > _POOL):
                value = torch.full((), 0.01, dtype=old.dtype).expand(old.shape)
                self._seeds[_storage(value)] = seed
            elif old.ndim > 2:  # Small experts and convolutions. Larger values would drown what other layers add.
                value = (self._random(seed, old.numel()) / math.sqrt(old.shape[-1])).view(old.shape).to(old.dtype)
            else:
                value = (0.5 + 0.1 * self._random(seed, old.numel())).view(old.shape).to(old.dtype)
            self._names[_storage(replace_parameter(model, aliases, value, old.requires_grad))] = name
        self._names |= {_storage(buffer): name for name, buffer in model.named_buffers()}
        self._reads: set[str] = set()
        # The parameters and buffers that no operation has read so far.
        self.unused = set(self._names.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in args:
            for tensor in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(tensor, Tensor) and (name := self._names.get(_storage(tensor))):
                    self.unused.discard(name)
                    self._reads.add(name)
        if func._schema.is_mutable and isinstance(args[0], Tensor) and _storage(args[0]) in self._seeds:
            return args[0]  # A model may clamp or rescale its own weights.
        if func is aten.embedding.default and _storage(args[0]) in self._seeds:
            return self._look_up(*args[:2])
        if func is aten.clone.default and _storage(args[0]) in self._seeds:  # As a batched product does first.
            return args[0].as_strided(args[0].shape, [0] * args[0].ndim)
        if func in (aten.mm.default, aten.bmm.default) and _storage(args[1]) in self._seeds:
            return self._product(*args)
        if func in (aten.mm.default, aten.bmm.default) and _storage(args[0]) in self._seeds:
            return self._product(args[1].mT, args[0].mT).mT.contiguous()
        if func is aten.addmm.default and _storage(args[2]) in self._seeds:
            return self._product(*args[1:]) + args[0]
        return func(*args, **(kwargs or {}))

    def take_reads(self) -> set[str]:
        """Return the parameters and buffers read since the last call."""
        reads, self._reads = self._reads, set()
        return reads

    def _random(self, seed: int, count: int) -> Tensor:
        start = seed * 7919 % _POOL
        return torch.cat([self._pool[start : start + count], *[self._pool] * ((start + count - 1) // _POOL)])[:count]

    def _map(self, seed: int, size: int) -> Tensor:
        key = (seed % 16, size)
        if key not in self._maps:
            self._maps[key] = self._random(key[0], size * _RANK).view(size, _RANK)
        return self._maps[key]

    def _product(self, inputs: Tensor, weight: Tensor) -> Tensor:
        seed, (fan_in, fan_out) = self._seeds[_storage(weight)], weight.shape[-2:]
        narrow = inputs.float() @ self._map(seed, fan_in) / math.sqrt(fan_in * _RANK * 4)
        return (narrow @ self._map(seed + 5, fan_out).T).to(inputs.dtype)

    def _look_up(self, table: Tensor, indices: Tensor) -> Tensor:
        if indices.numel() and int(indices.max()) >= len(table):
            raise IndexError("index out of range in self")
        offsets = indices[..., None] * 4099 + torch.arange(table.shape[1]) + self._seeds[_storage(table)] * 7919
        return self._pool[offsets % _POOL].to(table.dtype)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
