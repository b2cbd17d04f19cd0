"""Storing a teacher's hidden states on disk, for distillation.

A *store* is a folder with one teacher's states for one tokenized data set, in one dtype. It has a state for each target
token of each stored document: the input of the teacher's output head at the position that predicts the target. States
are found by document and by the target's index within the document, so any parallel layout can read what any wrote.

A store grows in *parts*. Each rank appends the states that it computes to its own file, `<part>.<rank>.states`. When
all ranks have synced their files, rank 0 writes `<part>.index`, which lists what they hold. Only then does the part
count, and no file of it changes again. So a killed job loses only its last part, and readers need no lock.
"""

import bisect
import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from launcher.data.batches import PackedSequence, SequenceSet
from launcher.data.corpus import Corpus
from launcher.data.examples import NO_TARGET
from launcher.model.teacher import Teacher
from launcher.recipe.schema import Recipe
from launcher.utils.disk import drafted_file, replace_file, sync
from launcher.utils.places import TEACHER_STATES, runs_folder

_FORMAT = 1
# One entry of a part's index: `count` states of `document`, from its target number `first` on. They begin at state
# number `offset` of the file that `rank` wrote.
ENTRY = np.dtype([(name, "<i8") for name in ("document", "first", "count", "rank", "offset")])
_ABANDONED_SECONDS = 3600
_STATES_FILE = re.compile(r"(\d+-[0-9a-f]{8})\.\d+\.states")


def stores_folder(recipe: Recipe, run: Path | None = None) -> Path:
    """Return the folder for a job's stores. `run` is the run folder, which by default is the one that the recipe names.

    The stores go beside the run folder, where all nodes see them and the other runs of a sweep find them. They go
    inside it if the place beside it is on another disk or cannot be written to.
    """
    if recipe.objective.store:
        return Path(recipe.objective.store)
    if run is None and recipe.output.dir == "auto":
        return runs_folder() / TEACHER_STATES
    run = run or Path(recipe.output.dir)
    is_shut_in = run.is_mount() or (run.parent.exists() and not os.access(run.parent, os.W_OK))
    return (run if is_shut_in else run.parent) / TEACHER_STATES


class TargetRange(NamedTuple):
    """`length` consecutive targets of a document. `first` is the number of the document's targets before them."""

    document: int
    first: int
    length: int


def target_ranges(corpus: Corpus, token_ranges: Iterable[tuple[int, int, int]]) -> list[TargetRange]:
    """Return the targets that each (document, start, stop) range of tokens predicts, in order."""
    ranges = []
    for document, start, stop in token_ranges:
        predicts_a_target = corpus.document(document)[1 : stop + 1, 1] != NO_TARGET
        if length := int(predicts_a_target[start:].sum()):
            ranges.append(TargetRange(document, int(predicts_a_target[:start].sum()), length))
    return ranges


