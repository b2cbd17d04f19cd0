"""Reading weight files one tensor at a time, or only some rows of a tensor."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from launcher.errors import BadInput, first_line

ALL = slice(None)


class TensorFiles:
    """Reads tensors from safetensors or PyTorch weight files.

    Each read memory-maps the file afresh, so the mapped pages are released when the returned tensor is freed.
    """

    def __init__(self, files: list[Path]) -> None:
        self.folder = files[0].parent
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Each tensor's dtype as safetensors names it, such as "BF16". This stays empty for PyTorch files.
        self.dtypes: dict[str, str] = {}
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

    def _shapes_in(self, file: Path) -> dict[str, tuple[int, ...]]:
        if file.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in _unpickle(file).items()}
        with safe_open(file, "pt") as opened:
            parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            self.dtypes |= {key: part.get_dtype() for key, part in parts.items()}
            return {key: tuple(part.get_shape()) for key, part in parts.items()}


def _unpickle(file: Path) -> dict[str, Tensor]:
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"  # PyTorch's older, non-zip format cannot be memory-mapped.
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
