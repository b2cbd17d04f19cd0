"""Frozen weights in bitsandbytes' 4 bits.

A weight and all its scales are one flat parameter of bytes, so every strategy shards and moves it like any other.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import bitsandbytes
import torch
from bitsandbytes.functional import QuantState, create_dynamic_map, dequantize_4bit, get_4bit_type, quantize_4bit
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from launcher.errors import Refusal
from launcher.model.skeleton import expert_modules

_BLOCK = 64
_SCALE_BLOCK = 256
_ALIGNMENT = 16


@dataclass(frozen=True)
class Quantization:
    """`nested` is double quantization. `linears` names the modules to quantize; experts always are."""

    linears: tuple[str, ...]
    kind: str = "nf4"
    nested: bool = True


@dataclass(frozen=True)
class Packing:
    """Where the parts of one weight lie among its bytes."""

    shape: torch.Size
    dtype: torch.dtype
    kind: str
    nested: bool
    # Conv1D stores (inputs, outputs), and is quantized as the Linear that it stands for.
    transposed: bool = False

    @property
    def _sizes(self) -> list[int]:
        blocks = -(-self.shape.numel() // _BLOCK)
        scales = [blocks, 4 * -(-blocks // _SCALE_BLOCK), 4] if self.nested else [4 * blocks]
        return [-(-self.shape.numel() // 2), *scales]

    @property
    def nbytes(self) -> int:
        return sum(map(_aligned, self._sizes))

    def quantize(self, weight: Tensor, device: torch.device) -> Tensor:
        weight = (weight.T if self.transposed else weight).to(device, self.dtype).contiguous()
        return self.join(
            *quantize_4bit(weight, blocksize=_BLOCK, compress_statistics=self.nested, quant_type=self.kind)
        )

    def matches(self, state: Any) -> bool:
        return (state.shape, state.quant_type, state.nested, state.blocksize) == (
            self.shape,
            self.kind,
            self.nested,
            _BLOCK,
        )

    def join(self, packed: Tensor, state: Any) -> Tensor:
        joined = torch.zeros(self.nbytes, dtype=torch.uint8, device=packed.device)
        parts = [packed, state.absmax, *([state.state2.absmax, state.offset] if self.nested else [])]
        for target, part in zip(self._parts(joined), parts, strict=True):
            target.copy_(part.reshape(-1).view(torch.uint8))
        return joined

    def split(self, joined: Tensor) -> tuple[Tensor, Any]:
        packed, *scales = self._parts(joined.detach())
        code, scale_code = _codes(self.kind, joined.device)
        state = partial(
            QuantState, shape=self.shape, code=code, blocksize=_BLOCK, quant_type=self.kind, dtype=self.dtype
        )
        if not self.nested:
            return packed[:, None], state(scales[0].view(torch.float32))
        second = QuantState(scales[1].view(torch.float32), code=scale_code, blocksize=_SCALE_BLOCK, dtype=torch.float32)
        return packed[:, None], state(scales[0], offset=scales[2].view(torch.float32)[0], state2=second)

    def dequantize(self, joined: Tensor) -> Tensor:
        return dequantized(*self.split(joined))

    def _parts(self, joined: Tensor) -> list[Tensor]:
        padded = joined.split([_aligned(size) for size in self._sizes])
        return [part[:size] for part, size in zip(padded, self._sizes, strict=True)]


def dequantized(packed: Tensor, state: Any) -> Tensor:
    """Dequantize a weight. With AVX-512, bitsandbytes scales a block wrongly if it runs from one row into the next."""
    if state.shape[-1] % state.blocksize == 0:
        return dequantize_4bit(packed, state)
    as_one_row = copy.copy(state)
    as_one_row.shape = torch.Size([1, math.prod(state.shape)])
    return dequantize_4bit(packed.view(-1, 1), as_one_row).view(state.shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@cache
def _codes(kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
    return get_4bit_type(kind, device=device), create_dynamic_map().to(device)


def _empty(packing: Packing) -> nn.Parameter:
    return nn.Parameter(torch.empty(packing.nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)


class Linear4bit(nn.Module):
    def __init__(self, packing: Packing, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.packing = packing
        self.out_features, self.in_features = packing.shape
        self.weight = _empty(packing)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        out = _Product.apply(inputs.to(self.packing.dtype), self.weight, self.packing)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class _Product(torch.autograd.Function):
    """bitsandbytes' own keeps a view of the weight until the backward pass, which ZeRO-3 could then not free."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        ctx.save_for_backward(weight)
        if packing.shape[-1] % _BLOCK:  # Its fused product has the fault that `dequantized` avoids.
            return inputs @ packing.dequantize(weight).T
        return bitsandbytes.matmul_4bit(inputs, *packing.split(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.packing.dequantize(*ctx.saved_tensors), None, None


class _Dequantized(nn.Module):
    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self.packing = packing

    def forward(self, joined: Tensor) -> Tensor:
        return self.packing.dequantize(joined)


def quantize_skeleton(model: nn.Module, quantization: Quantization, dtype: torch.dtype) -> None:
    """Make room for 4-bit weights, in a model that has no weights yet and may already have its adapter."""
    packing = partial(Packing, dtype=dtype, kind=quantization.kind, nested=quantization.nested)
    for name in quantization.linears:
        name += ".base_layer" * hasattr(model.get_submodule(name), "base_layer")
        old: Any = model.get_submodule(name)
        shape = old.weight.T.shape if isinstance(old, Conv1D) else old.weight.shape
        model.set_submodule(name, Linear4bit(packing(shape, transposed=isinstance(old, Conv1D)), old.bias))
    for experts in expert_modules(model):
        # Fused experts are bare parameters, which bitsandbytes' conversion would leave in 16 bits.
        for owner in list(experts.modules()):
            for name, weight in list(owner.named_parameters(recurse=False)):
                if weight.ndim > 1 and "bias" not in name and not isinstance(owner, nn.Linear):
                    if weight.numel() >= 2**31:
                        raise Refusal("unsupported", f"the experts' {name} is too large for bitsandbytes to quantize.")
                    setattr(owner, name, _empty(packing(weight.shape)))
                    parametrize.register_parametrization(owner, name, _Dequantized(packing(weight.shape)), unsafe=True)
        experts.forward = partial(_dequantizing_once, experts.forward)


def _dequantizing_once(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with parametrize.cached():
        return forward(*args, **kwargs)


def has_quantized_experts(module: nn.Module) -> bool:
    return any(isinstance(part, _Dequantized) for part in module.modules())


def quantized_parts(layer: nn.Module) -> list[nn.Module]:
    """Its 4-bit linears with their adapters, and the blocks that route to 4-bit experts."""
    return [
        module
        for module in layer.modules()
        if isinstance(getattr(module, "base_layer", module), Linear4bit)
        or (module is not layer and hasattr(module, "experts") and has_quantized_experts(module))
    ]


def packings(model: nn.Module) -> dict[str, Packing]:
    """By the name of each 4-bit parameter."""
    return {
        f"{name}.weight" if isinstance(module, Linear4bit) else f"{name.removesuffix('.0')}.original": module.packing
        for name, module in model.named_modules()
        if isinstance(module, Linear4bit | _Dequantized)
    }


def count_parameters(model: nn.Module) -> int:
    """As the model had them before it was quantized."""
    packed = packings(model)
    return sum(math.prod(packed[name].shape if name in packed else p.shape) for name, p in model.named_parameters())
