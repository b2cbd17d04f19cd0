"""Dividing documents into those that are trained on and those that are evaluated."""

from dataclasses import dataclass

import numpy as np

from launcher.data.corpus import Corpus
from launcher.errors import BadInput
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class Split:
    """The numbers of documents. Those in `held_out` are the evaluation corpus's, if there is one."""

    training: np.ndarray
    held_out: np.ndarray | None
    # How many training examples `data.eval_path` has too. They are left out, unless that would leave nothing.
    repeated: int = 0
    evaluates_on_training_rows: bool = False


def split_documents(corpus: Corpus, eval_corpus: Corpus | None, recipe: Recipe) -> Split:
    documents, data = np.arange(len(corpus.lengths)), recipe.data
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
    """Hold out the prompts whose hashes are in the lowest `fraction` of all possible ones.

    So an example's side depends on nothing but its prompt. Only where that would leave one side of very little data
    empty does the prompt that is nearest to it move over.
    """
    keys = corpus.prompt_keys
    lowest, highest = keys.min(), keys.max()
    if lowest == highest:
        raise BadInput(
            f"data.eval_fraction={fraction} holds out whole prompts, and this data has only one. Add data.eval_path, "
            "or data.hold_out=by_seed to draw rows at random."
        )
    return ((keys < np.uint64(fraction * 2**64)) | (keys == lowest)) & (keys != highest)


def _drawn_by_seed(corpus: Corpus, fraction: float, seed: int) -> np.ndarray:
    examples = np.unique(corpus.example_numbers)
    count = max(1, round(len(examples) * fraction))
    if count >= len(examples):
        raise BadInput(f"data.eval_fraction={fraction} holds out all {len(examples)} examples. Lower it.")
    return np.isin(corpus.example_numbers, np.random.RandomState(seed % 2**32).permutation(examples)[:count])
