"""bitsandbytes' 4-bit formats, NF4 and FP4, as QLoRA uses them.

The flattened weight is cut into blocks of 64 values that share a scale. Each value is a 4-bit index into a table of 16
numbers. With double quantization, the scales are themselves stored as 8-bit codes, in blocks of 256. The parts are:

    packed values        [numel / 2] uint8
    scales               [blocks] fp32, or with double quantization [blocks] uint8
    second-level scales  [blocks / 256] fp32, only with double quantization
    offset               [1] fp32, added to every scale, only with double quantization
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from launcher.errors import BadInput, Refusal
from launcher.kernels import operators
from launcher.model.weights.formats.base import WeightFormat
from launcher.utils.libraries import load_bitsandbytes

_BLOCK = 64
_SCALE_BLOCK = 256


@dataclass(frozen=True)
class FourBit(WeightFormat):
    """A weight in 4 bits. `kind` is "nf4" or "fp4", and `nested` turns on double quantization."""

    stored_as = "bitsandbytes"

    kind: str = "nf4"
    nested: bool = True

    @property
    def part_bytes(self) -> list[int]:
        blocks = -(-self.shape.numel() // _BLOCK)
        scales = [blocks, 4 * -(-blocks // _SCALE_BLOCK), 4] if self.nested else [4 * blocks]
        return [-(-self.shape.numel() // 2), *scales]

    def quantize(self, weight: Tensor, device: torch.device) -> Tensor:
        """Quantize a floating-point weight on `device`, and return its flat bytes."""
        weight = (weight.T if self.transposed else weight).to(device, self.dtype).contiguous()
        quantize = load_bitsandbytes().functional.quantize_4bit
        return self._join(*quantize(weight, blocksize=_BLOCK, compress_statistics=self.nested, quant_type=self.kind))

    def adopt(self, name: str, stored: Any) -> Tensor:
        packed, state = stored
        stored_form = state.shape, state.quant_type, state.nested, state.blocksize
        if stored_form != (self.shape, self.kind, self.nested, _BLOCK):
            raise BadInput(f"{name} is not stored in the 4-bit form that the model's config.json describes.")
        return self._join(packed, state)

    def _join(self, packed: Tensor, state: Any) -> Tensor:
        return self.join(packed, state.absmax, *([state.state2.absmax, state.offset] if self.nested else []))

    def _with_state(self, packed: Tensor, *scales: Tensor) -> tuple[Tensor, Any]:
        """Return the packed values and a `QuantState` of the scales, as bitsandbytes expects them, without copying."""
        code, scale_code = _codes(self.kind, packed.device)
        make = load_bitsandbytes().functional.QuantState
        state = partial(make, shape=self.shape, code=code, blocksize=_BLOCK, quant_type=self.kind, dtype=self.dtype)
        if not self.nested:
            return packed[:, None], state(scales[0].view(torch.float32))
        second = make(scales[1].view(torch.float32), code=scale_code, blocksize=_SCALE_BLOCK, dtype=torch.float32)
        return packed[:, None], state(scales[0], offset=scales[2].view(torch.float32)[0], state2=second)

    def dequantize_parts(self, *parts: Tensor) -> Tensor:
        return dequantized(*self._with_state(*parts))

    def divides_among(self, experts: int) -> bool:
        return self.shape.numel() % (experts * _BLOCK) == 0

    def bytes_per_expert(self, experts: int) -> list[int]:
        if not self.nested:
            return super().bytes_per_expert(experts)
        blocks = self.shape.numel() // experts // _BLOCK
        return [blocks * _BLOCK // 2, blocks, 4 * (-(-blocks // _SCALE_BLOCK) + 1), 4, 4]

    def parts_by_expert(self, joined: Tensor, experts: int) -> list[Tensor]:
        """Split the experts' quantized weight into packed values and scales, each shaped [experts, bytes per expert].

        `joined` holds the whole weight as one flat tensor of bytes.

        With double quantization, each group of 256 consecutive scales shares one second-level scale, and a group may
        span two experts. So each expert gets its own copy of the second-level scales that it needs. An extra tensor
        gives the position of each expert's first scale within its group, from 0 to 255.
        """
        if not self.nested:
            return super().parts_by_expert(joined, experts)
        packed, codes, second, offset = self.parts(joined)
        second = second.view(torch.float32)
        touched = self.bytes_per_expert(experts)[2] // 4
        starts = torch.arange(0, len(codes), len(codes) // experts, dtype=torch.int32, device=joined.device)[:, None]
        places = (starts // _SCALE_BLOCK + torch.arange(touched, device=joined.device)).clamp(max=len(second) - 1)
        second_level = [part.view(torch.uint8) for part in (second[places], starts % _SCALE_BLOCK)]
        return [packed.view(experts, -1), codes.view(experts, -1), *second_level, offset.expand(experts, -1)]

    def dequantize_experts(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        if not self.nested:
            return super().dequantize_experts(parts, shape)
        packed, codes, second, start, offset = parts
        places = (start.view(torch.int32) + torch.arange(codes.shape[1], device=codes.device)) // _SCALE_BLOCK
        scales = second.view(torch.float32).gather(1, places).mul_(_codes(self.kind, codes.device)[1][codes.int()])
        scales = scales.add_(offset.view(torch.float32)).view(-1).view(torch.uint8)
        return replace(self, shape=shape, nested=False).dequantize_parts(packed.flatten(), scales)

    def dequantize_experts_in_one_pass(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        out = parts[0].new_empty(shape, dtype=self.dtype)
        operators.dequantize_4bit(out.view(len(parts[0]), -1), parts, *_codes(self.kind, out.device))
        return out

    def multiply(self, inputs: Tensor, joined: Tensor, in_one_pass: bool = False) -> Tensor:
        # bitsandbytes' `matmul_4bit` mishandles quantization blocks that span two rows, so dequantize first.
        if self.shape[-1] % _BLOCK:
            return super().multiply(inputs, joined)
        return load_bitsandbytes().matmul_4bit(inputs, *self._with_state(*self.parts(joined)))

    def check_size(self, what: str) -> None:
        if self.shape.numel() >= 2**31:
            raise Refusal("unsupported", f"{what} is too large for bitsandbytes to quantize.")


def dequantized(packed: Tensor, state: Any) -> Tensor:
    """Dequantize a 4-bit weight.

    On CPUs with AVX-512, bitsandbytes scales a quantization block wrongly if the block spans two rows. So a weight that
    has such blocks is dequantized as a single long row, and then reshaped.
    """
    dequantize_4bit = load_bitsandbytes().functional.dequantize_4bit
    if state.shape[-1] % state.blocksize == 0:
        return dequantize_4bit(packed, state)
    as_one_row = copy.copy(state)
    as_one_row.shape = torch.Size([1, math.prod(state.shape)])
    return dequantize_4bit(packed.view(-1, 1), as_one_row).view(state.shape)


@cache
def _codes(kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the lookup tables for the 4-bit values, [16], and for the 8-bit scales, [256]."""
    functions = load_bitsandbytes().functional
    return functions.get_4bit_type(kind, device=device), functions.create_dynamic_map().to(device)
