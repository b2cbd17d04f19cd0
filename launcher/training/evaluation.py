"""The part of `shardfit evaluate` that runs on the ranks.

The trained model is evaluated first, and then its base model. Only one model is on the devices at a time.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from launcher.data.batches import PackedSequence, SequenceSet
from launcher.data.corpus import Corpus
from launcher.data.examples import NO_TARGET
from launcher.hardware.meters import Activity, release_tensors
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.spec import ModelSpec
from launcher.parallel.collectives import sum_over_ranks
from launcher.results.judging.assessment import Losses
from launcher.training.feedback import rows_and_mismatches, with_reference_scores
from launcher.training.job import Evaluation, PlannedModel
from launcher.training.run import load_model
from launcher.training.teacher_outputs import objective_on_this_rank
from launcher.training.trainer import Trainer

# The loss is capped at this value when computing perplexity, because exp() of a much larger number overflows.
_LARGEST_EXPONENT = 700


def run_evaluation(job: Evaluation, sequences: SequenceSet, device: torch.device, activity: Activity) -> Losses:
    """Evaluate the trained model, and its base model if the job has one."""
    if job.reference:
        reference = _untrained(job, job.reference)
        if sequences.mismatched is None:
            sequences = replace(sequences, reference=_reference_scores(reference, sequences, device, activity))
        else:
            both = rows_and_mismatches(sequences, [sequences.sequences], job)
            sequences = with_reference_scores(sequences, _reference_scores(reference, both, device, activity))
    documents = [document for sequence in sequences.sequences for document in sequence]
    examples = np.unique(job.corpus.example_numbers[documents])
    result: dict[str, Any] = {
        "step": job.step,
        "strategy": job.plan.strategy,
        "examples": len(examples),
        "targets": sequences.targets(sequences.sequences),
        "sources": {},
    }
    models: dict[str, PlannedModel] = {"": job}
    if job.base:
        models["base_"] = _untrained(job, job.base)
    by_example = {}
    for prefix, model in models.items():
        release_tensors(device)
        means, by_document = _measured(model, sequences, device, activity)
        sums = np.bincount(job.corpus.example_numbers, weights=by_document)
        by_example[prefix] = {int(number): float(sums[number]) for number in examples}
        for key, mean in means.items():
            name, _, source = key.partition("/")
            section = result["sources"].setdefault(source, {}) if source else result
            section[prefix + name] = mean
        # Add perplexity only if the loss is a cross-entropy. Only cross-entropy objectives report `token_accuracy`, so
        # test for that metric.
        if "token_accuracy" in means:
            result[f"{prefix}perplexity"] = math.exp(min(means["loss"], _LARGEST_EXPONENT))
    release_tensors(device)
    tokens = _digest_of_targets(job.corpus, sorted(documents))
    return Losses(result, tokens, by_example[""], by_example.get("base_"), _teaching_terms(job))


def _teaching_terms(job: Evaluation) -> tuple[object, ...] | None:
    if not job.teacher:
        return None
    teacher = job.teacher.teacher
    settings = job.recipe.objective
    loss = (settings.divergence, settings.temperature, settings.sft_weight)
    return teacher.identity, teacher.vocabulary, job.corpus.digest, *loss


def _digest_of_targets(corpus: Corpus, documents: list[int]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        labels = corpus.document(document)[:, 1]
        digest.update(labels[labels != NO_TARGET].astype(np.int64).tobytes())
    return digest.hexdigest()


def _untrained(job: PlannedModel, spec: ModelSpec) -> PlannedModel:
    """Return a copy of `job` whose model is the one that `spec` describes, with its pretrained weights.

    The copy keeps the parallelism plan and the data of `job`.
    """
    return replace(job, spec=spec, weight_files=spec.source.weight_files(), resumed=None)


def _measured(
    model: PlannedModel, sequences: SequenceSet, device: torch.device, activity: Activity
) -> tuple[dict[str, float], list[float]]:
    """Return the means over `sequences`, such as the loss, and the summed loss of each document of the corpus."""
    by_document = np.zeros(len(sequences.corpus.lengths))
    with _loaded(model, device, activity) as trainer:

        def add_losses(documents: PackedSequence, micro_batch: MicroBatch, measured: torch.Tensor) -> None:
            by_document[documents] += trainer.objective.document_losses(measured, micro_batch, len(documents))

        activity.beat("the evaluation")
        means = trainer.evaluate(model.resumed.manifest.step if model.resumed else 0, sequences, add_losses)
    return means, sum_over_ranks(by_document.tolist())


def _reference_scores(
    reference: PlannedModel, sequences: SequenceSet, device: torch.device, activity: Activity
) -> np.ndarray:
    """Return each document's summed log-probability under the reference model.

    The array has one entry for each document in the corpus. The entry is NaN for a document that is not in `sequences`.
    """
    scores = np.full(len(sequences.corpus.lengths), np.nan)
    with _loaded(reference, device, activity) as trainer:
        for batch in sequences.batches(shuffle_seed=None):
            batch_scores = trainer.score(sequences, batch)
            scores[list(batch_scores)] = list(batch_scores.values())
    return scores


@contextmanager
def _loaded(job: PlannedModel, device: torch.device, activity: Activity) -> Iterator[Trainer]:
    trainer = load_model(job, objective_on_this_rank(job, device).for_evaluation(), device, activity)
    with trainer.running():
        yield trainer
    trainer.engine.close()
