"""Mixing several data sources by weight, and naming them in the metrics."""

import re
from pathlib import PurePath

import numpy as np

from launcher.data.corpus import Corpus
from launcher.errors import BadInput

MOST_REPEATS = 1000


def source_names(corpus: Corpus) -> list[str]:
    """Return a name for each data source, for use in metric names.

    The name is the source's file name, with "_" in place of any character that experiment trackers reject. If several
    sources have the same name, each gets its position in the list of sources as a suffix, as in "train.jsonl-2".
    """
    names = [re.sub(r"[^\w.-]", "_", PurePath(path).name)[:100] for path, _ in corpus.places.sources]
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def repeats_for(corpus: Corpus, documents: np.ndarray, weights: list[float]) -> np.ndarray:
    """Return how many times each data source is repeated in an epoch, so that the sources match their `weights`.

    The numbers may be fractional. The source with the most examples relative to its weight is used exactly once.
    """
    first_documents = np.unique(corpus.example_numbers[documents], return_index=True)[1]
    counts = np.bincount(corpus.source_numbers[documents[first_documents]], minlength=len(weights))
    names = source_names(corpus)
    if not counts.all():
        raise BadInput(f"{names[counts.argmin()]} has a weight, and no example of it is left to train on. Take it out.")
    repeats = (counts / np.maximum(weights, 1e-12)).max() * np.array(weights) / counts
    if repeats.max() > MOST_REPEATS:
        raise BadInput(
            f"to reach its weight, {names[repeats.argmax()]} would be repeated {repeats.max():,.0f} times an epoch, "
            f"past the limit of {MOST_REPEATS:,}. Lower its weight, or give the larger sources a limit."
        )
    return repeats


def mixed(corpus: Corpus, documents: np.ndarray, weights: list[float], seed: int) -> np.ndarray:
    """Return an epoch's document indices, with examples repeated so that each source's share matches its weight.

    A document is one token sequence. An example may have several, such as the pieces of a long text.

    A source that must be repeated 2.5 times contributes all its examples twice, plus a random half of them. Each
    source's examples are spread evenly over the epoch.
    """
    random = np.random.RandomState(seed % 2**32)
    chosen, positions = [], []
    for number, repeats in enumerate(repeats_for(corpus, documents, weights)):
        of_source = documents[corpus.source_numbers[documents] == number]
        examples, starts, sizes = np.unique(corpus.example_numbers[of_source], return_index=True, return_counts=True)
        passes, remainder = divmod(round(repeats * len(examples)), len(examples))
        sample = np.sort(random.permutation(len(examples))[:remainder])
        order = np.concatenate([*[np.arange(len(examples))] * passes, sample])
        # An example may have several documents (token sequences), such as the pieces of a long text. Expand each
        # example in `order` into the indices of its documents, which stay adjacent.
        within = np.arange(sizes[order].sum()) - np.repeat(sizes[order].cumsum() - sizes[order], sizes[order])
        chosen.append(of_source[np.repeat(starts[order], sizes[order]) + within])
        positions.append(np.repeat((np.arange(len(order)) + 0.5) / len(order), sizes[order]))
    return np.concatenate(chosen)[np.argsort(np.concatenate(positions), kind="stable")]
