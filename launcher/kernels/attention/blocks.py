"""Who attends to whom, as a list of blocks that are either full rectangles or causal squares.

Every kernel can do those two. A sliding window's trailing edge is a causal square with its tokens reversed, so no
kernel needs to know about windows or documents, and no mask is ever built. A kernel that does have a window of its own
takes a piece's attention to itself as one block. A reply that shares the previous document's prompt sees that as it
sees its own earlier pieces.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from launcher.hardware.transfers import to_device
from launcher.kernels.attention.backends.base import Sequences
from launcher.parallel.sequence_shards import SequenceShard, TokenRange


class Selection:
    """Some of a rank's tokens, in the order that a kernel takes them."""

    def __init__(self, ranges: list[range], device: torch.device) -> None:
        self._index: slice | torch.Tensor
        is_one_run = all(one.step == 1 for one in ranges) and all(
            before.stop == after.start for before, after in itertools.pairwise(ranges)
        )
        if is_one_run:
            self._index = slice(ranges[0].start, ranges[-1].stop)
        else:
            self._index = to_device(torch.cat([torch.arange(r.start, r.stop, r.step) for r in ranges]), device)

    def is_all_of(self, tokens: int) -> bool:
        return isinstance(self._index, slice) and self._index == slice(0, tokens)

    def take(self, source: torch.Tensor) -> torch.Tensor:
        """Take these tokens: as a view where they are adjacent, and otherwise as a copy."""
        return source[self._index]

    def put_back(self, target: torch.Tensor, taken: torch.Tensor) -> None:
        if isinstance(self._index, torch.Tensor):
            target[self._index] = taken

    def add_to(self, target: torch.Tensor, values: torch.Tensor) -> None:
        if isinstance(self._index, slice):
            target[self._index] += values
        else:
            target.index_add_(0, self._index, values.to(target.dtype))


class Blocks:
    """Blocks of one kind with no query in common: one call of a kernel."""

    def __init__(self, pairs: list[tuple[range, range]], kind: str, window: int | None, device: torch.device) -> None:
        queries, keys = map(list, zip(*pairs, strict=True))
        self.queries = Selection(queries, device)
        self.keys = Selection(keys, device)
        causal, window = kind in ("diagonal", "edge", "sliding"), window if kind == "sliding" else None
        self.sequences = Sequences(tuple(map(len, queries)), tuple(map(len, keys)), causal, device, window)


def find_blocks(
    queries: SequenceShard,
    keys: SequenceShard,
    window: int | None,
    device: torch.device,
    kernel_has_window: bool = False,
) -> list[Blocks]:
    """List the blocks in which one share attends to another. A query sees `window` tokens, its own included."""
    keys_of: dict[int, list[TokenRange]] = defaultdict(list)
    for piece in keys:
        keys_of[piece.document].append(piece)
    calls: dict[tuple[str, int, int, bool], list[tuple[range, range]]] = defaultdict(list)
    slides = kernel_has_window and window and any(query.stop - query.start > window for query in queries)
    for query in queries:
        before = keys_of[query.document - 1] if query.shared_prefix_length else []
        prompt = [
            replace(key, stop=min(key.stop, query.shared_prefix_length))
            for key in before
            if key.start < query.shared_prefix_length
        ]
        for key in (*keys_of[query.document], *prompt):
            parts = query.part, key.part, key.document == query.document
            if slides and key.start == query.start:
                own = query.local(query.start, query.stop)
                calls["sliding", *parts].append((own, own))
                continue
            for kind, rows, columns in _blocks_between(query, key, window or query.stop):
                if rows and columns:
                    calls[kind, *parts].append((rows, columns))
    return [Blocks(pairs, kind, window, device) for (kind, *_), pairs in calls.items()]


def _blocks_between(query: TokenRange, key: TokenRange, window: int) -> Iterator[tuple[str, range, range]]:
    for start in range(query.start, query.stop, window):
        stop = min(start + window, query.stop)
        rows = query.local(start, stop)
        if key.start == query.start:
            yield "diagonal", rows, rows
        yield "inside", rows, key.local(max(key.start, stop - window), min(key.stop, start))
        # The keys that leave the window as these queries advance: all seen at first, then one fewer with each query.
        first, last = max(key.start, start - window + 1), min(key.stop, stop - window)
        if first < last:
            turning = first + window - 1
            yield "before edge", query.local(start, turning), key.local(first, last)
            yield "edge", query.local(turning, last + window - 1)[::-1], key.local(first, last)[::-1]
