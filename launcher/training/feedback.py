"""The forward passes that KTO needs beside training: the reference's scores of the mismatches, and the baseline.

`data/mismatches.py` says what a mismatch is.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from launcher.data.batches import Batch, PackedSequence, SequenceSet
from launcher.data.mismatches import WithMismatches
from launcher.model.configuration import rotary_follows_length
from launcher.training.job import PlannedModel

# A function that runs a batch forward, and returns each document's summed log-probability by the document's index.
Score = Callable[[SequenceSet, Batch], dict[int, float]]


def measure_baseline(score: Score, sequences: SequenceSet, batches: Iterable[Batch]) -> float:
    """Return KTO's baseline for the rows of `batches`: the mean log-ratio of their mismatches, but at least 0.

    The mean is over all the rows, whichever rank runs them, so no layout changes it.
    """
    mismatched = sequences.mismatched
    assert mismatched is not None and mismatched.reference is not None
    log_ratios = []
    for batch in batches:
        documents = [2 * row + 1 for sequence in batch for row in sequence]
        scores = score(mismatched, [(document,) for document in dict.fromkeys(documents)])
        log_ratios += [scores[document] - mismatched.reference[document] for document in documents]
    return float(np.maximum(np.mean(log_ratios), 0))


def rows_and_mismatches(sequences: SequenceSet, batches: Iterable[Batch], job: PlannedModel) -> SequenceSet:
    """Return what the reference model has to score for `batches`: each row, and each row's mismatch.

    The two share one copy of their prompt, if the model allows that and they fit in a micro-batch together.
    """
    assert sequences.mismatched is not None
    corpus = sequences.mismatched.corpus
    assert isinstance(corpus, WithMismatches)
    distinct = dict.fromkeys(tuple(sequence) for batch in batches for sequence in batch)
    scored: list[PackedSequence] = []
    if rotary_follows_length(job.spec.config()):
        # This model scales its positions by the longest document in a sequence. So give the reference the very
        # sequences that training and the baseline will run.
        for sequence in distinct:
            scored += [tuple(2 * row for row in sequence), *((2 * row + 1,) for row in sequence)]
        return replace(sequences.mismatched, sequences=scored)

    room = job.plan.micro_batch_tokens * job.plan.layout.context
    corpus = replace(corpus, shares_prompts=job.spec.traits.can_share_prompts, most_shared_tokens=room)
    for row in dict.fromkeys(row for sequence in distinct for row in sequence):
        both = (2 * row, 2 * row + 1)
        scored += [both] if corpus.shared_prefix_lengths[2 * row + 1] else [both[:1], both[1:]]
    # Score about one step's rows at a time.
    batch_size = math.ceil(sequences.batch_size * len(scored) / max(1, len(distinct)))
    return replace(sequences.mismatched, corpus=corpus, sequences=scored, batch_size=max(1, batch_size))


def with_reference_scores(sequences: SequenceSet, scores: np.ndarray) -> SequenceSet:
    """Attach the reference model's scores of `rows_and_mismatches`. Values written to `scores` later show there too."""
    assert sequences.mismatched is not None
    return replace(sequences, reference=scores[0::2], mismatched=replace(sequences.mismatched, reference=scores))
