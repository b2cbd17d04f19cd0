"""`shardfit evaluate`: a checkpoint and its base on some data, laid out by the planner as a run would be."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from launcher.commands.prepare import load_data, survey_data, workload_of
from launcher.data.batches import SequenceSet, for_evaluation
from launcher.data.corpus import Corpus
from launcher.data.holding_out import split_documents
from launcher.errors import BadInput
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.inventory import find_hardware
from launcher.hardware.meters import Activity
from launcher.launch.local import launch_here
from launcher.launch.planned_task import PlannedTask
from launcher.model.spec import ModelSpec
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.planning.workload import Workload
from launcher.preparation.evaluation_recipe import without_training_data
from launcher.preparation.reference_model import fetch_reference, reference_as_trained
from launcher.preparation.request import Request
from launcher.recipe.compose import amended
from launcher.recipe.saved import flat_settings
from launcher.recipe.schema import USUAL_BATCH_SIZE, Recipe
from launcher.reporting.plan import describe_layout
from launcher.results.locating import is_checkpoint
from launcher.results.opening import open_trained, recipe_of
from launcher.runs.checkpoints.manifest import read_manifest
from launcher.training.evaluation import Means, score_models
from launcher.training.job import PlannedModel
from launcher.utils import signals
from launcher.utils.terminal import show_messages

log = logging.getLogger(__name__)

_LARGEST_EXPONENT = 700
# For a split that is drawn by the seed. The last four can change which examples are dropped, and so which are drawn.
_DECIDE_THE_DRAW = ("train.seed", "data.max_length", "data.chat_template", "data.system_prompt", "data.train_on")


def evaluate_on_this_machine(request: Request) -> dict[str, Any]:
    show_messages()
    task = prepare_evaluation(request, find_hardware(request.hardware, to_run=True))
    return launch_here(task, task.hardware.devices)


@signals.interruptible()
def prepare_evaluation(request: Request, hardware: Hardware) -> "EvaluationTask":
    assert request.evaluated
    # The batch changes no mean, and only has to reach every device.
    asked = amended(request.recipe, [f"train.batch_size={max(USUAL_BATCH_SIZE, len(hardware.devices))}"])
    trained = open_trained(request.evaluated, asked, request.trust_remote_code)
    recipe, spec = trained.recipe, trained.spec
    corpus, planner = _corpus(recipe, spec), Planner(spec)
    _check_not_trained_on(recipe, corpus, request.evaluated)
    planner.workload = _workload(recipe, corpus)
    plan = Decision(planner, recipe, hardware, request.hardware).plan(force=request.force)
    log.info("Evaluating %s and its base: %s", trained.title, describe_layout(plan))
    reference = reference_as_trained(trained) if recipe.objective.needs.reference_scores else None
    fetch_reference(reference or trained.start)
    job = PlannedModel(recipe, spec, plan, corpus, None, spec.source.weight_files(), trained.checkpoint)
    return EvaluationTask(hardware, request.stall_timeout, job, request, trained.start, reference, trained.record.step)


@dataclass(frozen=True)
class EvaluationTask(PlannedTask):
    base: ModelSpec
    reference: ModelSpec | None
    step: int | None

    @signals.interruptible()
    def work(self, device: Device, activity: Activity) -> dict[str, Any]:
        job = replace(self.job, plan=self.checked_plan(device, activity))

        def untrained(spec: ModelSpec) -> PlannedModel:
            return replace(job, spec=spec, weight_files=spec.source.weight_files(), resumed=None)

        sequences = _sequences(job.recipe, job.corpus)
        reference = untrained(self.reference) if self.reference else None
        with self.explaining_out_of_memory(job.plan, activity):
            means = score_models([job, untrained(self.base)], reference, sequences, device.torch_device(), activity)
        return {"step": self.step} | _result(job, sequences, *means)

    def workload(self) -> Workload:
        return _workload(self.job.recipe, self.job.corpus)

    def on_this_node(self) -> "EvaluationTask":
        """Return the task with its data and weights in this node's caches."""
        job, corpus = self.job, _corpus(self.job.recipe, self.job.spec)
        if corpus.digest != job.corpus.digest:
            raise BadInput("the data gives other tokens here than on the first node. Give them all the same data.")
        return replace(self, job=replace(job, corpus=corpus, weight_files=job.spec.source.weight_files()))


