"""Tokenized documents, cached by content and memory-mapped by every rank."""

import hashlib
import json
import logging
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from launcher.data.encoding import Encoder
from launcher.data.examples import Conversation, Tokens
from launcher.data.readers import Reader
from launcher.data.survey import Places, Survey
from launcher.data.tokenizing import write_corpus
from launcher.errors import BadInput
from launcher.places import cache_folder
from launcher.units import counted

log = logging.getLogger(__name__)

_CACHE_FORMAT = 3


@dataclass(frozen=True)
class Corpus:
    folder: Path
    fingerprint: str
    has_conversations: bool
    places: Places

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.folder, self.fingerprint, self.has_conversations, self.places)  # Not the mapped arrays.

    @cached_property
    def _tokens(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", dtype=np.int32, mode="r").reshape(-1, 2)

    @cached_property
    def _index(self) -> np.ndarray:
        """Each document's first token, length, example number and count of targets."""
        return np.memmap(self.folder / "index.bin", dtype=np.int64, mode="r").reshape(-1, 4)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def digest(self) -> str:
        """A hash of the documents' tokens and labels."""
        return self.summary["digest"]

    @property
    def lengths(self) -> np.ndarray:
        return self._index[:, 1]

    @property
    def example_numbers(self) -> np.ndarray:
        return self._index[:, 2]

    @property
    def targets(self) -> np.ndarray:
        return self._index[:, 3]

    def document(self, number: int) -> np.ndarray:
        """Return a document as a (length, 2) array of token ids and their unshifted labels."""
        start, length = self._index[number, :2]
        return self._tokens[start : start + length]

    def place(self, number: int) -> str:
        return self.places.of(int(self.example_numbers[number]))


def load_corpus(reader: Reader, encoder: Encoder, vocabulary: int, survey: Survey | None = None) -> Corpus:
    """Check every example unless `survey` has, then tokenize them unless the cache already has the result."""
    survey = survey or Survey.of(reader, vocabulary)
    key = f"{_CACHE_FORMAT} {survey.fingerprint} {encoder.signature(survey.shapes != {Tokens})} {vocabulary}"
    folder = cache_folder() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        if not folder.is_dir():
            with ExitStack() as held:
                _wait_for_turn(folder, held)
                if not folder.is_dir():
                    scratch = held.enter_context(tempfile.TemporaryDirectory(dir=folder.parent, prefix="."))
                    (draft := Path(scratch) / "corpus").mkdir()
                    write_corpus(draft, reader, survey, encoder, vocabulary)
                    draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # Otherwise a job on another host finished the same work first.
            message = f"cannot write to {folder.parent}: {error.strerror}. Set SHARDFIT_CACHE to another folder."
            raise BadInput(message) from None
    corpus = Corpus(folder, survey.fingerprint, Conversation in survey.shapes, survey.places)
    _report(corpus, reader.name, encoder.max_length)
    return corpus


def _wait_for_turn(folder: Path, held: ExitStack) -> None:
    """Wait for any other job that tokenizes the same data. Where the file system has no locks, each does the work."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    with suppress(NotImplementedError, PermissionError):
        try:
            held.enter_context(lock.acquire(timeout=0))
        except Timeout:
            log.info("Another job is tokenizing the same data, so this one waits for it.")
            held.enter_context(lock.acquire())


def _report(corpus: Corpus, name: str, max_length: int) -> None:
    counts, within = Counter(corpus.summary["counts"]), f"data.max_length={max_length}"
    if not counts["tokens"]:
        raise BadInput(
            f"no example in {name} has a target within {within}. Raise that, and check that each has a question "
            "and a reply."
        )
    split = f", {counts['split']:,} of them split at {within}" if counts["split"] else ""
    log.info(
        "Data: %s, %s%s (%s)", counted(counts["tokens"], "token"), counted(counts["examples"], "example"), split, name
    )
    fates = {"cut": f"cut short at {within}", "dropped": f"dropped for having no reply or other target within {within}"}
    fates["unasked"] = "dropped for having an empty question"
    fates["moved"] = "had the system turn put into a user's, since the chat template has no place for it"
    fates["shortened"] = "lost part of a reply to the chat template, as reasoning often does"
    for kind, fate in fates.items():
        if counts[kind]:
            first = corpus.places.of(corpus.summary["firsts"][kind])
            log.warning("%s %s; the first is %s.", counted(counts[kind], "example"), fate, first)
