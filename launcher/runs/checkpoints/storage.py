"""Flat fp32 tensors, in pieces, as a safetensors file per rank.

The index is the files' headers, where a piece's name is `<key>@<first element>`. So any layout can read any range of
a tensor, however the ranks that saved it had it cut.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from launcher.errors import Stopped
from launcher.parallel.collectives import gather_from_ranks
from launcher.runs.checkpoints.manifest import FileEntry
from launcher.runs.checkpoints.tensor_writer import TensorWriter, header_room, raw_bytes
from launcher.utils import signals
from launcher.utils.disk import sync


@dataclass(frozen=True)
class Piece:
    """Some elements of the flat tensor `key`. They are fetched only when it is their turn to be written."""

    key: str
    elements: range
    fetch: Callable[[], Tensor]

    @property
    def name(self) -> str:
        return f"{self.key}@{self.elements.start}"


def save_pieces(pieces: Iterable[Piece], folder: Path, on_progress: Callable[[], None]) -> dict[str, FileEntry]:
    """Write every rank's pieces, each only once however many hold it. If one rank cannot, all raise its error."""
    held = {piece.name: piece for piece in pieces}
    sizes = gather_from_ranks({name: len(piece.elements) for name, piece in held.items()})
    writers = _choose_writers(sizes)
    own = [piece for name, piece in held.items() if writers[name] == dist.get_rank()]
    written: dict[str, FileEntry] | OSError
    try:
        written = _write(own, folder / f"rank{dist.get_rank()}.safetensors", on_progress) if own else {}
    except OSError as error:
        written = error
    files: dict[str, FileEntry] = {}
    for outcome in gather_from_ranks(written):
        if isinstance(outcome, OSError):
            raise outcome
        files |= outcome
    return files


def _choose_writers(sizes_by_rank: list[dict[str, int]]) -> dict[str, int]:
    """Give each piece to the least loaded of the ranks that hold it, starting with those that leave no choice."""
    holders = defaultdict(list)
    for rank, sizes in enumerate(sizes_by_rank):
        for name in sizes:
            holders[name].append(rank)
    loads, writers = [0] * len(sizes_by_rank), {}
    for name in sorted(holders, key=lambda name: len(holders[name])):
        writers[name] = rank = min(holders[name], key=loads.__getitem__)
        loads[rank] += sizes_by_rank[rank][name]
    return writers


def _write(pieces: list[Piece], file: Path, on_progress: Callable[[], None]) -> dict[str, FileEntry]:
    file.parent.mkdir(exist_ok=True)
    writer = TensorWriter(file.parent, file.stem, math.inf, header_room(piece.name for piece in pieces))
    running = 0
    for piece in pieces:
        tensor = piece.fetch().cpu()
        writer.add(piece.name, tensor)
        running = zlib.crc32(raw_bytes(tensor), running)
        on_progress()
    writer.finish()
    sync(file)
    return {file.name: FileEntry(bytes=file.stat().st_size, crc32=checksum(file, running))}


def checksum(file: Path, of_data: int | None = None, on_progress: Callable[[], None] = lambda: None) -> int:
    """Compute the CRC-32 of a safetensors file's data and then its header, the order that they are written in."""
    with file.open("rb") as stream:
        length = stream.read(8)
        header = stream.read(min(int.from_bytes(length, "little"), 2**27))
        running = of_data or 0
        while of_data is None and (block := stream.read(2**24)):
            running = zlib.crc32(block, running)
            on_progress()
            if number := signals.received():  # This may be a thread, which a signal does not interrupt.
                raise Stopped(number.name)
    return zlib.crc32(length + header, running)


class SavedTensors:
    """Reads any range of any tensor. `stored_key` gives the name that a key has in the files."""

    def __init__(self, files: Iterable[Path], stored_key: Callable[[str], str]) -> None:
        self._stored_key = stored_key
        self._pieces: dict[str, list[tuple[range, Path]]] = defaultdict(list)
        for file in files:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    key, _, start = name.rpartition("@")
                    (length,) = opened.get_slice(name).get_shape()
                    self._pieces[key].append((range(int(start), int(start) + length), file))

    def __contains__(self, key: str) -> bool:
        return self._stored_key(key) in self._pieces

    def read(self, key: str, elements: range) -> Tensor:
        key = self._stored_key(key)
        values, found = torch.empty(len(elements)), 0
        for piece, file in self._pieces.get(key, []):
            first, stop = max(piece.start, elements.start), min(piece.stop, elements.stop)
            if first >= stop:
                continue
            with safe_open(file, "pt") as opened:  # Afresh, so that its pages leave memory.
                part = opened.get_slice(f"{key}@{piece.start}")[first - piece.start : stop - piece.start]
                values[first - elements.start : stop - elements.start] = part
            found += stop - first
        if found != len(elements):
            raise ValueError(f"the checkpoint lacks part of {key}")
        return values