@dataclass(frozen=True)
class Store:
    folder: Path
    state_bytes: int
    # What the store holds, in words, for a user who wonders whether to delete it.
    description: str = field(compare=False)

    @classmethod
    def of(cls, parent: Path, teacher: Teacher, corpus: Corpus, dtype: torch.dtype) -> "Store":
        key = [_FORMAT, teacher.identity, str(dtype), corpus.digest, corpus.summary.get("image_settings")]
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
        description = (
            f"The hidden states of {teacher.name} in {dtype}, for the data that begins at {corpus.place(0)}.\n"
            "Delete this folder when no job is using it. A job that needs it again computes it again.\n"
        )
        return cls(parent / name, teacher.state_bytes(dtype), description)

    @property
    def lock_file(self) -> Path:
        return self.folder / "lock"

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / "ABOUT").exists():
            replace_file(self.folder / "ABOUT", self.description)

    def states_file(self, part: str, rank: int) -> Path:
        return self.folder / f"{part}.{rank}.states"

    @staticmethod
    def new_part() -> str:
        """Return a name that no other job chooses, and that sorts after the names of earlier parts."""
        return f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"

    def commit(self, part: str, entries: np.ndarray) -> None:
        """Write a part's index. Every rank must have synced its file of that part."""
        with drafted_file(self.folder / f"{part}.index") as draft, draft.open("wb") as stream:
            np.save(stream, entries)
        sync(self.folder)

    def contents(self) -> "Contents":
        """Find the states that are stored now. If two parts have a document, the earlier part's states are used."""
        files: list[Path] = []
        found = [np.zeros(0, ENTRY)]
        for part, entries in self._whole_parts():
            entries = entries[~np.isin(entries["document"], np.concatenate(found)["document"])]
            ranks, file_numbers = np.unique(entries["rank"], return_inverse=True)
            entries["rank"] = len(files) + file_numbers
            files += [self.states_file(part, rank) for rank in ranks]
            found.append(entries)
        return Contents(np.sort(np.concatenate(found), order=["document", "first"]), files, self.state_bytes)

    def delete_broken_parts(self) -> None:
        """Delete the files that killed jobs left without an index.

        A lock may not reach other hosts, so a file that has changed lately is left, in case its job is alive. A part
        that has an index is never deleted, since it may only be unreadable for the moment.
        """
        for file in self.folder.glob("*.states"):
            match = _STATES_FILE.fullmatch(file.name)
            if match and not file.with_name(f"{match[1]}.index").exists():
                with suppress(FileNotFoundError):
                    if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                        file.unlink()

    def _whole_parts(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each part's name and index. Skip a part that lacks a file, as after a cluster purged its scratch."""
        for index in sorted(self.folder.glob("*.index")):
            is_whole = False
            with suppress(OSError, ValueError, EOFError, IndexError):
                entries = np.load(index)
                sizes = np.bincount(entries["rank"], weights=entries["count"]) * self.state_bytes
                ranks = map(int, np.flatnonzero(sizes))
                is_whole = all(self.states_file(index.stem, rank).stat().st_size == sizes[rank] for rank in ranks)
            if is_whole:
                yield index.stem, entries


class Extent(NamedTuple):
    """Consecutive bytes of a file."""

    file: Path
    start: int
    size: int


@dataclass(frozen=True)
class Contents:
    """Says where each of a store's states is. It holds no states, so it is cheap to send to every rank."""

    # An array of `ENTRY`, sorted by document and target. Its field "rank" is an index into `files`.
    entries: np.ndarray
    files: list[Path]
    state_bytes: int

    def has(self, corpus: Corpus) -> np.ndarray:
        """Return whether all of a document's states are stored, for each document of the corpus."""
        entries = self.entries
        return np.bincount(entries["document"], entries["count"], len(corpus.lengths)) == corpus.targets

    def extents(self, ranges: Iterable[TargetRange]) -> Iterator[Extent]:
        """Yield the bytes that hold the states of `ranges`, in order. Several ranks may have written one range."""
        for document, first, length in ranges:
            low, high = (self._first_entry_of(number) for number in (document, document + 1))
            for _, stored_first, count, file, offset in self.entries[low:high].tolist():
                start = max(first, stored_first)
                stop = min(first + length, stored_first + count)
                if start < stop:
                    position = offset + start - stored_first
                    yield Extent(self.files[file], position * self.state_bytes, (stop - start) * self.state_bytes)

    def _first_entry_of(self, document: int) -> int:
        # `np.searchsorted` would copy the whole column on every call, because the column is not contiguous.
        return bisect.bisect_left(self.entries["document"], document)


class PartWriter:
    """Appends one rank's states to its file of a new part."""

    def __init__(self, store: Store, part: str, rank: int) -> None:
        self._file = store.states_file(part, rank)
        self._rank = rank
        self._entries: list[tuple[int, ...]] = []
        self._states_written = 0

    def append(self, ranges: list[TargetRange], states: torch.Tensor) -> None:
        """`states` is [targets, hidden_size], with a row for each target in `ranges`."""
        assert len(states) == sum(targets.length for targets in ranges)
        if not ranges:
            return
        with self._file.open("ab") as stream:
            stream.write(states.cpu().contiguous().view(torch.uint8).numpy().data)
        for targets in ranges:
            self._entries.append((*targets, self._rank, self._states_written))
            self._states_written += targets.length

    def finish(self) -> np.ndarray:
        """Sync the file, and return this rank's entries for the part's index."""
        if self._entries:
            sync(self._file)
        return np.array(self._entries, ENTRY)


def advise_reading(extents: Iterable[Extent]) -> None:
    """Ask the operating system to begin reading these bytes into its page cache, without waiting for them."""
    if not hasattr(os, "posix_fadvise"):
        return
    for extent in extents:
        with suppress(OSError), extent.file.open("rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), extent.start, extent.size, os.POSIX_FADV_WILLNEED)


def read_into(states: torch.Tensor, extents: Iterable[Extent]) -> None:
    """Fill a contiguous CPU tensor with the bytes of `extents`. Raises OSError if a file is gone or too short."""
    unfilled = states.view(torch.uint8).numpy().reshape(-1).data
    for extent in extents:
        with extent.file.open("rb") as stream:
            stream.seek(extent.start)
            if stream.readinto(unfilled[: extent.size]) != extent.size:
                raise OSError(0, "it has become shorter", str(extent.file))
        unfilled = unfilled[extent.size :]
    assert not unfilled.nbytes, "a target has no stored state"


def unstored(sequences: SequenceSet, contents: Contents) -> SequenceSet:
    """Return the sequences without the documents that are stored, and with only one copy of a repeated document."""
    is_covered = contents.has(sequences.corpus)
    remaining: list[PackedSequence] = []
    for sequence in sequences.sequences:
        if documents := [document for document in dict.fromkeys(sequence) if not is_covered[document]]:
            is_covered[documents] = True
            remaining.append(documents)
    return replace(sequences, sequences=remaining)
