"""Cuts the attention mask of packed documents into blocks that need either no mask or an ordinary causal mask.

A block is a run of queries and a run of keys. Every kernel can compute unmasked rectangles and causal squares, so no
kernel needs to know about documents, context parallelism or sliding windows, and no mask tensor is built.

A rank holds each document as one or more runs of consecutive tokens, called `TokenRange`s. With a sliding window, the
queries of a `TokenRange` are cut into groups as long as the window. Each group attends to up to four kinds of block.
For example, with a window of 4, the group at positions 4 to 7 attends to:

    key      0 1 2 3 4 5 6 7
    query 4  . e e e d . . .
    query 5  . . e e d d . .
    query 6  . . . e d d d .
    query 7  . . . . d d d d

- "diagonal" (d): the keys at the group's own positions. This is a causal square.
- "inside": earlier keys that every query of the group sees. This is a rectangle. Without a window, it holds all earlier
  keys.
- "edge" (e): keys that leave the window one by one. With queries and keys both reversed, this is a causal square.
- "before edge" (b): a rectangle above the edge's square. It occurs when the keys' `TokenRange` starts partway through
  the edge, here at key 2. The square is then smaller, and the group's queries before it see all of the square's keys:

    key      2 3
    query 4  b b
    query 5  e e
    query 6  . e

If the kernel has built-in sliding windows, a `TokenRange`'s attention to itself is one "sliding" block instead.

A document may share a prefix, such as a prompt, with an earlier document. Only that document holds the prefix's
tokens, and the later documents attend to them as if they were their own first tokens.

In some models, such as Gemma 3, an image's tokens also attend to later tokens of the same image. That adds two kinds:

- "ahead": the later keys in the queries' own `TokenRange`. With queries and keys reversed, this is a causal square.
- "later": the keys in a later `TokenRange`. This is a rectangle.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from launcher.hardware.transfers import to_device
from launcher.kernels.attention.backends.base import Sequences
from launcher.parallel.sequence_shards import SequenceShard, TokenRange


@dataclass(frozen=True)
class TwoWayRuns:
    """Runs of tokens, such as an image's, in which each token also attends to the later tokens of its run."""

    # The positions of the runs in each document, keyed by the document's index in the micro-batch.
    by_document: dict[int, list[range]]
    # Whether the runs are bidirectional only in layers that have a sliding window. The window limits attention to
    # earlier tokens, but not to later ones.
    needs_window: bool = False


class Selection:
    """A subset of a rank's tokens, in the order that a kernel takes them."""

    def __init__(self, ranges: list[range], device: torch.device) -> None:
        self._index: slice | torch.Tensor
        is_contiguous = all(indices.step == 1 for indices in ranges) and all(
            before.stop == after.start for before, after in itertools.pairwise(ranges)
        )
        if is_contiguous:
            self._index = slice(ranges[0].start, ranges[-1].stop)
        else:
            self._index = to_device(torch.cat([torch.arange(r.start, r.stop, r.step) for r in ranges]), device)

    def is_all_of(self, tokens: int) -> bool:
        return isinstance(self._index, slice) and self._index == slice(0, tokens)

    def take(self, source: torch.Tensor) -> torch.Tensor:
        """Return the selected tokens' rows of `source`: a view if the rows are contiguous, and otherwise a copy."""
        return source[self._index]

    def put_back(self, target: torch.Tensor, taken: torch.Tensor) -> None:
        """Write the selected tokens' rows back into the tensor that they were taken from.

        `taken` is the result of `take(target)`, which the caller has since changed in place. If `taken` is a view,
        `target` already has the changes, and nothing is written.
        """
        if isinstance(self._index, torch.Tensor):
            target[self._index] = taken

    def add_to(self, target: torch.Tensor, values: torch.Tensor) -> None:
        if isinstance(self._index, slice):
            target[self._index] += values
        else:
            target.index_add_(0, self._index, values.to(target.dtype))


class Blocks:
    """Pieces of the attention mask that one kernel call computes. Each is a run of queries and a run of keys.

    The pieces are all of the same `kind`. For example, a "diagonal" piece is a causal square, and an "inside" piece is
    an unmasked rectangle. No query belongs to more than one piece.
    """

    def __init__(self, pairs: list[tuple[range, range]], kind: str, window: int | None, device: torch.device) -> None:
        queries, keys = map(list, zip(*pairs, strict=True))
        self.queries = Selection(queries, device)
        self.keys = Selection(keys, device)
        self.sequences = Sequences(
            query_lengths=tuple(map(len, queries)),
            key_lengths=tuple(map(len, keys)),
            causal=kind in ("diagonal", "edge", "sliding", "ahead"),
            device=device,
            window=window if kind == "sliding" else None,
        )


