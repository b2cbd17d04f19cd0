"""Keeping account of a traced micro-batch, in a form that holds for any number of tokens.

The trace runs on a multiple of a prime that divides none of the model's dimensions. A tensor whose size that prime
divides therefore grows with the tokens, and one that its square divides grows with their square.
"""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from launcher.model.memory.base import MemorySpan
from launcher.objectives.head import padded_vocabulary
from launcher.planning.costs.tracing.fake_tensors import storage_of
from launcher.planning.costs.tracing.work import work_of

# Bytes: fixed, per token, per pair of tokens in a document, per row of a chunk of logits, per token and per pair of
# tokens in a tile of attention, per document, and per row of a plain scan; then the fixed that is finished gradients.
FIXED, LINEAR, SQUARE, CHUNK, TILE_ROW, TILE, DOCUMENT, SCAN_ROW, GRADIENTS = _COLUMNS = range(9)


@dataclass(frozen=True)
class Extent:
    """The sizes of a micro-batch that a trace is scaled to."""

    tokens: int
    longest_document: int = 0
    documents: int = 1
    chunk_rows: int = 0
    tile: int = 0
    # The tokens of a plain scan's segment, over the ranks that share its heads.
    scan_rows: float = 0


@dataclass
class TraceSegment:
    """Part of a trace: each change in live bytes, and the work done."""

    changes: list[tuple[int, float]] = field(default_factory=list)
    launches: int = 0
    # What the loss repeats for each chunk of logits: its launches, and the bytes of the head that it reads and writes.
    chunk_launches: int = 0
    chunk_traffic: float = 0
    flops_per_token: float = 0
    # Bytes read and written: fixed, and per token.
    traffic: list[float] = field(default_factory=lambda: [0.0, 0.0])
    # The trades of tokens among the owners of experts, and their bytes per token.
    trades: int = 0
    traded_bytes: float = 0

    @cached_property
    def _levels(self) -> np.ndarray:
        steps = np.zeros((len(self.changes) + 1, len(_COLUMNS)))
        for row, (column, size) in enumerate(self.changes, 1):
            steps[row, column] = size
        return steps.cumsum(0)

    def span(self, extent: Extent, keeps_gradients: bool) -> MemorySpan:
        """Scale the segment to a micro-batch. A gradient that is not kept is added to an earlier one, and freed."""
        pairs, tiles = extent.tokens * min(extent.tokens, extent.longest_document), (extent.tile, extent.tile**2)
        sizes = [1, extent.tokens, pairs, extent.chunk_rows, *tiles, extent.documents, extent.scan_rows]
        live = self._levels @ np.array([*sizes, 0 if keeps_gradients else -1], dtype=float)
        return MemorySpan(live.max(), live[-1], self._levels[-1, GRADIENTS])


class MemoryRecorder:
    def __init__(self, prime: int, tokens: int, vocabulary: int, fixed_sizes: set[int] | None = None) -> None:
        """For a model that loops over its tokens, `fixed_sizes` are the parameters', and all else grows."""
        self._prime = prime
        self._tokens = tokens
        self._logit_widths = {vocabulary, padded_vocabulary(vocabulary)}
        self._fixed_sizes = fixed_sizes
        self.segments: dict[Any, TraceSegment] = {}
        self._current = TraceSegment()
        self._next: Any = None
        self.operations = 0
        self._repeats = 1
        self.in_loss = self.in_mixing = False

    def begin(self, name: Any) -> None:
        """Begin a segment at the next operation, so that what the last one frees is counted as its own."""
        self.segments[name] = TraceSegment()
        self._next = name

    def close(self) -> None:
        self._current = TraceSegment()

    def workspace_passed(self, sizes: Mapping[int, float]) -> None:
        """Count memory that a kernel takes and gives back within one call, by column."""
        self._current.changes += [*sizes.items(), *((column, -size) for column, size in sizes.items())]

    @contextmanager
    def repeating(self, times: int) -> Iterator[None]:
        """Count the launches and the traffic within the block so many times."""
        self._repeats = times
        yield
        self._repeats = 1

    def launched(self, count: int) -> None:
        """Count the launches of a loop that the trace does not run."""
        self._current.launches += self._repeats * count

    def traded(self, size: float) -> None:
        self._current.trades += 1
        self._current.traded_bytes += size / self._tokens

    def gradient_finished(self, size: int) -> None:
        self._current.changes.append((GRADIENTS, size))

    def observe(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if self._next is not None:
            self._current, self._next = self.segments[self._next], None
        segment = self._current
        self.operations += 1
        work = work_of(func.overloadpacket.__name__, inputs, outputs)
        is_by_chunk = self.in_loss and any(self._logit_widths & set(tensor.shape) for tensor in inputs)
        if is_by_chunk:
            segment.chunk_launches += work.launches
        else:
            self.launched(work.launches)
        segment.flops_per_token += work.flops / self._tokens
        for tensor, passes in work.moved:
            size = self._repeats * passes * tensor.numel() * tensor.element_size()
            if self.in_mixing or tensor.numel() % self._prime == 0:
                segment.traffic[LINEAR] += size / self._tokens
            elif is_by_chunk:
                segment.chunk_traffic += size
            else:
                segment.traffic[FIXED] += size
        for tensor in outputs:
            column, size = self._classify(tensor)
            segment.changes.append((column, size))
            weakref.finalize(storage_of(tensor), self._freed, column, size).atexit = False
        if func.overloadpacket.__name__ == "gemm_4bit":  # It dequantizes the weight out of our sight.
            weight = inputs[0].shape[-1] * outputs[0].shape[-1] * inputs[0].element_size()
            segment.changes += [(FIXED, weight), (FIXED, -weight)]

    def _classify(self, tensor: Tensor) -> tuple[int, float]:
        size, count = storage_of(tensor).nbytes(), tensor.numel()
        if self.in_mixing:  # A window cuts blocks of any size, and a convolution adds rows.
            return LINEAR, size / self._tokens
        if count % self._prime:
            is_fixed = self._fixed_sizes is None or count in self._fixed_sizes
            return (FIXED, size) if is_fixed else (LINEAR, size / self._tokens)
        # Some experts' rows may be such a multiple by chance.
        if count % self._prime**2 == 0 and (tensor.ndim != 2 or tensor.shape[1] % self._prime == 0):
            return SQUARE, size / self._tokens**2
        return CHUNK if self.in_loss and tensor.shape[-1] in self._logit_widths else LINEAR, size / self._tokens

    def _freed(self, column: int, size: float) -> None:
        self._current.changes.append((column, -size))
