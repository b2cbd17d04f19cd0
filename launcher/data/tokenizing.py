"""Tokenizing examples into a corpus's files, with one process per core. Only a few chunks are in memory at a time."""

import hashlib
import json
import multiprocessing
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.data.encoding import Document, Encoder, Tally
from launcher.data.examples import NO_TARGET, Conversation, Example, Pair, Tokens
from launcher.data.images.expanding import Placement, cut_outside_images
from launcher.data.images.table import TABLE_FILE, table_bytes
from launcher.data.ratings import RATINGS_FILE, rating_bytes
from launcher.data.readers import Reader
from launcher.data.readers.record import Record
from launcher.data.survey import Survey
from launcher.errors import BadInput, RunFailed
from launcher.hardware.host import usable_cores
from launcher.recipe.objectives import ExampleKind
from launcher.recipe.schema import Source
from launcher.utils import signals
from launcher.utils.terminal import Counting

CHUNK_CHARACTERS = 2**18
MOST_WORKERS = 16
# Checking one image takes roughly as long as tokenizing this many characters.
_CHARACTERS_PER_IMAGE = 2**13
_Chunk = list[tuple[Source, Record]]


class _Stored(NamedTuple):
    """One tokenized document, ready to be written to the corpus's files."""

    content: bytes  # The token ids and labels, as int32 of shape [length, 2].
    length: int
    example: int  # Which example this document came from, counted within the chunk of examples being tokenized.
    targets: int
    # 0, except for the rejected document of a preference pair, which shares a prefix with the chosen one before it.
    shared_prefix_length: int
    images: Sequence[Placement]


@dataclass
class _Encoded:
    """The result of tokenizing one chunk of examples."""

    examples: int
    documents: list[_Stored] = field(default_factory=list)
    # A record of dtype `RATING` for each document, if the examples are rated.
    ratings: list[bytes] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    # Maps each thing that can happen to an example, such as `cut` (truncated) or `dropped`, to the index in the chunk
    # of the first example that it happened to. The keys come from `tally.counts`.
    firsts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Work:
    encoder: Encoder
    vocabulary: int
    kind: ExampleKind

    def encode(self, chunk: _Chunk) -> _Encoded:
        encoded = _Encoded(len(chunk))
        for number, (source, record) in enumerate(chunk):
            example = self.encoder.parse(record, source, self.vocabulary, self.kind)
            try:
                documents = self.encoder.documents(example, encoded.tally)
                if self.kind.is_rated:
                    encoded.ratings += map(rating_bytes, documents, _labels_of(example))
            except ValueError as error:
                raise BadInput(f"{record.place}: {error}.") from None
            # Each array has shape [length, 2], and holds a document's token ids and labels.
            contents = [np.array([document.ids, document.labels], dtype=np.int32).T for document in documents]
            for at, content in enumerate(contents):
                token = content[:, 0].max()
                if token >= self.vocabulary:
                    raise BadInput(f"{record.place} gives token {token}, but the model has only {self.vocabulary}.")
                targets = int(np.count_nonzero(content[1:, 1] != NO_TARGET))
                shared = 0
                if isinstance(example, Pair) and at == 1:
                    shared = _before_unshared_images(_shared_prefix_length(*contents), *documents)
                encoded.documents.append(
                    _Stored(content.tobytes(), len(content), number, targets, shared, documents[at].images)
                )
            for kind, count in encoded.tally.counts.items():
                if count:
                    encoded.firsts.setdefault(kind, number)
        return encoded


def _labels_of(example: Example) -> list[bool]:
    """Return whether each document of a rated example is desirable. A preference pair has one of each kind."""
    if isinstance(example, Pair):
        return [True, False]
    assert isinstance(example, Conversation | Tokens) and example.is_desirable is not None
    return [example.is_desirable]


def _shared_prefix_length(chosen: np.ndarray, rejected: np.ndarray) -> int:
    """Return the length of the prefix that a preference pair's two token sequences can share in the forward pass.

    The prefix ends at the first position where the two sequences' tokens differ, or where either sequence's next token
    is a training target. `chosen` and `rejected` have shape [length, 2], and hold token ids and labels.
    """
    length = min(len(chosen), len(rejected))
    chosen, rejected = chosen[:length], rejected[:length]
    is_same_token = chosen[:-1, 0] == rejected[:-1, 0]
    is_shared = is_same_token & (chosen[1:, 1] == NO_TARGET) & (rejected[1:, 1] == NO_TARGET)
    return int(np.argmin(np.append(is_shared, False)))


