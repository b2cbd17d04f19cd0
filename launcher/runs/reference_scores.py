"""Storing the *scores* for preference tuning, which are the reference model's log-probabilities of the replies.

One copy is in the run folder, so that the run resumes with the same scores even on other devices or in another
precision. A second copy is in shardfit's cache, so that other runs on the same preference data need not compute the
scores again.
"""

import logging
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.data.corpus import Corpus
from launcher.runs.folder import RunFolder
from launcher.utils.disk import drafted_file
from launcher.utils.places import cache_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceScores:
    """Loads and saves the reference model's log-probability of each document, as an array of shape [documents].

    A document is one reply with its prompt. Its entry is NaN if the log-probability has not been computed yet.
    """

    run_file: Path
    cache_file: Path
    documents: int

    @classmethod
    def of(cls, folder: RunFolder, model_identity: str, precision: str, corpus: Corpus) -> "ReferenceScores":
        name = f"{model_identity}-{corpus.digest[:16]}"
        return cls(
            run_file=folder.reference / f"{name}.npz",
            cache_file=cache_folder() / "references" / f"{name}-{precision}.npz",
            documents=len(corpus.lengths),
        )

    def load(self) -> np.ndarray:
        """Return the reference model's log-probabilities that are stored in the run folder.

        Missing (NaN) entries are filled in from the cache that all runs share.
        """
        scores = self._read(self.run_file)
        return np.where(np.isnan(scores), self._read(self.cache_file), scores)

    def save(self, scores: np.ndarray, computed: np.ndarray) -> None:
        """Save all of `scores` in the run folder, and add the newly computed scores to the cache that runs share.

        `computed` is a boolean mask of the scores computed since the run last started or resumed. Only these go into
        the cache, because the cache has one file per precision and the other scores may be from a different precision.
        """
        _write(self.run_file, scores)
        if computed.any():
            with suppress(OSError):  # A failed write to the cache is harmless, since the run folder has the scores.
                _write(self.cache_file, np.where(computed, scores, self._read(self.cache_file)))

    def _read(self, file: Path) -> np.ndarray:
        try:
            with np.load(file) as stored:
                return stored["log_probs"].astype(np.float64).reshape(self.documents)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            log.warning("%s is damaged, so it is not used.", file)
        return np.full(self.documents, np.nan)


def _write(file: Path, scores: np.ndarray) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Pass numpy an open stream. If it were given the temporary file's path, it would add ".npz" to the name.
    with drafted_file(file) as draft, draft.open("wb") as stream:
        np.savez(stream, log_probs=scores)
