"""Packing whole documents into sequences."""

import bisect
from collections import defaultdict
from collections.abc import Sequence


def pack_in_order(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack documents in their given order, starting a new sequence whenever the next document does not fit.

    Each returned sequence is a list of indices into `lengths`.
    """
    sequences: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            sequences.append([])
            room = capacity
        sequences[-1].append(index)
        room -= length
    return sequences


def pack_tightly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack documents by best-fit decreasing. Each returned sequence is a list of indices into `lengths`.

    Documents are taken longest first. Each goes into the sequence with the least free room that can hold it, or else
    starts a new sequence. Sequences are indexed by their free room, so finding the best fit is one binary search.
    """
    sequences: list[list[int]] = []
    sequences_by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # The distinct numbers of free token slots among the sequences, in ascending order.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(rooms, lengths[index])
        if at == len(rooms):
            room = capacity
            sequence: list[int] = []
            sequences.append(sequence)
        else:
            room = rooms[at]
            sequence = sequences_by_room[room].pop()
            if not sequences_by_room[room]:
                del rooms[at]
        sequence.append(index)
        room -= lengths[index]
        if not sequences_by_room[room]:
            bisect.insort(rooms, room)
        sequences_by_room[room].append(sequence)
    return sequences
