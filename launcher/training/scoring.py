"""Evaluating a checkpoint and its base on every rank. One model is on the devices at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from launcher.data.batches import SequenceSet
from launcher.hardware.meters import Activity, release_tensors
from launcher.objectives import objective_of
from launcher.objectives.supervised import SupervisedScoring
from launcher.training.job import PlannedModel
from launcher.training.loading import load_engine
from launcher.training.loop import running
from launcher.training.trainer import Trainer

Means = dict[str, float]


def score_run_and_base(
    job: PlannedModel, reference: PlannedModel | None, sequences: SequenceSet, device: torch.device, activity: Activity
) -> tuple[Means, Means]:
    """Evaluate `job`, and the same model before training. `reference` is the one that its objective compares with."""
    assert job.resumed
    step, means = job.resumed.manifest.step, []
    if reference:
        sequences = replace(sequences, reference=_reference_scores(reference, sequences, device, activity))
    for model in (job, replace(job, resumed=None)):
        release_tensors(device)
        with _loaded(model, device, activity) as trainer:
            activity.beat("the evaluation")
            means.append(trainer.evaluate(step, sequences))
        del trainer
    return means[0], means[1]


def _reference_scores(
    reference: PlannedModel, sequences: SequenceSet, device: torch.device, activity: Activity
) -> np.ndarray:
    scores = np.full(len(sequences.corpus.lengths), np.nan)
    with _loaded(reference, device, activity) as trainer:
        for batch in sequences.batches(shuffle_seed=None):
            found = trainer.score(sequences, batch)
            scores[list(found)] = list(found.values())
    return scores


@contextmanager
def _loaded(job: PlannedModel, device: torch.device, activity: Activity) -> Iterator[Trainer]:
    objective = objective_of(job.recipe) if job.recipe.objective.takes_pairs else SupervisedScoring()
    engine, maker = load_engine(job, objective, device, activity)
    with running(job):
        yield Trainer(engine, objective, maker, job.recipe.train)
    engine.close()
