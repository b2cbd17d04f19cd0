"""Splitting documents into a training set and an evaluation set."""

from dataclasses import dataclass

import numpy as np

from launcher.data.corpus import Corpus
from launcher.errors import BadInput
from launcher.recipe.schema import Recipe

# `_chosen_by_prompt` raises an error if it would hold out far more examples than `data.eval_fraction` asks for. Holding
# out up to `_FEW_EXAMPLES` examples is never an error, because a tiny data set can exceed the fraction by chance.
_FEW_EXAMPLES = 5


@dataclass(frozen=True)
class Split:
    """The indices of the documents to train on, and of those that are held out for evaluation.

    If there is a separate evaluation corpus, `held_out` indexes that corpus and not the training corpus.
    """

    training: np.ndarray
    held_out: np.ndarray | None
    # The number of training examples that also appear in the evaluation data, `data.eval_path`. These examples are
    # normally left out of training. They are kept if `data.hold_out=by_seed`, or if they are the whole training set.
    repeated: int = 0
    evaluates_on_training_rows: bool = False


def split_documents(corpus: Corpus, eval_corpus: Corpus | None, recipe: Recipe) -> Split:
    data = recipe.data
    documents = np.arange(len(corpus.lengths))
    if eval_corpus:
        held_out = np.arange(len(eval_corpus.lengths))
        is_repeated = np.isin(corpus.example_keys, eval_corpus.example_keys)
        repeated = len(np.unique(corpus.example_numbers[is_repeated]))
        if is_repeated.all() or data.hold_out == "by_seed":
            return Split(documents, held_out, repeated, evaluates_on_training_rows=repeated > 0)
        return Split(documents[~is_repeated], held_out, repeated)
    if not data.eval_fraction:
        return Split(documents, None)
    if data.hold_out == "by_seed":
        is_held_out = _drawn_by_seed(corpus, data.eval_fraction, recipe.train.seed)
    else:
        is_held_out = _chosen_by_prompt(corpus, data.eval_fraction)
    return Split(documents[~is_held_out], documents[is_held_out])


def _chosen_by_prompt(corpus: Corpus, fraction: float) -> np.ndarray:
    """Return a boolean mask of the documents to hold out, chosen by the hash of each document's prompt.

    A document is held out if its hash is below `fraction * 2**64`. There are two exceptions, which keep both sets
    non-empty with very little data: the prompt with the lowest hash is always held out, and the prompt with the highest
    hash is always trained on.
    """
    keys = corpus.prompt_keys
    lowest, highest = keys.min(), keys.max()
    if lowest == highest:
        raise BadInput(
            f"data.eval_fraction={fraction} holds out whole prompts, and this data has only one. Add data.eval_path, "
            "or data.hold_out=by_seed to draw rows at random."
        )
    is_held_out = ((keys < np.uint64(fraction * 2**64)) | (keys == lowest)) & (keys != highest)
    count = len(np.unique(corpus.example_numbers[is_held_out]))
    total = len(np.unique(corpus.example_numbers))
    if count > max(_FEW_EXAMPLES, total / 2, 2 * fraction * total):
        raise BadInput(
            f"data.eval_fraction={fraction} holds out whole prompts, and so many rows share them that it would hold "
            f"out {count:,} of {total:,}. Add data.eval_path, or data.hold_out=by_seed to draw rows at random."
        )
    return is_held_out


def _drawn_by_seed(corpus: Corpus, fraction: float, seed: int) -> np.ndarray:
    """Return a boolean mask of the documents to hold out, chosen at random.

    The documents of one example, such as the two sides of a preference pair, are held out together.
    """
    examples = np.unique(corpus.example_numbers)
    count = max(1, round(len(examples) * fraction))
    if count >= len(examples):
        raise BadInput(f"data.eval_fraction={fraction} holds out all {len(examples)} examples. Lower it.")
    return np.isin(corpus.example_numbers, np.random.RandomState(seed % 2**32).permutation(examples)[:count])
