"""Writing and reading a checkpoint's tensors.

Each rank writes one safetensors file. The files can be loaded with any other sharding or number of ranks.

Every tensor is flattened and stored in fp32 as *pieces*, which are contiguous ranges of its elements. A piece is named
`<key>@<first element>`, so the safetensors headers say where every element is, and no separate index is needed.

Saving moves no tensor between ranks. The ranks exchange only their pieces' names and sizes, to agree on one writer for
each replicated piece. Loading assembles any range of a tensor from the pieces that overlap that range.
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
    """A contiguous range of the elements of the flattened tensor `key`, to be saved in a checkpoint.

    `fetch` returns those elements. It is called just before the piece is written, so that the pieces are never all in
    memory at once.
    """

    key: str
    elements: range
    fetch: Callable[[], Tensor]

    @property
    def name(self) -> str:
        return f"{self.key}@{self.elements.start}"


def save_pieces(pieces: Iterable[Piece], folder: Path, on_progress: Callable[[], None]) -> dict[str, FileEntry]:
    """Write this rank's share of the pieces, and return the sizes and checksums of all ranks' files.

    Every rank must call this. A piece that several ranks hold is written once. If any rank fails to write, every rank
    raises that rank's `OSError`.
    """
    held = {piece.name: piece for piece in pieces}
    sizes_by_rank = gather_from_ranks({name: len(piece.elements) for name, piece in held.items()})
    writers = _choose_writers(sizes_by_rank)
    to_write = [piece for name, piece in held.items() if writers[name] == dist.get_rank()]
    written: dict[str, FileEntry] | OSError
    try:
        written = _write(to_write, folder / f"rank{dist.get_rank()}.safetensors", on_progress) if to_write else {}
    except OSError as error:
        written = error
    files: dict[str, FileEntry] = {}
    for outcome in gather_from_ranks(written):
        if isinstance(outcome, OSError):
            raise outcome
        files |= outcome
    return files


def _choose_writers(sizes_by_rank: list[dict[str, int]]) -> dict[str, int]:
    """Map each piece's name to the rank that will write it, so that all ranks write about the same amount.

    A piece is a range of a tensor's elements, and several ranks may hold the same piece. `sizes_by_rank[r]` gives the
    size of each piece that rank r holds. Of the ranks that hold a piece, the one with the least to write so far is
    chosen. Pieces that are held by the fewest ranks are assigned first.
    """
    holders = defaultdict(list)
    for rank, sizes in enumerate(sizes_by_rank):
        for name in sizes:
            holders[name].append(rank)
    loads = [0] * len(sizes_by_rank)
    writers = {}
    for name in sorted(holders, key=lambda name: len(holders[name])):
        rank = min(holders[name], key=loads.__getitem__)
        writers[name] = rank
        loads[rank] += sizes_by_rank[rank][name]
    return writers


def _write(pieces: list[Piece], file: Path, on_progress: Callable[[], None]) -> dict[str, FileEntry]:
    file.parent.mkdir(exist_ok=True)
    writer = TensorWriter(file.parent, file.stem, math.inf, header_room(piece.name for piece in pieces))
    data_crc = 0
    for piece in pieces:
        tensor = piece.fetch().cpu()
        writer.add(piece.name, tensor)
        data_crc = zlib.crc32(raw_bytes(tensor), data_crc)
        on_progress()
    writer.finish()
    sync(file)
    return {file.name: FileEntry(bytes=file.stat().st_size, crc32=checksum(file, data_crc))}


def checksum(file: Path, data_crc: int | None = None, on_progress: Callable[[], None] = lambda: None) -> int:
    """Compute the CRC-32 of a safetensors file, over the tensor data first and then the header.

    That is the order in which shardfit writes the two parts. So a caller that has just written the file can pass the
    CRC-32 of the tensor data as `data_crc`, and then only the header is read from disk.
    """
    with file.open("rb") as stream:
        header_length = stream.read(8)
        header = stream.read(min(int.from_bytes(header_length, "little"), 2**27))
        if data_crc is None:
            data_crc = 0
            while block := stream.read(2**24):
                data_crc = zlib.crc32(block, data_crc)
                on_progress()
                if number := signals.received():  # Signals do not interrupt worker threads, so poll for them.
                    raise Stopped(number.name)
    return zlib.crc32(header_length + header, data_crc)


class SavedTensors:
    """Reads ranges of a checkpoint's flattened tensors. `stored_key` maps a caller's key to the key in the files."""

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
        """Return these elements of the flattened tensor `key`, as an fp32 CPU tensor of shape [len(elements)]."""
        key = self._stored_key(key)
        values = torch.empty(len(elements))
        filled = 0
        for piece, file in self._pieces.get(key, []):
            first = max(piece.start, elements.start)
            stop = min(piece.stop, elements.stop)
            if first >= stop:
                continue
            # Reopen the file for each read, so that its memory-mapped pages do not stay resident.
            with safe_open(file, "pt") as opened:
                part = opened.get_slice(f"{key}@{piece.start}")[first - piece.start : stop - piece.start]
                values[first - elements.start : stop - elements.start] = part
            filled += stop - first
        if filled != len(elements):
            raise ValueError(f"the checkpoint lacks part of {key}")
        return values