def _before_unshared_images(length: int, chosen: Document, rejected: Document) -> int:
    """Shorten a preference pair's shared prefix so that it holds only whole images that both documents have.

    Equal token ids are not enough, because different images of the same size have the same ids.
    """
    unshared = set(chosen.images) ^ set(rejected.images)
    return cut_outside_images(min([length, *(image.start for image in unshared)]), rejected.images)


def write_corpus(folder: Path, reader: Reader, survey: Survey, encoder: Encoder, vocabulary: int) -> None:
    """Tokenize every example into the files that `Corpus` reads, such as tokens.bin, index.bin and summary.json."""
    counts: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    firsts: dict[str, int] = {}
    digest = hashlib.sha256()
    total = len(survey.places.lines)
    work = survey.characters + _CHARACTERS_PER_IMAGE * len(survey.image_files)
    workers = min(len(usable_cores()), MOST_WORKERS, work // (4 * CHUNK_CHARACTERS))
    # The examples are split into chunks of work by their number of characters. Each example counts as this many
    # characters longer, to allow for the time that checking its images takes.
    for_images = _CHARACTERS_PER_IMAGE * len(survey.image_files) // total
    documents = 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "index.bin").open("wb") as index,
        (folder / TABLE_FILE).open("wb") as table,
        (folder / RATINGS_FILE).open("wb") as ratings,
        Counting("Tokenizing", total) as progress,
    ):
        for encoded in _encode_all(_chunks(reader, for_images), _Work(encoder, vocabulary, reader.kind), workers):
            for content, length, number, targets, shared_prefix_length, images in encoded.documents:
                tokens.write(content)
                digest.update(length.to_bytes(8, "little") + content)
                entry = [counts["tokens"], length, counts["examples"] + number, targets, shared_prefix_length]
                index.write(np.array(entry, np.int64).data)
                counts["tokens"] += length
                if images:
                    entries = table_bytes(documents, images)
                    table.write(entries)
                    digest.update(entries + str(encoder.processor and encoder.processor.budget).encode())
                    counts["images"] += len(images)
                    counts["image tokens"] += sum(image.image_tokens for image in images)
                documents += 1
            for rating in encoded.ratings:
                ratings.write(rating)
                counts["rated"] += 1
            firsts = {kind: counts["examples"] + number for kind, number in encoded.firsts.items()} | firsts
            counts.update(encoded.tally.counts, examples=encoded.examples)
            lengths.update(encoded.tally.lengths)
            progress.add(encoded.examples)
    if counts["rated"]:
        digest.update((folder / RATINGS_FILE).read_bytes())
    if counts["examples"] != total:
        raise BadInput(f"{reader.name} changed while it was being read. Run the command again.")
    summary: dict[str, Any] = {
        "counts": counts,
        "firsts": firsts,
        "lengths": sorted(lengths.items()),
        "digest": digest.hexdigest()[:32],
    }
    if encoder.processor:
        summary["image_settings"] = encoder.processor.settings
    (folder / "summary.json").write_text(json.dumps(summary))


def _chunks(reader: Reader, for_images: int) -> Iterator[_Chunk]:
    chunk: _Chunk = []
    size = 0
    for source, record in reader:
        chunk.append((source, record))
        size += sum(len(value if isinstance(value, str) else str(value)) for value in record.fields.values())
        size += 64 + for_images
        if size >= CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            size = 0
    yield chunk


def _encode_all(chunks: Iterator[_Chunk], work: _Work, workers: int) -> Iterator[_Encoded]:
    """Tokenize chunks of examples in worker processes, and yield the results in order.

    To bound memory, only about two chunks per worker are submitted at a time.
    """
    if workers < 2:
        yield from map(work.encode, chunks)
        return
    # Fork the workers, because a fresh process would take seconds to import transformers.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    pending: deque[Future[_Encoded]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise RunFailed("a tokenizing process was killed. The usual cause is too little memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_work: _Work


def _start_worker(work: _Work) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # With torchvision, images are resized by torch. Its thread pool does not survive a fork, and using it would hang.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    signals.ignore_from_now()
    signals.die_with_parent()


def _encode_in_worker(chunk: _Chunk) -> _Encoded:
    return _work.encode(chunk)
