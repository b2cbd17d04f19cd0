"""Pairing each rated reply's prompt with another row's reply, for KTO's baseline.

A row's *mismatch* is its own prompt followed by the reply of another row, the *donor*. Donors depend only on the data
and on which rows are held out. So a mismatch is the same in every epoch and on every layout, and the reference model
has to score it only once.
"""

import hashlib
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from launcher.data.corpus import Corpus
from launcher.data.images.table import ImageTable
from launcher.errors import BadInput

# How many donors are tried for a row, in search of a reply that the row's prompt does not have in the data.
_DONORS_TRIED = 32


def choose_donors(ratings: np.ndarray) -> np.ndarray:
    """Return the index of each row's donor. `ratings` has a `RATING` for each row, and at least two different prompts.

    The donor is the row before, and the first row's is the last, as in TRL. Two rules keep a mismatch from being a
    match:

    - Where k neighbouring rows share a prompt, each takes its reply from k rows back. So in a file of preference pairs,
      a chosen reply is replaced by a chosen reply, and a rejected reply by a rejected one.
    - The search goes further back while the donor has the row's prompt, or a reply that this prompt has in some row.
      If every reply tried is such a reply, as when all are "yes" or "no", the first donor with another prompt is used.
    """
    count = len(ratings)
    prompts = ratings["prompt"]
    replies = ratings["reply"]
    # A *run* is a stretch of neighbouring rows with one prompt.
    starts_a_run = np.append(True, prompts[1:] != prompts[:-1])
    run_of_row = starts_a_run.cumsum() - 1
    run_start = np.flatnonzero(starts_a_run)[run_of_row]
    run_length = np.bincount(run_of_row)[run_of_row]
    # The hash of a prompt with a reply is the XOR of their hashes.
    matches = np.unique(prompts ^ replies)

    def with_another_prompt(rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        candidates = candidates % count
        for _ in range(2):  # The first run and the last run may have the same prompt.
            candidates = np.where(prompts[candidates] == prompts[rows], run_start[candidates] - 1, candidates) % count
        return candidates

    rows = np.arange(count)
    candidates = with_another_prompt(rows, rows - run_length)
    donors = candidates.copy()
    for _ in range(_DONORS_TRIED):
        tried = prompts[rows] ^ replies[candidates]
        is_match = matches[np.searchsorted(matches, tried) % len(matches)] == tried
        donors[rows[~is_match]] = candidates[~is_match]
        rows = rows[is_match]
        candidates = with_another_prompt(rows, candidates[is_match] - 1)
    return donors


@dataclass(frozen=True, eq=False)
class WithMismatches(Corpus):
    """A view of a corpus of rated replies, in which document 2i is row i, and document 2i + 1 is its mismatch.

    The two are laid out like a preference pair. So if `shares_prompts` is set, their prompt is computed only once,
    provided that they then have at most `most_shared_tokens` tokens together.
    """

    # [rows]: each row's donor.
    donors: np.ndarray = field(kw_only=True)
    most_shared_tokens: int = 0

    @classmethod
    def of(cls, corpus: Corpus, rows: np.ndarray, are_held_out: bool) -> "WithMismatches":
        """Give each of `rows` a donor from among `rows`, so that no held-out reply enters training.

        Held-out rows that all have one prompt take replies from the whole corpus.
        """
        rows = np.unique(rows)
        if are_held_out and _has_one_prompt(corpus.ratings[rows]):
            rows = np.arange(len(corpus.lengths))
        if _has_one_prompt(corpus.ratings[rows]):
            raise BadInput(
                f"KTO compares each prompt with the reply to another prompt, and every row to "
                f"{'evaluate' if are_held_out else 'train on'} has the prompt of {corpus.place(int(rows[0]))}. "
                "Add rows with other prompts."
            )
        donors = np.arange(len(corpus.lengths))
        donors[rows] = rows[choose_donors(corpus.ratings[rows])]
        return cls(**{part.name: getattr(corpus, part.name) for part in fields(Corpus)}, donors=donors)

    @cached_property
    def _rows(self) -> Corpus:
        return Corpus(**{part.name: getattr(self, part.name) for part in fields(Corpus)})

    @cached_property
    def ratings(self) -> np.ndarray:
        """The `RATING` of each document's row."""
        return np.repeat(self._rows.ratings, 2)

    @cached_property
    def images(self) -> ImageTable | None:
        table = self._rows.images
        return table.with_documents_twice() if table else None

    @cached_property
    def digest(self) -> str:
        content = f"{self._rows.digest} {self.max_length}".encode() + self.donors.tobytes()
        return hashlib.sha256(content).hexdigest()[:32]

    @cached_property
    def _index(self) -> np.ndarray:
        rows = self._rows
        prompt_lengths = rows.ratings["prompt_length"]
        donated = np.minimum((rows.lengths - prompt_lengths)[self.donors], self.max_length - prompt_lengths)
        # The prompt's last token predicts a target, which differs between the two documents. So it is not shared.
        shared = prompt_lengths - 1
        if rows.images:
            shared = rows.images.outside_images(shared)
        lengths = prompt_lengths + donated
        fits = rows.lengths + lengths - shared <= self.most_shared_tokens
        index = np.repeat(rows._index, 2, axis=0)
        index[0::2, 4] = 0
        index[1::2, 1] = lengths
        # This is only an upper bound if a reply was cut and has tokens that are not targets. KTO does not divide by it.
        index[1::2, 3] = np.minimum(rows.targets[self.donors], donated)
        index[1::2, 4] = shared * fits
        return index

    def document(self, number: int) -> np.ndarray:
        rows = self._rows
        row, is_mismatch = divmod(number, 2)
        if not is_mismatch:
            return rows.document(row)
        donor = self.donors[row]
        prompt_length, donors_prompt_length = rows.ratings["prompt_length"][[row, donor]]
        parts = rows.document(row)[:prompt_length], rows.document(donor)[donors_prompt_length:]
        return np.concatenate(parts)[: self.max_length]


def _has_one_prompt(ratings: np.ndarray) -> bool:
    return bool((ratings["prompt"] == ratings["prompt"][0]).all())
