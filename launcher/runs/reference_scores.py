"""Storing the reference model's log-probability of each reply, in the run folder and in the cache.

The copy in the run folder lets the run resume with the same scores on any layout and in any precision. The copy in the
cache saves other runs on the same pairs from scoring them again.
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
    """Loads and saves an array of shape [documents], with NaN for each document that has not been scored yet."""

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
        """Return the run's scores, with any gaps filled from the cache."""
        scores = self._read(self.run_file)
        return np.where(np.isnan(scores), self._read(self.cache_file), scores)

    def save(self, scores: np.ndarray, computed: np.ndarray) -> None:
        """Save all scores in the run folder, and the scores that the mask `computed` marks as new in the cache too.

        Older scores stay out of the cache, because they may have been computed in another precision.
        """
        _write(self.run_file, scores)
        if computed.any():
            with suppress(OSError):  # The cache is optional, since the run folder has the scores.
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
    # Given a path and not a stream, numpy would add ".npz" to the draft's name.
    with drafted_file(file) as draft, draft.open("wb") as stream:
        np.savez(stream, log_probs=scores)
