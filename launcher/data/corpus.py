"""Tokenized data sets, which are cached on disk under a hash of their content. Every rank memory-maps the files."""

import hashlib
import json
import logging
import shutil
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from launcher.data.encoding import Encoder
from launcher.data.examples import NO_TARGET, Conversation, Pair, Tokens
from launcher.data.images.table import ENTRY, TABLE_FILE, ImageTable, write_paths
from launcher.data.notes import fate_of
from launcher.data.ratings import RATING, RATINGS_FILE
from launcher.data.readers import Reader
from launcher.data.survey import Places, Survey
from launcher.data.tokenizing import write_corpus
from launcher.errors import BadInput
from launcher.recipe.objectives import PROMPT, SINGLE, ExampleKind
from launcher.utils.disk import drafted_folder, explaining_no_room
from launcher.utils.places import cache_folder
from launcher.utils.units import counted

log = logging.getLogger(__name__)

_CACHE_FORMAT = 6
_MOST_WARNINGS = 30
_BLOCK_TOKENS = 2**22


@dataclass(frozen=True)
class Corpus:
    """A tokenized data set in the cache.

    A *document* is a run of tokens that attends only to itself. An example usually becomes one document. A preference
    pair becomes two, and a long text is split into several.
    """

    folder: Path
    fingerprint: str
    has_conversations: bool
    places: Places
    # Two hashes per example, interleaved: the hash of the example's prompt, then the hash of the whole example.
    keys: "array[int]"
    # `max_length` is the token limit at which a conversation is truncated. `packed_length` is the target length of a
    # packed sequence, and the length of the pieces into which raw text is split.
    max_length: int
    packed_length: int
    # Whether the corpus holds ordinary examples (`SINGLE`), as in SFT, or preference pairs. A pair is stored as two
    # consecutive token sequences: the chosen one, and then the rejected one.
    kind: ExampleKind = SINGLE
    # Whether the model computes a preference pair's prompt only once, as a prefix that both replies share.
    shares_prompts: bool = False
    # The file that maps each image's digest to the image's path. None if the corpus has no images.
    image_paths: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields only, and not the cached memory-mapped arrays."""
        return Corpus, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def group_size(self) -> int:
        return self.kind.group_size

    @cached_property
    def _tokens(self) -> np.ndarray:
        """An array of shape [tokens, 2] that holds the id and the label of every token in the corpus."""
        return np.memmap(self.folder / "tokens.bin", dtype=np.int32, mode="r").reshape(-1, 2)

    @cached_property
    def _index(self) -> np.ndarray:
        """An array of shape [documents, 5] that describes each document.

        The columns are the offset into `_tokens`, the length, the example's index, the number of target tokens, and the
        length of the prefix that is shared with the previous document.
        """
        return np.memmap(self.folder / "index.bin", dtype=np.int64, mode="r").reshape(-1, 5)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def digest(self) -> str:
        """A hash of the documents' tokens, labels and images."""
        return self.summary["digest"]

    @property
    def lengths(self) -> np.ndarray:
        return self._index[:, 1]

    @cached_property
    def shared_prefix_lengths(self) -> np.ndarray:
        """For each document (token sequence), the number of leading tokens that it shares with the previous document.

        The model computes those tokens only once. If `self.shares_prompts` is set, the rejected document of a
        preference pair shares its prompt with the chosen document. For every other document the number is 0.
        """
        return self._index[:, 4] if self.shares_prompts else np.zeros(len(self._index), np.int64)

    @cached_property
    def sizes(self) -> np.ndarray:
        """For each document, the number of tokens that the model computes.

        This is the document's length, minus any prefix that it shares with the previous document.
        """
        return np.asarray(self.lengths - self.shared_prefix_lengths)

    @cached_property
    def images(self) -> ImageTable | None:
        return ImageTable(self.folder, self.image_paths, len(self._index)) if self.image_paths else None

    @cached_property
    def ratings(self) -> np.ndarray:
        """Each document's record of dtype `RATING`. Only a corpus whose `kind` is rated has these."""
        return np.fromfile(self.folder / RATINGS_FILE, RATING)

    @cached_property
    def image_tokens(self) -> np.ndarray:
        """Each document's number of image tokens. A pair's shared prompt counts only for its first document."""
        return self.images.image_tokens(self.shared_prefix_lengths) if self.images else np.zeros_like(self.sizes)

    @property
    def example_numbers(self) -> np.ndarray:
        return self._index[:, 2]

    @property
    def prompt_keys(self) -> np.ndarray:
        """A hash of each document's prompt."""
        return np.frombuffer(self.keys, np.uint64)[2 * self.example_numbers]

    @property
    def example_keys(self) -> np.ndarray:
        """A hash of the whole example that each document comes from."""
        return np.frombuffer(self.keys, np.uint64)[2 * self.example_numbers + 1]

    @property
    def example_lengths(self) -> tuple[tuple[int, int], ...]:
        """A histogram of the examples' lengths in tokens before truncation, as sorted (length, count) pairs.

        Raw text examples are not counted.
        """
        return tuple((length, count) for length, count in self.summary["lengths"])

    @property
    def longest_example(self) -> int:
        return max([int(self.lengths.max()), *(length for length, _ in self.example_lengths[-1:])])

    @property
    def targets(self) -> np.ndarray:
        return self._index[:, 3]

    @cached_property
    def source_numbers(self) -> np.ndarray:
        """The index of each document's data source."""
        return np.searchsorted([first for _, first in self.places.sources], self.example_numbers, "right") - 1

    def document(self, number: int) -> np.ndarray:
        """Return a document as a (length, 2) array of token ids and their unshifted labels."""
        start, length = self._index[number, :2]
        return self._tokens[start : start + length]

    def targets_among(self, tokens: Collection[int]) -> list[int]:
        """Return the token ids from `tokens` that are a training target anywhere in the corpus."""
        targets: set[int] = set()
        for start in range(0, len(self._tokens), _BLOCK_TOKENS):
            labels = self._tokens[start : start + _BLOCK_TOKENS, 1].copy()
            # A document's first token is never a target, because no earlier token predicts it.
            firsts = self._index[:, 0]
            labels[firsts[(start <= firsts) & (firsts < start + len(labels))] - start] = NO_TARGET
            targets.update(np.unique(labels[np.isin(labels, list(tokens))]).tolist())
        return sorted(targets)

    def first_with_id_past(self, token_limit: int, label_limit: int) -> int | None:
        """Return the first document that has a token id or a label that is not below its limit, or None."""
        for start in range(0, len(self._tokens), _BLOCK_TOKENS):
            is_past = (self._tokens[start : start + _BLOCK_TOKENS] >= (token_limit, label_limit)).any(1)
            if is_past.any():
                return int(np.searchsorted(self._index[:, 0], start + is_past.argmax(), "right")) - 1
        return None

    def place(self, number: int) -> str:
        """Return the `file:line` that a document came from."""
        return self.places.of(int(self.example_numbers[number]))


