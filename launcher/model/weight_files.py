"""Reading pretrained weights a tensor at a time, or only some rows of one."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from launcher.errors import BadInput, first_line
from launcher.libraries import load_bitsandbytes
from launcher.model.checkpoint_keys import find_origins, to_checkpoint_keys
from launcher.model.formats.four_bit import dequantized
from launcher.model.skeleton import parameter_aliases
from launcher.model.towers import is_within

ALL = slice(None)


class TensorFiles:
    """Files of tensors. Each is mapped afresh for each read, so that its pages leave memory with the tensor."""

    def __init__(self, files: list[Path]) -> None:
        self.folder = files[0].parent
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._file_of: dict[str, Path] = {}
        for file in files:
            try:
                shapes = self._shapes_in(file)
            except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
                raise BadInput(f"cannot read the weights in {file}: {first_line(error)}. Fetch it again.") from None
            self.shapes |= shapes
            self._file_of |= dict.fromkeys(shapes, file)

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        file = self._file_of[key]
        if file.suffix != ".safetensors":
            tensor = _unpickle(file)[key]
        else:
            with safe_open(file, "pt") as opened:
                tensor = opened.get_tensor(key)
        return tensor if rows == ALL else tensor[rows]

    @staticmethod
    def _shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
        if file.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in _unpickle(file).items()}
        with safe_open(file, "pt") as opened:
            return {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118


def _unpickle(file: Path) -> dict[str, Tensor]:
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"  # The older format cannot be mapped.
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)


class PublishedWeights:
    """A stock model's tensors by the model's own names. Construction checks that none is missing."""

    def __init__(self, model: Any, files: list[Path]) -> None:
        self._model = model
        self._files = TensorFiles(files)
        self._origins = find_origins(model, self._files.shapes)
        self._used = {key for origin in self._origins.values() for key, _ in origin.keys}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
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

    def read_quantized(self, name: str) -> tuple[Tensor, Any] | None:
        """Read a weight's packed values and their scales, if it is stored in a weight format."""
        key = self._origins[name].keys[0][0]
        return self._read_4bit(key) if self._is_4bit(key) else None

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give some of the model's tensors the keys and layout that they have in these files."""
        plain = {name: self._origins[name] for name in tensors if name in self._origins}
        keys = {name: origin.keys[0][0] for name, origin in plain.items() if origin.converter is None}
        converted = to_checkpoint_keys(self._model, {name: tensors[name] for name in tensors if name not in keys})
        for key, tensor in converted.items():  # transformers transposes some only when it loads them.
            if tensor.ndim > 1 and tensor.shape != self._files.shapes.get(key) == tensor.mT.shape:
                converted[key] = tensor.mT
        return {key: tensors[name] for name, key in keys.items()} | converted

    def others(self) -> Iterator[tuple[str, Tensor]]:
        """Read the files' tensors that the model has no place for: as they are stored, unless that is in 4 bits."""
        packed = [key for key in self._files.shapes if self._is_4bit(key)]
        for key in self._files.shapes:
            if key in packed and key not in self._used:
                yield key, dequantized(*self._read_4bit(key))
            elif key not in self._used and not is_within(key, packed):
                yield key, self._files.read(key)

    def _read_4bit(self, key: str) -> tuple[Tensor, Any]:
        parts = {other: self._files.read(other) for other in self._files.shapes if other.startswith(f"{key}.")}
        return self._files.read(key), load_bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))

    def _is_4bit(self, key: str) -> bool:
        return f"{key}.absmax" in self._files.shapes

    def read(self, name: str, rows: slice = ALL) -> Tensor:
        origin = self._origins[name]
        if stored := self.read_quantized(name):
            if origin.converter:
                raise BadInput(
                    f"{name} is stored in 4 bits in pieces that transformers has since joined. Name the 16-bit model."
                )
            weight = dequantized(*stored)
            return (weight if weight.shape == self._shapes[name] else weight.T)[rows]
        if origin.converter is None:
            return self._files.read(origin.keys[0][0], rows)
        tensor = origin.convert(self._model, self._files.read)[name]
        self._check_shape(name, tuple(tensor.shape))
        return tensor[rows]

    def _check_stored(self, aliases: list[str]) -> None:
        origin = self._origins[aliases[0]]
        if origin.converter is None and not self._is_4bit(origin.keys[0][0]):
            self._check_shape(aliases[0], self._files.shapes[origin.keys[0][0]])
        if any(not torch.equal(self.read(aliases[0], slice(64)), self.read(other, slice(64))) for other in aliases[1:]):
            raise BadInput(
                f"the config in {self._files.folder} ties {' and '.join(aliases)}, but their weights differ. "
                'Set "tie_word_embeddings": false there.'
            )

    def _check_shape(self, name: str, found: tuple[int, ...]) -> None:
        if found != self._shapes[name]:
            raise BadInput(
                f"{name} in {self._files.folder} has shape {found}, but its config.json calls for {self._shapes[name]}."
            )
