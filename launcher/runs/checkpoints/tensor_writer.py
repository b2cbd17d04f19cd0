"""Writing safetensors files one tensor at a time. The safetensors library would need all tensors in memory at once."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch

_TYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# The default number of bytes reserved for a safetensors header. The header comes first in the file, but its content is
# known only after the last tensor is written. Unused bytes are filled with spaces, as the format allows.
_HEADER_BYTES = 2**18 - 8


def header_room(keys: Iterable[str]) -> int:
    """Return the number of bytes to reserve for a safetensors header that lists a tensor for each of these keys."""
    return 8 * (16 + sum(len(json.dumps(key)) // 8 + 16 for key in keys))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class TensorWriter:
    """Writes tensors, one at a time, to `<stem>.safetensors`.

    If the tensors exceed `max_file_bytes`, they are split over several numbered files, and an index file is added.
    """

    def __init__(self, folder: Path, stem: str, max_file_bytes: float, header_bytes: int = _HEADER_BYTES) -> None:
        self._folder = folder
        self._stem = stem
        self._max_file_bytes = max_file_bytes
        self._header_bytes = header_bytes
        # The header of each file so far, which maps a tensor's key to its dtype, shape and offsets.
        self._headers: list[dict[str, Any]] = []
        self._total_bytes = 0
        self._file = self._open()

    def add(self, key: str, tensor: torch.Tensor) -> None:
        entry = {"dtype": _TYPE_CODES[tensor.dtype], "shape": list(tensor.shape)}
        entry_bytes = len(json.dumps({key: entry})) + 48
        is_full = self._data_bytes and self._data_bytes + tensor.nbytes > self._max_file_bytes
        if is_full or entry_bytes > self._header_room:
            self._close()
            self._file = self._open()
        self._headers[-1][key] = entry | {"data_offsets": [self._data_bytes, self._data_bytes + tensor.nbytes]}
        self._file.write(raw_bytes(tensor))
        self._header_room -= entry_bytes
        self._data_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def finish(self) -> None:
        """Close the last file, and give each file its final name, such as model-00001-of-00003.safetensors."""
        self._close()
        count = len(self._headers)
        weight_map: dict[str, str] = {}
        for number, header in enumerate(self._headers, 1):
            numbering = f"-{number:05}-of-{count:05}" if count > 1 else ""
            name = f"{self._stem}{numbering}.safetensors"
            self._part(number).rename(self._folder / name)
            weight_map |= dict.fromkeys(header, name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / f"{self._stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _part(self, number: int) -> Path:
        return self._folder / f"{self._stem}.{number}.part"

    def _open(self) -> BinaryIO:
        self._headers.append({})
        self._data_bytes = 0
        self._header_room = self._header_bytes - 64
        file = self._part(len(self._headers)).open("wb")
        file.seek(8 + self._header_bytes)
        return file

    def _close(self) -> None:
        header = json.dumps({"__metadata__": {"format": "pt"}} | self._headers[-1]).encode()
        with self._file:
            self._file.seek(0)
            self._file.write(self._header_bytes.to_bytes(8, "little") + header.ljust(self._header_bytes))