def load_corpus(reader: Reader, encoder: Encoder, vocabulary: int, survey: Survey | None = None) -> Corpus:
    """Return the reader's examples as a tokenized corpus, from the cache if possible.

    Every example is first validated and hashed by `Survey.of`. A caller that has already called `Survey.of` can pass
    the result as `survey`, to avoid reading the data for that again.
    """
    survey = survey or Survey.of(reader, vocabulary)
    signature = encoder.signature(with_tokenizer=survey.shapes - {Pair} != {Tokens})
    key = f"{_CACHE_FORMAT} {survey.fingerprint} {survey.spelling} {signature} {vocabulary} {Pair in survey.shapes}"
    key += " rated" if reader.kind.is_rated else ""
    folder = cache_folder() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        if not _is_whole(folder):
            with _tokenizing_lock(folder):
                if not _is_whole(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    # A job on another host may create `folder` while this job writes the temporary folder `draft`.
                    # Pass a no-op as `make_way`, so that the other job's `folder` is not deleted. Renaming `draft` to
                    # `folder` then raises an OSError, which is handled below.
                    with drafted_folder(folder, make_way=lambda: None, is_shared=True) as draft:
                        write_corpus(draft, reader, survey, encoder, vocabulary)
    except OSError as error:
        # Writing to the cache failed. That is harmless if a job on another host has already written the whole corpus.
        if not _is_whole(folder):
            message = f"cannot write to {folder.parent}: {error.strerror}. Set SHARDFIT_CACHE to another folder."
            raise BadInput(message) from None
    corpus = Corpus(
        folder=folder,
        fingerprint=survey.fingerprint,
        has_conversations=Conversation in survey.shapes,
        places=survey.places,
        keys=survey.keys,
        max_length=encoder.max_length,
        packed_length=encoder.packed_length,
        kind=reader.kind,
    )
    if corpus.summary["counts"].get("images"):
        with explaining_no_room(folder, "Make room there, or set SHARDFIT_CACHE to another folder."):
            corpus = replace(corpus, image_paths=write_paths(folder, survey.image_files))
    _report(corpus, reader.name)
    return corpus


def _is_whole(folder: Path) -> bool:
    """Return whether all the files of a cached corpus exist and are complete.

    The folder's existence is not enough, because clusters purge old files from scratch space but leave the folders.
    """
    with suppress(OSError, ValueError, KeyError):
        counts = json.loads((folder / "summary.json").read_text())["counts"]
        tokens = counts.get("tokens", 0)
        if counts.get("images") and (folder / TABLE_FILE).stat().st_size != counts["images"] * ENTRY.itemsize:
            return False
        if counts.get("rated") and (folder / RATINGS_FILE).stat().st_size != counts["rated"] * RATING.itemsize:
            return False
        index_bytes = (folder / "index.bin").stat().st_size
        return (folder / "tokens.bin").stat().st_size == 8 * tokens and bool(index_bytes) == bool(tokens)
    return False


@contextmanager
def _tokenizing_lock(folder: Path) -> Iterator[None]:
    """Hold a file lock while tokenizing, so that other jobs with the same data wait instead of repeating the work.

    On a file system that has no locks, every job tokenizes the data itself.
    """
    from filelock import FileLock, Timeout  # Slow to import, and needed only on a cache miss.

    folder.parent.mkdir(parents=True, exist_ok=True)
    # Do not fall back on a soft lock (a marker file). A killed job would leave the file behind and block all later
    # jobs.
    lock = FileLock(folder.with_suffix(".lock"), fallback_to_soft=False)
    with suppress(OSError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Another job is tokenizing the same data, so this one waits for it.")
            lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()


def _report(corpus: Corpus, name: str) -> None:
    """Log the corpus's size, and warn about truncated or dropped examples. Raise BadInput if no example is left."""
    counts = Counter(corpus.summary["counts"])
    within = f"data.max_length={corpus.max_length}"
    if not counts["tokens"] and (identical := counts["identical"] + counts["identical when cut"]):
        where = f" within {within}" if counts["identical when cut"] else ""
        raise BadInput(f"no pair in {name} is left: in {identical:,}, the two replies are the same{where}.")
    if not counts["tokens"] and counts["long prompt"]:
        raise BadInput(f"no prompt in {name} is within {within}. The shortest has {corpus.example_lengths[0][0]:,}.")
    if not counts["tokens"] and corpus.kind == PROMPT:
        raise BadInput(f"every prompt in {name} is empty.")
    if not counts["tokens"] and counts["dropped"]:
        longest = corpus.example_lengths[-1][0]
        raise BadInput(f"no example in {name} has a target within {within}. The longest has {longest:,} tokens.")
    if not counts["tokens"]:
        raise BadInput(f"no example in {name} has a target. Check that each has a question and a reply.")
    sizes = [counted(counts["tokens"], "token"), counted(counts["examples"], "example")]
    if counts["images"]:
        sizes.append(f"{counted(counts['images'], 'image')} in {counts['image tokens']:,} of the tokens")
    if counts["split"]:
        sizes.append(f"{counts['split']:,} of them split at {corpus.packed_length:,} tokens")
    if corpus.example_lengths:
        sizes.append(f"the longest of {counted(corpus.example_lengths[-1][0], 'token')}")
    log.info("Data: %s (%s)", ", ".join(sizes), name)
    fates = [(kind, fate_of(kind, corpus.max_length)) for kind in sorted(counts) if counts[kind]]
    fates = [(kind, fate) for kind, fate in fates if fate]
    for kind, fate in fates[:_MOST_WARNINGS]:
        first = corpus.places.of(corpus.summary["firsts"][kind])
        log.warning("%s %s; the first is %s.", counted(counts[kind], "example"), fate, first)
