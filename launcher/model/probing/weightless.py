"""Running the forward pass of a model of any size on the CPU, without allocating its weights.

Meta tensors have no values, so they cannot show which tokens influence which. Here activations are real, and only the
large weights are fake. Each fake matrix is a single number expanded to [outputs, inputs], which takes no memory.

A dispatch mode recognizes a fake matrix by its storage. It replaces any matmul with such a matrix by a fixed random map
of rank 8: [tokens, inputs] @ [inputs, 8] @ [8, outputs]. Embeddings come from a small pool of random numbers. All other
operators run as usual, so tokens mix exactly where the real model mixes them, and nowhere else.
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
    """Replaces `model`'s parameters with fakes that take almost no memory.

    The fakes behave like random weights, but only while this object is active as a context manager.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))
        self._maps: dict[tuple[int, int], Tensor] = {}
        self._seeds: dict[int, int] = {}  # The random seed of each fake matrix, keyed by its storage's address.
        self._names: dict[int, str] = {}  # The name of each parameter and buffer, keyed by its storage's address.
        for seed, (name, aliases) in enumerate(parameter_aliases(model).items()):
            old = model.get_parameter(name)
            if old.ndim == 2 or (old.ndim > 2 and old.numel() > _POOL):
                value = torch.full((), 0.01, dtype=old.dtype).expand(old.shape)
                self._seeds[_storage(value)] = seed
            elif old.ndim > 2:
                # Small expert and convolution weights are allocated in full and filled with random values. The values
                # are scaled down so that these modules' outputs do not dominate the hidden states.
                value = (self._random(seed, old.numel()) / math.sqrt(old.shape[-1])).view(old.shape).to(old.dtype)
            else:
                value = (0.5 + 0.1 * self._random(seed, old.numel())).view(old.shape).to(old.dtype)
            self._names[_storage(replace_parameter(model, aliases, value, old.requires_grad))] = name
        self._names |= {_storage(buffer): name for name, buffer in model.named_buffers()}
        self._reads: set[str] = set()
        # The names of the parameters and buffers that no operation has read so far.
        self.unused = set(self._names.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in args:
            for tensor in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(tensor, Tensor) and (name := self._names.get(_storage(tensor))):
                    self.unused.discard(name)
                    self._reads.add(name)
        if func._schema.is_mutable and isinstance(args[0], Tensor) and _storage(args[0]) in self._seeds:
            # Some models clamp or rescale their weights in place. Skip the operation, since this weight is a fake.
            return args[0]
        if func is aten.embedding.default and _storage(args[0]) in self._seeds:
            return self._look_up(*args[:2])
        # A batched matmul may clone its weight. A fake weight is one number expanded to the full shape, and a clone
        # would allocate that whole shape. So return a view instead.
        if func is aten.clone.default and _storage(args[0]) in self._seeds:
            return args[0].as_strided(args[0].shape, [0] * args[0].ndim)
        if func in (aten.mm.default, aten.bmm.default) and _storage(args[1]) in self._seeds:
            return self._fake_matmul(*args)
        if func in (aten.mm.default, aten.bmm.default) and _storage(args[0]) in self._seeds:
            return self._fake_matmul(args[1].mT, args[0].mT).mT.contiguous()
        if func is aten.addmm.default and _storage(args[2]) in self._seeds:
            return self._fake_matmul(*args[1:]) + args[0]
        return func(*args, **(kwargs or {}))

    def take_reads(self) -> set[str]:
        """Return the names of the parameters and buffers that the model has read since the last call to this method."""
        reads, self._reads = self._reads, set()
        return reads

    def _random(self, seed: int, count: int) -> Tensor:
        """Return `count` consecutive numbers from the random pool, starting at an offset that depends on `seed`."""
        start = seed * 7919 % _POOL
        return torch.cat([self._pool[start : start + count], *[self._pool] * ((start + count - 1) // _POOL)])[:count]

    def _map(self, seed: int, size: int) -> Tensor:
        """Return a cached random matrix, [size, _RANK]."""
        key = (seed % 16, size)
        if key not in self._maps:
            self._maps[key] = self._random(key[0], size * _RANK).view(size, _RANK)
        return self._maps[key]

    def _fake_matmul(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Multiply `inputs` by a fixed low-rank random matrix, in place of a weight matrix that was never allocated.

        `weight` is the placeholder for that weight matrix, and decides only the shape and the random seed. The shapes
        are those of `inputs @ weight`: [..., fan_in] to [..., fan_out].
        """
        seed = self._seeds[_storage(weight)]
        fan_in, fan_out = weight.shape[-2:]
        narrow = inputs.float() @ self._map(seed, fan_in) / math.sqrt(fan_in * _RANK * 4)
        return (narrow @ self._map(seed + 5, fan_out).T).to(inputs.dtype)

    def _look_up(self, table: Tensor, indices: Tensor) -> Tensor:
        """Return a different random vector for each index, in place of rows of an unallocated embedding table."""
        if indices.numel() and int(indices.max()) >= len(table):
            raise IndexError("index out of range in self")
        offsets = indices[..., None] * 4099 + torch.arange(table.shape[1]) + self._seeds[_storage(table)] * 7919
        return self._pool[offsets % _POOL].to(table.dtype)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
