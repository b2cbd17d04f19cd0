"""Preparing an evaluation, in one process: open the trained model, read the data, and plan forward passes only."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from launcher.data.batches import SequenceSet, for_evaluation
from launcher.data.corpus import Corpus
from launcher.data.holding_out import split_documents
from launcher.data.readers import readers_of
from launcher.errors import BadInput
from launcher.hardware.devices import Hardware
from launcher.model.spec import ModelSpec
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.preparation.data import load_corpora, survey_data, workload_of
from launcher.preparation.data_checks import check_unread_columns
from launcher.preparation.disk_space import check_room_for_the_teacher
from launcher.preparation.evaluation_recipe import without_training_data
from launcher.preparation.prompts import questions_of
from launcher.preparation.reference_model import fetch_reference, reference_as_trained
from launcher.preparation.request import Request
from launcher.preparation.teacher import teacher_as_trained, teacher_load
from launcher.preparation.teacher_checks import check_teacher_suits
from launcher.recipe.compose import amended
from launcher.recipe.saved import flat_settings
from launcher.recipe.schema import USUAL_BATCH_SIZE, Recipe
from launcher.reporting.plan import describe_layout
from launcher.results.judging.questions import Question
from launcher.results.locating import is_checkpoint, is_run
from launcher.results.opening import open_to_run, recipe_of
from launcher.results.trained_model import TrainedModel
from launcher.runs.checkpoints.manifest import read_manifest
from launcher.runs.teacher_states import stores_folder
from launcher.training.job import Evaluation, Teaching
from launcher.utils.places import TEACHER_STATES, cache_folder

log = logging.getLogger(__name__)

# With `data.hold_out=by_seed`, the held-out rows are chosen at random. Changing any of these keys can change which rows
# are chosen. The seed does so directly. The other keys decide which examples are dropped beforehand, for example for
# being too long.
_DECIDE_THE_DRAW = ("train.seed", "data.max_length", "data.chat_template", "data.system_prompt", "data.train_on")


def prepare_evaluation(request: Request, place: str, hardware: Hardware, with_base: bool) -> Evaluation:
    """Prepare to evaluate the model at `place`, which is a checkpoint, a folder or a repository on the Hub."""
    # The evaluation's scores do not depend on the batch size, so the batch only has to be large enough to give every
    # device some work.
    batch_size = max(USUAL_BATCH_SIZE, len(hardware.devices))
    trained = open_to_run(place, amended(request.recipe, [f"train.batch_size={batch_size}"]), request.trust_remote_code)
    recipe = trained.recipe

    corpus = evaluation_corpus(recipe, trained.spec)
    _check_not_trained_on(recipe, corpus, place)

    teaching = None
    if teacher := teacher_as_trained(trained):
        check_teacher_suits(teacher, trained.spec, recipe, [corpus])
        teaching = Teaching(teacher, _stores_folder(recipe, place))

    planner = evaluation_planner(recipe, trained.spec, corpus, teaching)
    plan = Decision(planner, recipe, hardware, request.hardware).plan(force=request.force)
    base = base_of(trained, request.recipe) if with_base else None
    log.info("Evaluating %s%s: %s", trained.title, " and its base" if base else "", describe_layout(plan))

    reference = reference_as_trained(trained) if recipe.objective.needs.reference_scores else None
    check_room_for_the_teacher(plan)
    for other in filter(None, (reference, base, teacher.spec if teacher else None)):
        fetch_reference(other)
    return Evaluation(
        recipe=recipe,
        spec=trained.spec,
        plan=plan,
        corpus=corpus,
        eval_corpus=None,
        weight_files=trained.spec.source.weight_files(),
        resumed=trained.checkpoint,
        base=base,
        reference=reference,
        step=trained.record.step,
        teacher=teaching and teaching.on_this_node(),
    )


def _stores_folder(recipe: Recipe, place: str) -> Path:
    """Return the folder for the teacher's states: the run's, or one in the cache if the model is not in a run."""
    run = next(filter(is_run, Path(place).parents), None) if Path(place).is_absolute() else None
    return stores_folder(recipe, run) if run or recipe.objective.store else cache_folder() / TEACHER_STATES


def held_out_prompts(recipe: Recipe, place: str, trust_remote_code: bool) -> list[Question]:
    """Return the rows on which a model that was trained by GRPO is evaluated. Such rows have no loss to measure."""
    trained = open_to_run(place, recipe, trust_remote_code)
    recipe = trained.recipe
    corpus = evaluation_corpus(recipe, trained.spec)
    _check_not_trained_on(recipe, corpus, place)
    split = split_documents(corpus, None, recipe)
    documents = split.training if split.held_out is None else split.held_out
    (reader,) = readers_of(without_training_data(recipe))
    questions = list(questions_of(reader, corpus, documents, trained.spec).values())
    if tokenized := next((question for question in questions if question.prompt_ids), None):
        raise BadInput(f"{tokenized.place} holds token ids, and `evaluate` needs a prompt as text or as messages.")
    return questions


def base_of(trained: TrainedModel, asked: Recipe) -> ModelSpec | None:
    """Return the model that `trained` was tuned from, or None if there is none to compare it with.

    `asked` is the recipe with the user's overrides. A merged model needs no base to be scored itself, and is
    often used where its base is not.
    """
    if not trained.has_base:
        return None
    try:
        return trained.start
    except BadInput as error:
        if asked.is_overridden("model.name"):
            raise
        log.warning("the model is scored without its base, because %s", error)
        return None


def evaluation_corpus(recipe: Recipe, spec: ModelSpec) -> Corpus:
    recipe = without_training_data(recipe)
    examples = survey_data(recipe, spec.traits.vocabulary)
    check_unread_columns(examples)
    return load_corpora(recipe, spec, examples)[0]


def evaluation_sequences(recipe: Recipe, corpus: Corpus) -> SequenceSet:
    """Pack the examples to evaluate into sequences.

    These are the examples that `data.eval_fraction` holds out, or all examples if none is held out. For a small data
    set the sequences are made shorter, so that there are enough of them to fill a batch.
    """
    split = split_documents(corpus, None, recipe)
    documents = split.training if split.held_out is None else split.held_out
    batch_size = int(recipe.train.batch_size)
    capacity = min(corpus.packed_length, int(corpus.sizes[documents].sum()) // batch_size)
    return for_evaluation(corpus, documents, recipe.data, batch_size, capacity)


def evaluation_planner(recipe: Recipe, spec: ModelSpec, corpus: Corpus, teaching: Teaching | None = None) -> Planner:
    # Hide the number of sequences from the planner. Otherwise it would refuse a data set that is too small to keep
    # every device busy.
    sequences = evaluation_sequences(recipe, corpus)
    workload = replace(workload_of(sequences), sequences=None)
    teacher = teacher_load(teaching.teacher, teaching.folder, [sequences]) if teaching else None
    return Planner(spec, workload, is_forward_only=True, teacher=teacher)


def _check_not_trained_on(recipe: Recipe, corpus: Corpus, place: str) -> None:
    """Raise `BadInput` if the rows that this evaluation holds out may include rows that the model was trained on.

    That can happen with `data.eval_fraction` if the data or its settings have changed since training.
    """
    trained_on = recipe.provenance and recipe.provenance.data
    if is_checkpoint(Path(place)):
        trained_on = read_manifest(Path(place)).settings.get("data content")
    is_the_runs_data = trained_on == corpus.fingerprint
    if not recipe.data.eval_fraction:
        if is_the_runs_data:
            log.warning("the run was trained on these examples, so they flatter it.")
    elif is_the_runs_data:
        if _may_be_another_split(recipe, corpus, place):
            raise BadInput(
                "this could hold out other examples than the run did, and so some that it was trained on. Leave "
                "its data.* and train.seed as they were, or add data.path=<other examples>."
            )
    elif recipe.data.hold_out == "by_seed" and not recipe.is_overridden("data.path"):
        raise BadInput(
            "the run drew its held-out rows by their places, and data.path has changed since, so it is not known which "
            "they were. Put the data back as it was, or add data.path=<examples that it was not trained on>."
        )


def _may_be_another_split(recipe: Recipe, corpus: Corpus, place: str) -> bool:
    """Return whether the rows held out for this evaluation may differ from the rows held out during training."""
    trained = flat_settings(recipe_of(place, []))
    now = flat_settings(recipe)
    is_drawn = recipe.data.hold_out == "by_seed"
    keys = ["data.hold_out"]
    if is_drawn:
        keys += ["data.eval_fraction", *_DECIDE_THE_DRAW]
    elif now["data.eval_fraction"] > trained["data.eval_fraction"]:  # A smaller share is a subset of the run's.
        return True
    if any(recipe.is_overridden(key) and trained[key] != now[key] for key in keys):
        return True
    # The run may have been trained by an earlier shardfit release that dropped fewer examples than this release does.
    # Its held-out rows were then sampled from a different list of examples, so they may not be the rows held out now.
    has_dropped_examples = len(np.unique(corpus.example_numbers)) < corpus.summary["counts"]["examples"]
    if not (is_drawn and has_dropped_examples and is_checkpoint(Path(place))):
        return False
    return read_manifest(Path(place)).data.tokens != corpus.digest