def find_blocks(
    queries: SequenceShard,
    keys: SequenceShard,
    window: int | None,
    device: torch.device,
    kernel_has_window: bool = False,
    two_way: TwoWayRuns | None = None,
) -> list[Blocks]:
    """List the kernel calls that compute attention from the sequence shard `queries` to the sequence shard `keys`.

    `window` is the size of the sliding window, if any: the number of tokens that a query attends to, itself included.
    """
    keys_by_document: dict[int, list[TokenRange]] = defaultdict(list)
    for key in keys:
        keys_by_document[key.document].append(key)
    # For each kernel call, the blocks of the mask that it computes, as (query indices, key indices). A query must not
    # appear twice in one call, so blocks share a call only if they agree in all four fields of the dictionary's key:
    # - the kind of block, such as "diagonal";
    # - the queries' `TokenRange.part`, which tells apart the chunks of a document that one rank holds;
    # - the keys' `TokenRange.part`;
    # - whether the queries and keys are in the same document.
    calls: dict[tuple[str, int, int, bool], list[tuple[range, range]]] = defaultdict(list)
    uses_kernel_window = kernel_has_window and window and any(query.stop - query.start > window for query in queries)
    two_way_runs = two_way.by_document if two_way and (window or not two_way.needs_window) else {}
    for query in queries:
        for key, run in itertools.product(keys_by_document[query.document], two_way_runs.get(query.document, ())):
            kind, rows, columns = _block_looking_ahead(query, key, run)
            if rows and columns:
                calls[kind, query.part, key.part, True].append((rows, columns))
        prefix_holder = keys_by_document[query.prefix_document] if query.shared_prefix_length else []
        shared_prefix = [
            replace(key, stop=min(key.stop, query.shared_prefix_length))
            for key in prefix_holder
            if key.start < query.shared_prefix_length
        ]
        for key in (*keys_by_document[query.document], *shared_prefix):
            parts = query.part, key.part, key.document == query.document
            if uses_kernel_window and key.start == query.start:
                rows = query.local(query.start, query.stop)
                calls["sliding", *parts].append((rows, rows))
                continue
            for kind, rows, columns in _blocks_between(query, key, window or query.stop):
                if rows and columns:
                    calls[kind, *parts].append((rows, columns))
    return [
        Blocks(_stacked(pairs) if kind == "inside" else pairs, kind, window, device)
        for (kind, *_), pairs in calls.items()
    ]


def _stacked(rectangles: list[tuple[range, range]]) -> list[tuple[range, range]]:
    """Join each run of rectangles whose queries are adjacent and whose keys are the same into one rectangle.

    The replies of a group then attend to their shared prompt together, and its keys are not copied for each reply.
    """
    joined: list[tuple[range, range]] = []
    for rows, columns in rectangles:
        if joined and joined[-1][1] == columns and joined[-1][0].stop == rows.start:
            rows = range(joined.pop()[0].start, rows.stop)
        joined.append((rows, columns))
    return joined


def _block_looking_ahead(query: TokenRange, key: TokenRange, run: range) -> tuple[str, range, range]:
    """Return the block in which the tokens of `query` attend to later tokens of `key`, within the positions `run`.

    The block is given as (kind, query indices, key indices), and may be empty.
    """
    rows = query.local(max(query.start, run.start), min(query.stop, run.stop))
    columns = key.local(max(key.start, run.start), min(key.stop, run.stop))
    if key.start == query.start:
        return "ahead", rows[:-1][::-1], columns[1:][::-1]
    return "later", rows, columns if key.start > query.start else range(0)


def _blocks_between(query: TokenRange, key: TokenRange, window: int) -> Iterator[tuple[str, range, range]]:
    """Yield the parts of the attention mask in which the tokens of `query` attend to the tokens of `key`.

    Each part is a block, given as (kind, query indices, key indices). The kinds, such as "diagonal", are drawn in this
    module's docstring. A block may be empty.
    """
    for start in range(query.start, query.stop, window):
        stop = min(start + window, query.stop)
        rows = query.local(start, stop)
        if key.start == query.start:
            yield "diagonal", rows, rows
        yield "inside", rows, key.local(max(key.start, stop - window), min(key.stop, start))
        # The keys in `range(first, last)` drop out of the sliding window as the queries advance. Queries up to position
        # `turning` attend to all of these keys. Each later query attends to one key fewer than the query before it.
        first = max(key.start, start - window + 1)
        last = min(key.stop, stop - window)
        if first < last:
            turning = first + window - 1
            yield "before edge", query.local(start, turning), key.local(first, last)
            yield "edge", query.local(turning, last + window - 1)[::-1], key.local(first, last)[::-1]