def _corpus(recipe: Recipe, spec: ModelSpec) -> Corpus:
    recipe = without_training_data(recipe)
    examples = survey_data(recipe, spec)
    if problem := examples[0][1].problem:
        raise BadInput(problem)
    return load_data(recipe, spec, examples)[0]


def _check_not_trained_on(recipe: Recipe, corpus: Corpus, place: str) -> None:
    stored = recipe.provenance and recipe.provenance.data
    if is_checkpoint(Path(place)):
        stored = read_manifest(Path(place)).settings.get("data content")
    is_the_runs_data = stored == corpus.fingerprint
    if is_the_runs_data and recipe.data.eval_fraction and _may_be_another_split(recipe, corpus, place):
        raise BadInput(
            "this could hold out other examples than the run did, and so some that it was trained on. Leave "
            "its data.* and train.seed as they were, or add data.path=<other examples>."
        )
    if is_the_runs_data and not recipe.data.eval_fraction:
        log.warning("the run was trained on these examples, so they flatter it.")
    is_drawn = recipe.data.eval_fraction and recipe.data.hold_out == "by_seed"
    if is_drawn and not is_the_runs_data and not recipe.is_overridden("data.path"):
        raise BadInput(
            "the run drew its held-out rows by their places, and data.path has changed since, so it is not known which "
            "they were. Put the data back as it was, or add data.path=<examples that it was not trained on>."
        )


def _may_be_another_split(recipe: Recipe, corpus: Corpus, place: str) -> bool:
    trained, now = flat_settings(recipe_of(place, [])), flat_settings(recipe)
    is_drawn = recipe.data.hold_out == "by_seed"
    keys = ("data.hold_out", "data.eval_fraction", *(_DECIDE_THE_DRAW if is_drawn else ()))
    if any(recipe.is_overridden(key) and trained[key] != now[key] for key in keys):
        return True
    # An earlier release may have kept examples that are dropped now, and then drew among more of them.
    has_dropped_some = len(np.unique(corpus.example_numbers)) < corpus.summary["counts"]["examples"]
    is_stored = is_drawn and has_dropped_some and is_checkpoint(Path(place))
    return is_stored and read_manifest(Path(place)).data.tokens != corpus.digest


def _sequences(recipe: Recipe, corpus: Corpus) -> SequenceSet:
    split, batch_size = split_documents(corpus, None, recipe), int(recipe.train.batch_size)
    documents = split.training if split.held_out is None else split.held_out
    capacity = min(corpus.packed_length, int(corpus.sizes[documents].sum()) // batch_size)
    return for_evaluation(corpus, documents, recipe.data, batch_size, capacity)


def _workload(recipe: Recipe, corpus: Corpus) -> Workload:
    """Leave the number of sequences out: a device that gets none of a few is no reason to refuse."""
    return replace(workload_of([_sequences(recipe, corpus)]), sequences=None)


def _result(job: PlannedModel, sequences: SequenceSet, run: Means, base: Means) -> dict[str, Any]:
    documents = [document for sequence in sequences.sequences for document in sequence]
    result: dict[str, Any] = {"strategy": job.plan.strategy}
    result["examples"] = len(np.unique(job.corpus.example_numbers[documents]))
    result |= {"targets": sequences.targets(sequences.sequences), "sources": {}}
    for prefix, means in (("", run), ("base_", base)):
        for key, mean in means.items():
            name, _, source = key.partition("/")
            (result["sources"].setdefault(source, {}) if source else result)[prefix + name] = mean
        if "token_accuracy" in means:
            result[f"{prefix}perplexity"] = math.exp(min(means["loss"], _LARGEST_EXPONENT))
    return result
