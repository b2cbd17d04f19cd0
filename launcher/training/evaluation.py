"""Evaluating a checkpoint and its base on every rank. One model is on the devices at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from launcher.data.batches import SequenceSet
from launcher.hardware.meters import Activity, release_tensors
from launcher.objectives import objective_of
from launcher.training.job import PlannedModel
from launcher.training.loading import load_engine
from launcher.training.loop import running
from launcher.training.trainer import Trainer

Means = dict[str, float]


def score_models(
    models: list[PlannedModel],
    reference: PlannedModel | None,
    sequences: SequenceSet,
    device: torch.device,
    activity: Activity,
) -> list[Means]:
    """Evaluate each model. `reference` is the one that their objective compares with."""
    if reference:
        sequences = replace(sequences, reference=_reference_scores(reference, sequences, device, activity))
    means = []
    for model in models:
        release_tensors(device)
        with _loaded(model, device, activity) as trainer:
            activity.beat("the evaluation")
            means.append(trainer.evaluate(model.resumed.manifest.step if model.resumed else 0, sequences))
        del trainer
    return means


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
    objective = objective_of(job.recipe).for_evaluation()
    engine, maker = load_engine(job, objective, device, activity)
    with running(job):
        yield Trainer(engine, objective, maker, job.recipe.train)
    engine.close()
