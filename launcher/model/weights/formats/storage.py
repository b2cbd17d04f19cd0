"""How FP8 and MXFP4 checkpoints store each quantized tensor: one key for its values, and another for its scales."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from launcher.errors import BadInput
from launcher.model.weights.formats.base import WeightFormat
from launcher.model.weights.formats.fp8 import Block, Fp8, ScaledRows, blocks_of
from launcher.model.weights.formats.mxfp4 import BLOCK, Mxfp4, PackedBlocks

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Storage(ABC):
    """Reads the quantized tensors of an FP8 or MXFP4 checkpoint.

    The methods identify a tensor by its plain `key`, which is the key that it would have in an unquantized checkpoint.
    """

    title: ClassVar[str]
    # The `quant_method` in the config of checkpoints that are stored in this format.
    method: ClassVar[str]
    # The suffixes of the two keys that hold a quantized tensor's values and scales, in that order. For example, MXFP4
    # stores the tensor "down_proj" as "down_proj_blocks" and "down_proj_scales".
    suffixes: ClassVar[tuple[str, str]]

    def quantized_keys(self, keys: Collection[str]) -> set[str]:
        """Find the quantized tensors among a checkpoint's `keys`, and return the keys they would have if unquantized.

        For example, MXFP4's "down_proj_blocks" and "down_proj_scales" together give "down_proj".
        """
        values, scales = self.suffixes
        stems = {key.removesuffix(scales) for key in keys if key.endswith(scales)}
        return {stem for stem in stems if stem + values in keys}

    def plain_keys(self, keys: Collection[str]) -> list[str]:
        """List the keys that a checkpoint with these `keys` would have after being dequantized."""
        stems = {stem + suffix: stem for stem in self.quantized_keys(keys) for suffix in self.suffixes}
        kept = (key for key in keys if not key.endswith(("activation_scale", "input_scale")))
        return list(dict.fromkeys(stems.get(key, key) for key in kept))

    def check(self, key: str, stored: Mapping[str, Shape], dtypes: Mapping[str, str]) -> None:  # noqa: B027
        """Raise an error if the values or scales of the tensor `key` have the wrong dtype or shape for this format."""

    @abstractmethod
    def shape(self, key: str, stored: Mapping[str, Shape]) -> Shape: ...

    @abstractmethod
    def read(
        self, key: str, read: Callable[[str], Tensor], is_transposed: bool = False
    ) -> ScaledRows | PackedBlocks: ...

    @abstractmethod
    def make_format(self, shape: torch.Size, dtype: torch.dtype, transposed: bool = False) -> WeightFormat: ...


@dataclass(frozen=True)
class Fp8Storage(Storage):
    title = "FP8"
    method = Fp8.stored_as
    suffixes = ("", "_scale_inv")

    block: Block | None

    def check(self, key: str, stored: Mapping[str, Shape], dtypes: Mapping[str, str]) -> None:
        shape, scales = (stored[key + suffix] for suffix in self.suffixes)
        if dtypes.get(key) != "F8_E4M3" or len(shape) < 2:
            raise BadInput(f"{key} has a scale, but is no matrix in FP8 e4m3. Name the model that it was made from.")
        is_by_block = self.block and scales == blocks_of(shape, self.block)
        if not is_by_block and math.prod(scales) != math.prod(shape[:-2]) and scales != (*shape[:-1], 1):
            raise BadInput(
                f"{key} has shape {shape} and scales of shape {scales}, which the weight_block_size of its "
                f"config.json, {self.block}, does not explain."
            )

    def shape(self, key: str, stored: Mapping[str, Shape]) -> Shape:
        return stored[key]

    def read(self, key: str, read: Callable[[str], Tensor], is_transposed: bool = False) -> ScaledRows:
        values, scales = (read(key + suffix) for suffix in self.suffixes)
        if is_transposed:
            block = self.block and (self.block[1], self.block[0])
            return ScaledRows.of(values.mT, scales.mT if scales.ndim > 1 else scales, block)
        return ScaledRows.of(values, scales, self.block)

    def make_format(self, shape: torch.Size, dtype: torch.dtype, transposed: bool = False) -> Fp8:
        return Fp8(shape, dtype, transposed, self.block)


@dataclass(frozen=True)
class Mxfp4Storage(Storage):
    title = "MXFP4"
    method = Mxfp4.stored_as
    suffixes = ("_blocks", "_scales")

    def shape(self, key: str, stored: Mapping[str, Shape]) -> Shape:
        blocks, exponents = (stored[key + suffix] for suffix in self.suffixes)
        if len(exponents) < 2 or blocks != (*exponents, BLOCK // 2):
            raise BadInput(f"{key} has blocks of shape {blocks} and scales of shape {exponents}, which is not MXFP4.")
        return *exponents[:-2], exponents[-1] * BLOCK, exponents[-2]

    def read(self, key: str, read: Callable[[str], Tensor], is_transposed: bool = False) -> PackedBlocks:
        return PackedBlocks(*(read(key + suffix).view(torch.uint8) for suffix in self.suffixes))

    def make_format(self, shape: torch.Size, dtype: torch.dtype, transposed: bool = False) -> Mxfp4:
        return Mxfp4(shape, dtype, transposed)


def storage_of(settings: Mapping[str, Any]) -> Storage | None:
    """Return the `Storage` that a `quantization_config` describes, or None if that is neither FP8 nor MXFP4."""
    if settings.get("quant_method") == Mxfp4Storage.method:
        return Mxfp4Storage()
    if settings.get("quant_method") != Fp8Storage.method:
        return None
    block = settings.get("weight_block_size", (128, 128))
    if block is None:
        return Fp8Storage(None)
    if not isinstance(block, list | tuple) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
        raise BadInput(f"the model's config.json has weight_block_size {block!r:.40}, which should be two sizes.")
    return Fp8Storage((block[0], block[1]))
