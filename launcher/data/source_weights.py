"""Several sources in one run: their names in the metrics, and how often each example is repeated for its weight."""

import re
from pathlib import PurePath

import numpy as np

from launcher.data.corpus import Corpus
from launcher.errors import BadInput

MOST_REPEATS = 1000


def source_names(corpus: Corpus) -> list[str]:
    """Name each source by its file, in the characters that every tracker takes, and by its number if two are alike."""
    names = [re.sub(r"[^\w.-]", "_", PurePath(path).name)[:100] for path, _ in corpus.places.sources]
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def repeats_for(corpus: Corpus, documents: np.ndarray, weights: list[float]) -> np.ndarray:
    """Say how often an epoch passes over each source. The one that is largest for its weight is seen once."""
    examples = np.unique(corpus.example_numbers[documents], return_index=True)[1]
    counts, names = (
        np.bincount(corpus.source_numbers[documents[examples]], minlength=len(weights)),
        source_names(corpus),
    )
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
    """Repeat whole examples until each source has its share of them, and spread each source evenly over the epoch."""
    random, chosen, places = np.random.RandomState(seed % 2**32), [], []
    for number, repeats in enumerate(repeats_for(corpus, documents, weights)):
        own = documents[corpus.source_numbers[documents] == number]
        examples, starts, sizes = np.unique(corpus.example_numbers[own], return_index=True, return_counts=True)
        passes, rest = divmod(round(repeats * len(examples)), len(examples))
        order = np.concatenate(
            [*[np.arange(len(examples))] * passes, np.sort(random.permutation(len(examples))[:rest])]
        )
        # An example's documents are next to each other, and stay so.
        within = np.arange(sizes[order].sum()) - np.repeat(sizes[order].cumsum() - sizes[order], sizes[order])
        chosen.append(own[np.repeat(starts[order], sizes[order]) + within])
        places.append(np.repeat((np.arange(len(order)) + 0.5) / len(order), sizes[order]))
    return np.concatenate(chosen)[np.argsort(np.concatenate(places), kind="stable")]
