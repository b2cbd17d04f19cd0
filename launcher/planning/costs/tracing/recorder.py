"""Recording a traced micro-batch's allocations and work, in a form that scales to any number of tokens.

The trace runs on a multiple of a prime that divides none of the model's dimensions. So if that prime divides a tensor's
size, the tensor grows with the tokens, and if the prime's square does, it grows with their square. Each allocation and
release is recorded under a column that says what it grows with. Multiplying the columns by a real micro-batch's sizes
gives the live bytes after every operation, and so the peak.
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

# The columns. Each holds bytes per unit of something:
FIXED = 0  # Bytes that do not grow.
LINEAR = 1  # Per token.
SQUARE = 2  # Per pair of tokens in a document.
CHUNK = 3  # Per row in a chunk of logits.
TILE_ROW = 4  # Per token in a tile of the tiled attention kernel.
TILE = 5  # Per pair of tokens in such a tile.
DOCUMENT = 6  # Per document.
SCAN_ROW = 7  # Per token in a segment of a plain PyTorch scan.
GRADIENTS = 8  # The FIXED bytes that are finished weight gradients, noted a second time.
_COLUMN_COUNT = 9


@dataclass(frozen=True)
class Extent:
    """The sizes of a micro-batch that a trace is scaled to."""

    tokens: int
    longest_document: int = 0
    documents: int = 1
    chunk_rows: int = 0
    tile: int = 0
    # The tokens in a plain scan's segment, divided by the number of ranks that split its heads.
    scan_rows: float = 0


@dataclass
class TraceSegment:
    """The forward or backward pass of one part of the model: each change in live bytes, and the work done."""

    # (column, bytes), in order. A release is negative.
    changes: list[tuple[int, float]] = field(default_factory=list)
    launches: int = 0
    flops_per_token: float = 0
    # Bytes read from and written to device memory.
    fixed_traffic: float = 0
    traffic_per_token: float = 0
    # What the loss repeats for each chunk of logits: its launches, and its traffic on the head's weight and gradient.
    chunk_launches: int = 0
    chunk_traffic: float = 0
    # Expert parallelism's all-to-alls, and their total bytes per token.
    all_to_alls: int = 0
    all_to_all_bytes: float = 0

    @cached_property
    def _levels(self) -> np.ndarray:
        """The live bytes in each column, at the start and after each change: [1 + changes, columns]."""
        steps = np.zeros((len(self.changes) + 1, _COLUMN_COUNT))
        for row, (column, size) in enumerate(self.changes, 1):
            steps[row, column] = size
        return steps.cumsum(0)

    def span(self, extent: Extent, keeps_gradients: bool) -> MemorySpan:
        """Scale the segment to a micro-batch. Unless `keeps_gradients`, each weight gradient is freed once finished."""
        multipliers = np.empty(_COLUMN_COUNT)
        multipliers[FIXED] = 1
        multipliers[LINEAR] = extent.tokens
        multipliers[SQUARE] = extent.tokens * min(extent.tokens, extent.longest_document)
        multipliers[CHUNK] = extent.chunk_rows
        multipliers[TILE_ROW] = extent.tile
        multipliers[TILE] = extent.tile**2
        multipliers[DOCUMENT] = extent.documents
        multipliers[SCAN_ROW] = extent.scan_rows
        multipliers[GRADIENTS] = 0 if keeps_gradients else -1
        live = self._levels @ multipliers
        return MemorySpan(peak=live.max(), end=live[-1], gradients=self._levels[-1, GRADIENTS])


class MemoryRecorder:
    """Receives every operation of a trace, and fills in `segments`."""

    def __init__(self, prime: int, tokens: int, vocabulary: int, fixed_sizes: set[int] | None = None) -> None:
        """For a model that loops over tokens, `fixed_sizes` has its parameters' sizes. All other tensors then grow."""
        self._prime = prime
        self._tokens = tokens
        self._logit_widths = {vocabulary, padded_vocabulary(vocabulary)}
        self._fixed_sizes = fixed_sizes
        self.segments: dict[Any, TraceSegment] = {}
        self._current = TraceSegment()
        self._next: Any = None
        self.operations = 0
        self._repeats = 1
        # The tracer sets these while the loss runs, and while attention or a convolution runs.
        self.in_loss = False
        self.in_token_mixer = False

    def begin(self, name: Any) -> None:
        """Begin a new segment at the next operation. Tensors freed before then count for the previous segment."""
        self.segments[name] = TraceSegment()
        self._next = name

    def close(self) -> None:
        """Stop recording, so that tensors freed later count for no segment."""
        self._current = TraceSegment()

    def note_workspace(self, sizes: Mapping[int, float]) -> None:
        """Record memory that a kernel allocates and frees within one call. `sizes` maps columns to bytes."""
        self._current.changes += [*sizes.items(), *((column, -size) for column, size in sizes.items())]

    @contextmanager
    def repeating(self, times: int) -> Iterator[None]:
        """Multiply the launches and the traffic that are recorded within the block by `times`."""
        self._repeats = times
        yield
        self._repeats = 1

    def note_launches(self, count: int) -> None:
        """Record kernel launches, such as those of a loop that the trace does not run."""
        self._current.launches += self._repeats * count

    def note_all_to_all(self, size: float) -> None:
        self._current.all_to_alls += 1
        self._current.all_to_all_bytes += size / self._tokens

    def note_gradient(self, size: int) -> None:
        self._current.changes.append((GRADIENTS, size))

    def observe(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Record one operator's work, and its newly allocated `outputs`."""
        if self._next is not None:
            self._current = self.segments[self._next]
            self._next = None
        segment = self._current
        self.operations += 1
        name = func.overloadpacket.__name__
        work = work_of(name, inputs, outputs)
        is_by_chunk = self.in_loss and any(self._logit_widths & set(tensor.shape) for tensor in inputs)
        if is_by_chunk:
            segment.chunk_launches += work.launches
        else:
            self.note_launches(work.launches)
        segment.flops_per_token += work.flops / self._tokens
        for tensor, passes in work.moved:
            size = self._repeats * passes * tensor.numel() * tensor.element_size()
            if self.in_token_mixer or tensor.numel() % self._prime == 0:
                segment.traffic_per_token += size / self._tokens
            elif is_by_chunk:
                segment.chunk_traffic += size
            else:
                segment.fixed_traffic += size
        for tensor in outputs:
            column, size = self._classify(tensor)
            segment.changes.append((column, size))
            weakref.finalize(storage_of(tensor), self._freed, column, size).atexit = False
        if name == "gemm_4bit":  # bitsandbytes dequantizes the weight inside this operator, unseen by the trace.
            weight = inputs[0].shape[-1] * outputs[0].shape[-1] * inputs[0].element_size()
            segment.changes += [(FIXED, weight), (FIXED, -weight)]

    def _classify(self, tensor: Tensor) -> tuple[int, float]:
        """Return the column that says what a new tensor grows with, and its bytes per unit of that."""
        size = storage_of(tensor).nbytes()
        count = tensor.numel()
        if self.in_token_mixer:
            # The prime says nothing here: a sliding window cuts blocks of any size, and a convolution adds padding.
            return LINEAR, size / self._tokens
        if count % self._prime:
            is_fixed = self._fixed_sizes is None or count in self._fixed_sizes
            return (FIXED, size) if is_fixed else (LINEAR, size / self._tokens)
        # A matrix of routed tokens may have such a number of rows by chance, so a matrix's columns must grow too.
        if count % self._prime**2 == 0 and (tensor.ndim != 2 or tensor.shape[1] % self._prime == 0):
            return SQUARE, size / self._tokens**2
        is_logits = self.in_loss and tensor.shape[-1] in self._logit_widths
        return (CHUNK if is_logits else LINEAR), size / self._tokens

    def _freed(self, column: int, size: float) -> None:
        self._current.changes.append((column, -size))
