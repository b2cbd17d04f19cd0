"""Which tokens of a micro-batch each rank of a context group holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

EARLY, LATE, RUN = 0, 1, 2
# Below this many tokens per rank, a document's attention costs too little to be worth balancing.
_SHORT_PER_RANK = 256


@dataclass(frozen=True)
class TokenRange:
    """Positions `start` to `stop` of a document, lying at `offset` among a rank's tokens."""

    document: int
    start: int
    stop: int
    offset: int
    # A rank has at most one piece of a document in each part.
    part: int
    # The document's positions before this one are not computed: they are the previous document's.
    shared_prefix_length: int = 0

    def local(self, start: int, stop: int) -> range:
        return range(self.offset + start - self.start, self.offset + stop - self.start)


SequenceShard = list[TokenRange]


def shard_length(share: SequenceShard) -> int:
    return sum(piece.stop - piece.start for piece in share)


def with_shared_prefixes(shares: list[SequenceShard], shared_prefix_lengths: Sequence[int]) -> list[SequenceShard]:
    """Move the pieces of each document, which were cut from its computed tokens alone, to their true positions."""

    def moved(piece: TokenRange, shared_prefix_length: int) -> TokenRange:
        return (
            replace(
                piece,
                start=piece.start + shared_prefix_length,
                stop=piece.stop + shared_prefix_length,
                shared_prefix_length=shared_prefix_length,
            )
            if shared_prefix_length
            else piece
        )

    return [[moved(piece, shared_prefix_lengths[piece.document]) for piece in share] for share in shares]


def contiguous_shards(lengths: Sequence[int], ranks: int) -> list[SequenceShard]:
    """Lay the documents end to end, and cut them into equal runs. Only the last runs can be short."""
    shares: list[SequenceShard] = [[] for _ in range(ranks)]
    _add_run(shares, list(enumerate(lengths)), -(-sum(lengths) // ranks))
    return shares


def zigzag_shards(lengths: Sequence[int], ranks: int) -> list[SequenceShard]:
    """Cut each long document into 2 × ranks chunks, rank r taking the r-th from each end, to even out causal work.

    Short documents stay whole where they can: their keys then need no other rank.
    """
    if ranks == 1:
        return contiguous_shards(lengths, 1)
    short_limit = min(_SHORT_PER_RANK * ranks, sum(lengths) // (4 * ranks))
    chunks: list[list[tuple[int, int, int, int]]] = [[] for _ in range(ranks)]
    turn = 0  # Tokens left over by the division go to each rank in turn.
    for document, length in enumerate(lengths):
        if length <= short_limit:
            continue
        sizes = [length // ranks] * ranks
        for _ in range(length % ranks):
            sizes[turn % ranks] += 1
            turn += 1
        front, back = 0, length
        for rank, size in enumerate(sizes):
            early, late = size - size // 2, size // 2
            chunks[rank] += [(EARLY, document, front, front + early), (LATE, document, back - late, back)]
            front, back = front + early, back - late
    shares: list[SequenceShard] = [[] for _ in range(ranks)]
    for share, own in zip(shares, chunks, strict=True):
        for part, document, start, stop in sorted(own):
            _append(share, document, start, stop, part)
    short = [(document, length) for document, length in enumerate(lengths) if length <= short_limit]
    _add_run(shares, short, -(-sum(lengths) // ranks))
    return shares


def _add_run(shares: list[SequenceShard], documents: list[tuple[int, int]], capacity: int) -> None:
    rank = 0
    for document, length in documents:
        start = 0
        while start < length:
            stop = min(length, start + capacity - _end(shares[rank]))
            _append(shares[rank], document, start, stop, RUN)
            rank += stop < length
            start = stop


def _end(share: SequenceShard) -> int:
    return share[-1].offset + share[-1].stop - share[-1].start if share else 0


def _append(share: SequenceShard, document: int, start: int, stop: int, part: int) -> None:
    if start < stop:
        share.append(TokenRange(document, start, stop, _end(share), part))
