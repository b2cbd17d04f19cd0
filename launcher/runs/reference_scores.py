"""The reference model's log-probabilities of a corpus's replies, in the run folder and in the cache.

The run's own copy resumes it on any layout and in any precision. The cache's serves other runs on the same pairs.
"""

import logging
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.data.corpus import Corpus
from launcher.runs.folder import RunFolder
from launcher.utils.disk import sync
from launcher.utils.places import cache_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceScores:
    """Stores one number for each document. It is NaN for one that has not been scored."""

    own: Path
    cached: Path
    documents: int

    @classmethod
    def of(cls, folder: RunFolder, model_identity: str, precision: str, corpus: Corpus) -> "ReferenceScores":
        name = f"{model_identity}-{corpus.digest[:16]}"
        cached = cache_folder() / "references" / f"{name}-{precision}.npz"
        return cls(folder.path / "reference" / f"{name}.npz", cached, len(corpus.lengths))

    def load(self) -> np.ndarray:
        own = self._read(self.own)
        return np.where(np.isnan(own), self._read(self.cached), own)

    def save(self, scores: np.ndarray, computed: np.ndarray) -> None:
        """Save all the scores with the run. Only those `computed` just now are sure to be in the cache's precision."""
        _write(self.own, scores)
        if computed.any():
            with suppress(OSError):  # The run has its own copy.
                _write(self.cached, np.where(computed, scores, self._read(self.cached)))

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
    draft = file.with_name(f".{os.uname().nodename}-{os.getpid()}-{file.name}")
    np.savez(draft, log_probs=scores)
    sync(draft)
    draft.replace(file)
