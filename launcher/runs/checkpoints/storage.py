"""Flat fp32 tensors through torch.distributed.checkpoint, as a safetensors file per rank.

Its own storage keeps its index as a pickle, which would run code when read, and its safetensors storage holds a whole
file in memory. Here the index is the files' headers, where a piece's name is `<key>@<first element>`.
"""

import math
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from launcher import signals
from launcher.disk import sync
from launcher.errors import Stopped
from launcher.runs.checkpoints.manifest import FileEntry
from launcher.runs.checkpoints.tensor_writer import TensorWriter, header_room, raw_bytes

_FP32 = TensorProperties(torch.float32)


@dataclass(frozen=True)
class Piece:
    """Some elements of the flat tensor `key`, which has `total`. They are fetched only when it is their turn."""

    key: str
    total: int
    elements: range
    fetch: Callable[[], Tensor]


def save_pieces(pieces: Iterable[Piece], folder: Path, on_progress: Callable[[], None]) -> dict[str, FileEntry]:
    """Write every rank's pieces, each only once however many hold it. Rank 0 learns of all the files."""
    writer = _Writer(folder, on_progress)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(pieces))
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    return writer.files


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
    """Reads any part of any tensor, however the ranks that saved it had it cut."""

    def __init__(self, files: Iterable[Path], stored_key: Callable[[str], str]) -> None:
        self._reader, self._stored_key = _Reader(files), stored_key

    def __contains__(self, key: str) -> bool:
        return self._stored_key(key) in self._reader.metadata.state_dict_metadata

    def read(self, key: str, elements: range) -> Tensor:
        key, target = self._stored_key(key), torch.empty(len(elements))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load({key: target}, storage_reader=self._reader, planner=_LoadPlanner(elements), no_dist=True)
            except dcp.CheckpointException as error:
                raise next(iter(error.failures.values()))[0] from None
        return target


def _chunk(elements: range) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size([elements.start]), torch.Size([len(elements)]))


def _name(index: MetadataIndex) -> str:
    assert index.offset is not None
    return f"{index.fqn}@{index.offset[0]}"


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {MetadataIndex(piece.key, [piece.elements.start]): piece for piece in pieces}

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, piece: Piece) -> dcp.WriteItem:
            data = TensorWriteData(_chunk(piece.elements), _FP32, torch.Size([piece.total]))
            return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(index, piece) for index, piece in self._pieces.items()])

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index].fetch().cpu()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, elements: range) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._elements = elements

    def create_local_plan(self) -> dcp.LoadPlan:
        (key,), metadata = self.state_dict, self.metadata
        stored: Any = metadata and metadata.state_dict_metadata[key]
        items = create_read_items_for_chunk_list(key, stored, [_chunk(self._elements)])
        if sum(item.lengths[0] for item in items) != len(self._elements):
            raise ValueError(f"the checkpoint lacks part of {key}")
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn]


class _Storage:
    """The parts of the reader's and the writer's interface that need nothing done."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_Storage, dcp.StorageWriter):
    def __init__(self, folder: Path, on_progress: Callable[[], None]) -> None:
        self._file = folder / f"rank{dist.get_rank()}.safetensors"
        self._on_progress = on_progress
        self.files: dict[str, FileEntry] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        if not plan.items:
            return _done([])
        file, running = self._file, 0
        file.parent.mkdir(exist_ok=True)
        writer = TensorWriter(file.parent, file.stem, math.inf, header_room(_name(item.index) for item in plan.items))
        for item in plan.items:
            tensor: Any = planner.resolve_data(item)
            writer.add(_name(item.index), tensor)
            running = zlib.crc32(raw_bytes(tensor), running)
            self._on_progress()
        writer.finish()
        sync(file)
        entry = FileEntry(bytes=file.stat().st_size, crc32=checksum(file, running))
        return _done([WriteResult(plan.items[0].index, entry.bytes, {file.name: entry})])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self.files = {name: entry for some in results for one in some for name, entry in one.storage_data.items()}


class _Reader(_Storage, dcp.StorageReader):
    def __init__(self, files: Iterable[Path]) -> None:
        self._file_of: dict[str, Path] = {}
        chunks = defaultdict(list)
        for file in files:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    key, _, start = name.rpartition("@")
                    (length,) = opened.get_slice(name).get_shape()
                    chunks[key].append(_chunk(range(int(start), int(start) + length)))
                    self._file_of[name] = file
        self.metadata = dcp.Metadata(
            {
                key: dcp.TensorStorageMetadata(_FP32, torch.Size([sum(chunk.sizes[0] for chunk in some)]), some)
                for key, some in chunks.items()
            }
        )

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            name, start = _name(item.storage_index), item.storage_offsets[0]
            with safe_open(self._file_of[name], "pt") as opened:  # Afresh, so that its pages leave memory.
                planner.resolve_tensor(item).copy_(opened.get_slice(name)[start : start + item.lengths[0]])
        return _done(None)
