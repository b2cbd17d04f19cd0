"""Recording a traced micro-batch's allocations and work, in a form that scales to any number of tokens.

The number of traced tokens is a multiple of a prime that divides none of the model's dimensions. So if that prime
divides a tensor's size, the tensor grows linearly with the tokens. If the prime's square divides the size, the tensor
grows quadratically.

Each allocation and release is a row in a table. The row's size goes in the column that says how the tensor grows, such
as "fixed bytes" or "bytes per token". To predict a real micro-batch, each column is multiplied by the matching size,
such as the number of tokens. The running total is then the allocated bytes after every operation, and its maximum is
the peak.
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

# Allocations are recorded in a table, and these are its column indices. An allocation's column says what its size grows
# with, such as the number of tokens.
FIXED = 0  # The column for allocations whose size does not depend on the micro-batch.
LINEAR = 1  # The column for allocations that grow with the number of tokens.
SQUARE = 2  # The column for allocations that grow with the square of a document's length.
CHUNK = 3  # The column for allocations that grow with the number of tokens whose logits the loss computes at once.
TILE_ROW = 4  # The column for allocations that grow with the tile size of the plain PyTorch attention kernel.
TILE = 5  # The column for allocations that grow with the square of the plain PyTorch attention kernel's tile size.
DOCUMENT = 6  # The column for allocations that grow with the number of documents.
SCAN_ROW = 7  # The column for allocations that grow with the number of tokens that a Mamba-like scan takes at once.
# The column in which the weights' gradients are recorded a second time, besides the column FIXED. That lets
# `TraceSegment.span` subtract them, for an engine that frees each gradient as soon as it is computed.
GRADIENTS = 8
_COLUMN_COUNT = 9


@dataclass(frozen=True)
class Extent:
    """The dimensions of the micro-batch whose memory is being predicted.

    A trace records sizes such as bytes per token and bytes per document, which are multiplied by these dimensions.
    """

    tokens: int
    longest_document: int = 0
    documents: int = 1
    chunk_rows: int = 0
    tile: int = 0
    # Without a fused kernel, a recurrent scan such as Mamba's processes one chunk of tokens at a time. This is the
    # chunk's length divided by the context-parallel size, because each rank runs only its share of the scan's heads.
    scan_rows: float = 0


@dataclass
class TraceSegment:
    """The allocations, releases, kernel launches, FLOPs and memory traffic of one part of the model in one pass."""

    # Each allocation and release in order, as (how it scales, bytes). For example, (LINEAR, 8) allocates 8 bytes per
    # token, and (LINEAR, -8) releases them.
    changes: list[tuple[int, float]] = field(default_factory=list)
    launches: int = 0
    flops_per_token: float = 0
    # Bytes read from and written to device memory.
    fixed_traffic: float = 0
    traffic_per_token: float = 0
    # The kernel launches and bytes of traffic that the loss repeats for every chunk of logits. The traffic comes from
    # reading and writing the LM head's weight and that weight's gradient.
    chunk_launches: int = 0
    chunk_traffic: float = 0
    # Expert parallelism's all-to-alls, and their total bytes per token.
    all_to_alls: int = 0
    all_to_all_bytes: float = 0

    @cached_property
    def _levels(self) -> np.ndarray:
        """The running totals of `changes`, as an array of shape [1 + number of changes, number of columns].

        There is one column for each way in which a size can scale, such as FIXED or LINEAR (bytes per token). Row 0 is
        all zeros, and row i has the live bytes after the first i allocations and releases.
        """
        steps = np.zeros((len(self.changes) + 1, _COLUMN_COUNT))
        for row, (column, size) in enumerate(self.changes, 1):
            steps[row, column] = size
        return steps.cumsum(0)

    def span(self, extent: Extent, keeps_gradients: bool) -> MemorySpan:
        """Return the peak and final bytes allocated in this part of the trace, such as one layer's forward pass.

        The bytes are predicted for a micro-batch with the dimensions `extent`.
        If `keeps_gradients` is false, each weight gradient counts as freed as soon as it has been computed.
        """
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
    """Records the allocations, kernel launches, FLOPs and memory traffic of every traced operator.

    Each part of the model, such as a layer, gets one `TraceSegment` for its forward pass and one for its backward pass.
    """

    def __init__(self, prime: int, tokens: int, vocabulary: int, fixed_sizes: set[int] | None = None) -> None:
        """Pass `fixed_sizes` only for a model whose forward pass loops over the tokens in Python.

        Normally a tensor counts as growing with the number of tokens only if `prime` divides its element count. That
        test misses the tensors that such a loop makes for each token. So in such a model, a tensor also counts as
        growing unless its element count is in `fixed_sizes`, which holds the element counts of the model's parameters.
        """
        self._prime = prime
        self._tokens = tokens
        self._logit_widths = {vocabulary, padded_vocabulary(vocabulary)}
        self._fixed_sizes = fixed_sizes
        self.segments: dict[Any, TraceSegment] = {}
        self._current = TraceSegment()
        self._next: Any = None
        self.operations = 0
        self._repeats = 1
        # The tracer sets `in_loss` while the loss runs, and `in_token_mixer` while attention or a convolution runs.
        self.in_loss = False
        self.in_token_mixer = False

    def begin(self, name: Any) -> None:
        """Start recording into a new segment called `name` when the next operator runs.

        Tensors that are freed before that operator still count towards the previous segment.
        """
        self.segments[name] = TraceSegment()
        self._next = name

    def close(self) -> None:
        """Stop recording, so that tensors that are freed later are not recorded in any segment."""
        self._current = TraceSegment()

    def note_workspace(self, sizes: Mapping[int, float]) -> None:
        """Record memory that a kernel allocates and frees within one call.

        Each key of `sizes` says how the memory scales. For example, `{FIXED: 1024, LINEAR: 8}` means 1024 bytes plus 8
        bytes per token.
        """
        self._current.changes += [*sizes.items(), *((column, -size) for column, size in sizes.items())]

    @contextmanager
    def repeating(self, times: int) -> Iterator[None]:
        """Multiply by `times` the kernel launches and memory traffic that are recorded inside this `with` block."""
        self._repeats = times
        yield
        self._repeats = 1

    def note_launches(self, count: int) -> None:
        """Record `count` kernel launches.

        For example, the planner's trace runs one matmul in place of a loop over an MoE layer's experts. That matmul
        calls this method to record the loop's other launches.
        """
        self._current.launches += self._repeats * count

    def note_all_to_all(self, size: float) -> None:
        self._current.all_to_alls += 1
        self._current.all_to_all_bytes += size / self._tokens

    def note_gradient(self, size: int) -> None:
        self._current.changes.append((GRADIENTS, size))

    def observe(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Record one operator's kernel launches, FLOPs and memory traffic, and the allocation of its `outputs`."""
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
        if name == "gemm_4bit":
            # bitsandbytes dequantizes the weight inside this operator, where the trace cannot see it. So record that
            # temporary copy by hand.
            weight = inputs[0].shape[-1] * outputs[0].shape[-1] * inputs[0].element_size()
            segment.changes += [(FIXED, weight), (FIXED, -weight)]

    def _classify(self, tensor: Tensor) -> tuple[int, float]:
        """Return how a new tensor's size scales with the micro-batch. For example, (LINEAR, 8) is 8 bytes per token."""
        size = storage_of(tensor).nbytes()
        count = tensor.numel()
        if self.in_token_mixer:
            # Assume that every tensor in attention or a convolution grows linearly with the tokens. Elsewhere, a tensor
            # counts as growing if its size is divisible by `_prime`, a prime factor of the token count. That test is
            # unreliable here, because sliding windows and padding give tensors arbitrary sizes.
            return LINEAR, size / self._tokens
        if count % self._prime:
            is_fixed = self._fixed_sizes is None or count in self._fixed_sizes
            return (FIXED, size) if is_fixed else (LINEAR, size / self._tokens)
        # `_prime` divides the token count but no model dimension, so a size that is divisible by `_prime**2` usually
        # means a shape of [tokens, tokens]. But a [routed tokens, hidden] matrix can have such a size by chance. So a
        # 2-D tensor counts as quadratic only if its second dimension is a multiple of `_prime` too.
        if count % self._prime**2 == 0 and (tensor.ndim != 2 or tensor.shape[1] % self._prime == 0):
            return SQUARE, size / self._tokens**2
        is_logits = self.in_loss and tensor.shape[-1] in self._logit_widths
        return (CHUNK if is_logits else LINEAR), size / self._tokens

    def _freed(self, column: int, size: float) -> None:
        self._current.changes.append((column, -size))
