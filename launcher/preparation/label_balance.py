"""Telling the user how many rated replies are desirable, and which weights KTO's paper advises if few or most are."""

import logging

import numpy as np

from launcher.data.corpus import Corpus
from launcher.data.source_weights import mixed
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

# The paper advises weights with which the desirable rows together weigh 1 to 4/3 times the undesirable rows.
_ADVISED = (1, 4 / 3)
# A ratio within these limits is near enough to that advice to need no warning.
_TOLERATED = (2 / 3, 2)


def describe_labels(corpus: Corpus, documents: np.ndarray, recipe: Recipe) -> None:
    """Log how many of the training `documents` have each label. Warn if one label outweighs the other by far."""
    objective = recipe.objective
    if recipe.data.weights:
        documents = mixed(corpus, documents, recipe.data.weights, recipe.train.seed)
    desirable = int(corpus.ratings["desirable"][documents].sum())
    undesirable = len(documents) - desirable
    log.info("Replies to train on: %s desirable and %s undesirable.", f"{desirable:,}", f"{undesirable:,}")
    if not (desirable and undesirable):
        log.warning(
            "every reply is %s, so no weights can balance the labels as KTO's paper advises. KTO still runs, with "
            "nothing to contrast. Check the column of labels, %s.",
            "desirable" if desirable else "undesirable",
            "or use objective=sft" if desirable else "or add some desirable replies",
        )
        return
    ratio = objective.desirable_weight * desirable / (objective.undesirable_weight * undesirable)
    if _TOLERATED[0] <= ratio <= _TOLERATED[1]:
        return
    # Advise the weight that brings the ratio to the nearer end of the paper's range.
    if ratio < 1:
        fix = f"objective.desirable_weight={objective.desirable_weight * _ADVISED[0] / ratio:.3g}"
    else:
        fix = f"objective.undesirable_weight={objective.undesirable_weight * ratio / _ADVISED[1]:.3g}"
    log.warning(
        "the desirable replies together weigh %.3g times as much as the undesirable ones, and KTO's paper advises 1 to "
        "1.33 times. For that, add %s.",
        ratio,
        fix,
    )
