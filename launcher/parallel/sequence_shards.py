"""Which tokens of a micro-batch each rank holds under context parallelism.

A rank's sequence shard is a list of token ranges, each a contiguous part of one document. The rank stores them end to
end, in the order of the list.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

# The values of `TokenRange.part`. `zigzag_shards` gives each rank an EARLY chunk from the front of a long document and
# a LATE chunk from the back. RUN marks every other range: those of short documents, and those that `contiguous_shards`
# makes.
EARLY, LATE, RUN = 0, 1, 2
# `zigzag_shards` may leave a document unsplit if its length is at most this number times the number of ranks. Such a
# short document's attention costs too little to be worth balancing across the ranks.
_SHORT_PER_RANK = 256


@dataclass(frozen=True)
class TokenRange:
    """The tokens at positions `start` to `stop` of one document.

    `offset` is the index of the first of these tokens among all the tokens that the rank holds.
    """

    document: int
    start: int
    stop: int
    offset: int
    # How this range was cut from its document. EARLY and LATE are a rank's front and back chunks in zigzag sharding,
    # and RUN is a plain contiguous cut. A shard has at most one range with a given `document` and `part`.
    part: int
    # The number of opening tokens that this document shares with the earlier document `prefix_document`. Those tokens
    # are computed only once, as part of that document.
    shared_prefix_length: int = 0
    prefix_document: int = 0

    def local(self, start: int, stop: int) -> range:
        """Convert document positions `start` to `stop` into indices among the rank's tokens."""
        return range(self.offset + start - self.start, self.offset + stop - self.start)


SequenceShard = list[TokenRange]


def shard_length(shard: SequenceShard) -> int:
    return sum(token_range.stop - token_range.start for token_range in shard)


def with_shared_prefixes(shards: list[SequenceShard], shared_prefix_lengths: Sequence[int]) -> list[SequenceShard]:
    """Shift each document's token positions forward by the length of its shared prefix.

    A shared prefix is a run of opening tokens, such as a prompt, that a document has in common with the nearest
    earlier document that shares none. The prefix goes through the model only once, as part of that document. So
    `shards` must cover only the tokens after each prefix, numbered from 0. For example, with a prefix of 10 tokens, a
    range at positions 0 to 5 moves to positions 10 to 15.
    """
    holders: list[int] = []
    for document, prefix_length in enumerate(shared_prefix_lengths):
        holders.append(holders[-1] if prefix_length else document)

    def shifted(token_range: TokenRange) -> TokenRange:
        prefix_length = shared_prefix_lengths[token_range.document]
        if not prefix_length:
            return token_range
        return replace(
            token_range,
            start=token_range.start + prefix_length,
            stop=token_range.stop + prefix_length,
            shared_prefix_length=prefix_length,
            prefix_document=holders[token_range.document],
        )

    return [[shifted(token_range) for token_range in shard] for shard in shards]


def contiguous_shards(lengths: Sequence[int], ranks: int) -> list[SequenceShard]:
    """Concatenate the documents, and cut the result into one shard per rank.

    The shards have equal lengths, except that the last may be shorter.
    """
    shards: list[SequenceShard] = [[] for _ in range(ranks)]
    _fill_in_order(shards, list(enumerate(lengths)), -(-sum(lengths) // ranks))
    return shards


def zigzag_shards(lengths: Sequence[int], ranks: int) -> list[SequenceShard]:
    """Shard documents so that every rank has the same amount of causal attention to compute.

    A late token attends to more keys than an early token, so contiguous shards would leave the last rank most of the
    work. Instead, each long document is cut into 2 × ranks chunks, and rank r takes the r-th chunk from the front and
    the r-th from the back. With three ranks, the chunks go to ranks 0 1 2 2 1 0.

    Short documents then fill the shards up to an equal length. They stay whole where they can, so that their attention
    needs no other rank's keys.
    """
    if ranks == 1:
        return contiguous_shards(lengths, 1)
    short_limit = min(_SHORT_PER_RANK * ranks, sum(lengths) // (4 * ranks))
    # Each rank's chunks, as (part, document, start, stop).
    chunks: list[list[tuple[int, int, int, int]]] = [[] for _ in range(ranks)]
    # If a document does not divide evenly among the ranks, its leftover tokens are dealt to the ranks in turn. This
    # counts the leftover tokens dealt so far.
    leftovers = 0
    for document, length in enumerate(lengths):
        if length <= short_limit:
            continue
        sizes = [length // ranks] * ranks
        for _ in range(length % ranks):
            sizes[leftovers % ranks] += 1
            leftovers += 1
        front, back = 0, length
        for rank, size in enumerate(sizes):
            late = size // 2
            early = size - late
            chunks[rank] += [(EARLY, document, front, front + early), (LATE, document, back - late, back)]
            front += early
            back -= late
    shards: list[SequenceShard] = [[] for _ in range(ranks)]
    for shard, rank_chunks in zip(shards, chunks, strict=True):
        for part, document, start, stop in sorted(rank_chunks):
            _append(shard, document, start, stop, part)
    short = [(document, length) for document, length in enumerate(lengths) if length <= short_limit]
    _fill_in_order(shards, short, -(-sum(lengths) // ranks))
    return shards


def _fill_in_order(shards: list[SequenceShard], documents: list[tuple[int, int]], capacity: int) -> None:
    """Append each (document, length) to the shards, moving on to the next shard when one has `capacity` tokens."""
    rank = 0
    for document, length in documents:
        start = 0
        while start < length:
            stop = min(length, start + capacity - _next_offset(shards[rank]))
            _append(shards[rank], document, start, stop, RUN)
            if stop < length:
                rank += 1
            start = stop


def _next_offset(shard: SequenceShard) -> int:
    return shard[-1].offset + shard[-1].stop - shard[-1].start if shard else 0


def _append(shard: SequenceShard, document: int, start: int, stop: int, part: int) -> None:
    if start < stop:
        shard.append(TokenRange(document, start, stop, _next_offset(shard), part))
