"""Reading a base model's tensors by their names in the model, whatever keys and format its checkpoint uses."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from launcher.errors import BadInput
from launcher.model.skeleton import parameter_aliases
from launcher.model.towers import is_within
from launcher.model.weights.checkpoint_keys import find_origins, to_checkpoint_keys
from launcher.model.weights.files import ALL, TensorFiles
from launcher.model.weights.formats.four_bit import FourBit, dequantized
from launcher.model.weights.formats.fp8 import ScaledRows
from launcher.model.weights.formats.mxfp4 import PackedBlocks
from launcher.model.weights.formats.storage import Fp8Storage, Storage
from launcher.utils.libraries import load_bitsandbytes


class PublishedWeights:
    """Reads tensors from a base model's checkpoint, given their names in the model.

    The constructor checks that the checkpoint has every parameter of the model.
    """

    def __init__(self, model: PreTrainedModel, files: list[Path], storage: Storage | None = None) -> None:
        self._model = model
        self._storage = storage
        self._files = TensorFiles(files)
        stored_shapes = self._files.shapes
        # The keys that the FP8 or MXFP4 weights would have in an unquantized checkpoint. For example, `down_proj`
        # stands for the stored pair `down_proj_blocks` (the values) and `down_proj_scales`.
        self._scaled = storage.quantized_keys(stored_shapes) if storage else set()
        # Each tensor's key and shape, as they would be if the checkpoint were dequantized.
        self._stored_shapes = stored_shapes
        if storage:
            self._stored_shapes = {
                key: storage.shape(key, stored_shapes) if key in self._scaled else stored_shapes[key]
                for key in storage.plain_keys(stored_shapes)
            }
        self._origins = find_origins(model, self._stored_shapes)
        self._used = {key for origin in self._origins.values() for key, _ in origin.keys}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self._check_scales()
        missing = []
        for name, aliases in parameter_aliases(model).items():
            stored = [alias for alias in aliases if alias in self._origins]
            if not stored:
                missing.append(name)
                continue
            self._check_stored(stored)
            self._origins |= dict.fromkeys(aliases, self._origins[stored[0]])
        if missing:
            raise BadInput(
                f"the weights in {self._files.folder} lack {len(missing)} tensors that its config.json calls for, "
                f"such as {missing[0]}. Check that the two belong together."
            )

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read_quantized(self, name: str, stored_as: str) -> Any:
        """Read a weight's packed values and scales, or return None if its quantization format is not `stored_as`."""
        key = self._origins[name].keys[0][0]
        if stored_as == FourBit.stored_as:
            return self._read_4bit(key) if self._is_4bit(key) else None
        return self._read_scaled(name) if self._storage and self._storage.method == stored_as else None

    def _read_scaled(self, name: str) -> ScaledRows | PackedBlocks | None:
        """Read an FP8 or MXFP4 weight without dequantizing it.

        Returns None if the weight is stored in another format. Also returns None if transformers rearranges the weight
        on loading in a way that would separate the values from their scales.
        """
        origin = self._origins[name]
        storage = self._storage
        keys = [key for key, _ in origin.keys]
        if not storage or not self._scaled.issuperset(keys):
            return None
        if origin.converter is None:
            return storage.read(keys[0], self._files.read)
        if not isinstance(storage, Fp8Storage) or not origin.moves_whole_matrices:
            return None
        if len(keys) == 1 and len(self._stored_shapes[keys[0]]) == len(self._shapes[name]):
            stored = self._files.read(keys[0]).view(torch.uint8)
            converted = origin.convert(self._model, lambda _: stored)[name]
            return storage.read(keys[0], self._files.read, is_transposed=not torch.equal(converted, stored))
        pieces = {key: storage.read(key, self._files.read) for key in keys}
        values = origin.convert(self._model, lambda key: pieces[key].values.view(torch.uint8))[name]
        scales = origin.convert(self._model, lambda key: pieces[key].scales)[name]
        self._check_shape(name, tuple(values.shape))
        return ScaledRows(values.view(torch.float8_e4m3fn), scales, pieces[keys[0]].columns)

    def keeps_fp32(self, name: str) -> bool:
        """Return whether a tensor is stored in fp32 although the checkpoint is otherwise in 16 bits.

        We take that as a sign that the tensor is sensitive to rounding, and should stay in fp32.
        """
        origin = self._origins.get(name)
        return bool(origin and self._files.dtypes.get(origin.keys[0][0]) == "F32" and self._has_16_bits)

    @cached_property
    def _has_16_bits(self) -> bool:
        return any(self._files.dtypes.get(key) in ("BF16", "F16") for key in self._used - self._scaled)

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert `tensors`, keyed by their names in the model, to the keys and layout that the checkpoint uses."""
        plain = {name: self._origins[name] for name in tensors if name in self._origins}
        keys = {name: origin.keys[0][0] for name, origin in plain.items() if origin.converter is None}
        converted = to_checkpoint_keys(self._model, {name: tensors[name] for name in tensors if name not in keys})
        # transformers transposes some tensors on loading but not on saving, so transpose those back here.
        for key, tensor in converted.items():
            if tensor.ndim > 1 and tensor.shape != self._stored_shapes.get(key) == tensor.mT.shape:
                converted[key] = tensor.mT
        return {key: tensors[name] for name, key in keys.items()} | converted

    def others(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yield the key and value of each checkpoint tensor that the model does not load, such as a vision tower's.

        Quantized tensors are dequantized.
        """
        packed = [key for key in self._files.shapes if self._is_4bit(key)]
        for key in self._stored_shapes:
            if key in packed and key not in self._used:
                yield key, dequantized(*self._read_4bit(key))
            elif key not in self._used and not is_within(key, packed):
                yield key, self._read_key(key, dtype)

    def other_bytes(self, dtype: torch.dtype) -> int:
        """Estimate the total size in bytes of the checkpoint's tensors that the model does not load.

        An FP8 tensor is counted in `dtype`, an fp32 tensor in fp32, and every other tensor in 16 bits.
        """
        sizes = {"F32": 4, "F8_E4M3": dtype.itemsize}
        others = (key for key in self._stored_shapes if key not in self._used)
        return sum(
            math.prod(self._stored_shapes[key]) * sizes.get(self._files.dtypes.get(key, ""), 2) for key in others
        )

    def _read_key(self, key: str, dtype: torch.dtype) -> Tensor:
        if self._storage and key in self._scaled:
            return self._storage.read(key, self._files.read).dequantize(dtype)
        return self._files.read(key)

    def _read_4bit(self, key: str) -> tuple[Tensor, Any]:
        parts = {other: self._files.read(other) for other in self._files.shapes if other.startswith(f"{key}.")}
        return self._files.read(key), load_bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))

    def _is_4bit(self, key: str) -> bool:
        return f"{key}.absmax" in self._files.shapes

    def read(self, name: str, rows: slice = ALL, dtype: torch.dtype = torch.float32) -> Tensor:
        """Read some rows of a tensor in its stored dtype. FP8 and MXFP4 tensors are dequantized to `dtype`."""
        origin = self._origins[name]
        if scaled := self._read_scaled(name):
            return scaled.rows(rows).dequantize(dtype)
        if stored := self.read_quantized(name, FourBit.stored_as):
            if origin.converter:
                raise BadInput(
                    f"{name} is stored in 4 bits in pieces that transformers has since joined. Name the 16-bit model."
                )
            weight = dequantized(*stored)
            return (weight if weight.shape == self._shapes[name] else weight.T)[rows]
        if origin.converter is None:
            return self._files.read(origin.keys[0][0], rows)
        tensor = origin.convert(self._model, lambda key: self._read_key(key, dtype))[name]
        self._check_shape(name, tuple(tensor.shape))
        return tensor[rows]

    def _check_scales(self) -> None:
        for key in self._stored_shapes:
            if self._storage and key in self._scaled:
                self._storage.check(key, self._files.shapes, self._files.dtypes)
            elif self._files.dtypes.get(key, "").startswith("F8"):
                raise BadInput(
                    f"{key} in {self._files.folder} is in FP8, without a {key}_scale_inv or without the "
                    'quant_method "fp8" in config.json. Name the model that it was made from.'
                )

    def _check_stored(self, aliases: list[str]) -> None:
        """Check that a parameter has the right shape in the checkpoint.

        `aliases` lists the names under which the checkpoint stores the parameter. A tied parameter, such as an
        embedding table that is also the output head, may be stored under several names. In that case, also check that
        the stored copies agree in their first 64 rows.
        """
        origin = self._origins[aliases[0]]
        if origin.converter is None and not self._is_4bit(origin.keys[0][0]):
            self._check_shape(aliases[0], self._stored_shapes[origin.keys[0][0]])
        if any(not torch.equal(self.read(aliases[0], slice(64)), self.read(other, slice(64))) for other in aliases[1:]):
            raise BadInput(
                f"the config in {self._files.folder} ties {' and '.join(aliases)}, but their weights differ. "
                'Set "tie_word_embeddings": false there.'
            )

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self._shapes[name]:
            raise BadInput(
                f"{name} in {self._files.folder} has shape {shape}, but its config.json calls for {self._shapes[name]}."
            )
