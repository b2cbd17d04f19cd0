"""Preparing a training job, in one process: read the inputs, plan, fetch the weights, and set up the run folder."""

import logging
from dataclasses import replace
from functools import partial

from launcher.hardware.devices import Hardware
from launcher.parallel.plans import Plan
from launcher.preparation.disk_space import check_room
from launcher.preparation.inputs import Inputs, read_inputs
from launcher.preparation.model import fetch_model
from launcher.preparation.plan import check_before_the_data, plan_job, revised_for_the_weights
from launcher.preparation.questions import training_rows
from launcher.preparation.reference_model import reference_of
from launcher.preparation.request import Request
from launcher.preparation.resuming import find_checkpoint, resumption_notes
from launcher.preparation.run_start import write_start
from launcher.preparation.stale_rollouts import check_has_the_same_reward, reject_stale_rollouts
from launcher.preparation.stored_run import claim, locking
from launcher.recipe.saved import portable_yaml
from launcher.recipe.scoring import Scoring
from launcher.reporting.plan import describe_plan
from launcher.reporting.trackers import check_installed
from launcher.runs.checkpoints.state import check_shapes
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.dependents import runs_that_need
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock, check_still_held
from launcher.runs.record import scoring_of
from launcher.runs.teacher_states import stores_folder
from launcher.training.job import Job, Teaching
from launcher.utils.disk import explaining_no_room
from launcher.utils.model_files import CONFIG
from launcher.utils.units import counted

log = logging.getLogger(__name__)

_FEW_STEPS = 20


def prepare_job(request: Request, hardware: Hardware, lock: RunLock) -> Job | RunFolder:
    """Prepare a training job, lock and set up its run folder, and return the job.

    If the run is already finished, only its folder is returned. The cheap checks come first, so that a job is refused
    before any weights are downloaded.
    """
    check_installed(request.recipe.output.trackers)
    inputs = read_inputs(request, check_model=partial(check_before_the_data, request, hardware))
    recipe = inputs.model.recipe
    run = inputs.run
    data = inputs.data
    assert data

    run.folder.check_inputs_are_safe(recipe)
    if not run.restarts and run.folder.is_finished(run.settings, data.steps, recipe):
        check_has_the_same_reward(run, recipe)
        log.info("This run is already finished. To train it again, add --restart.")
        if unmeasured := Scoring.of(recipe).metrics.keys() - scoring_of(run.record or {}).metrics.keys():
            log.warning("it did not measure %s. `shardfit evaluate --metric` does.", ", ".join(sorted(unmeasured)))
        return run.folder

    prompt_rows = training_rows(recipe, inputs.model.spec, data.corpus, data.eval_corpus)

    with locking(run, lock):
        resumed = find_checkpoint(inputs)
        steps_done = resumed.manifest.step if resumed else 0
        if resumed:
            inputs = _as_trained(inputs, resumed)
        # Clean up only if a run has begun in this folder. Otherwise every file in the folder is the user's own.
        if run.record:
            run.folder.checkpoints.clear_up()

        plan = plan_job(request, hardware, inputs, last_choice=resumed.manifest.choice if resumed else None)
        check_room(plan, recipe, run.folder, steps_done, run.restarts)
        if not resumed:
            inputs, plan = revised_for_the_weights(request, hardware, inputs, plan)
            check_room(plan, recipe, run.folder, steps_done, run.restarts)
        _announce(plan, inputs)

        weight_files, meta_model = fetch_model(inputs.model)
        spec = inputs.model.spec
        if resumed:
            check_shapes(resumed, spec, meta_model)
            log.info("%s", "\n".join(resumption_notes(resumed, recipe, plan, spec, meta_model)))
        identity = _begin_folder(request, inputs, plan, lock, steps_done)

    best_step = None
    if resumed and recipe.keeps_best:
        best_step = resumed.manifest.best_by(recipe.train.best_metric, among=run.folder.checkpoints.by_step())
    needs_reference = recipe.objective.needs.reference_scores
    teacher = inputs.model.teacher
    return Job(
        recipe=recipe,
        spec=spec.with_adapter_in(run.folder.start.adapter) if recipe.model.adapter else spec,
        plan=plan,
        corpus=data.corpus,
        eval_corpus=data.eval_corpus,
        weight_files=weight_files,
        resumed=resumed,
        folder=run.folder,
        steps=data.steps,
        settings=run.settings,
        lock_token=lock.token,
        identity=identity,
        reference=reference_of(inputs.model.reference, spec, run.settings) if needs_reference else None,
        teacher=Teaching(teacher, stores_folder(recipe)).on_this_node() if teacher else None,
        scoring=Scoring.of(recipe),
        questions=data.questions,
        prompt_rows=prompt_rows,
        best_step=best_step,
        model_step=(run.folder.record() or {})["model_step"],
        has_callbacks=request.has_callbacks,
        profiles=request.profile,
    )


def _as_trained(inputs: Inputs, checkpoint: Checkpoint) -> Inputs:
    """Return `inputs`, changed so that the model trains exactly the parameters that are saved in `checkpoint`.

    Settings such as `auto` and `all-linear` might select other parameters now than they did when the run began.
    """
    model = inputs.model
    spec = model.spec.as_trained(checkpoint.manifest.shapes, model.recipe)
    return replace(inputs, model=replace(model, spec=spec))


def _announce(plan: Plan, inputs: Inputs) -> None:
    """Log the plan, and warn if the run has very few steps.

    This run may already have a model/ folder, saved by an earlier job. Also warn if another run uses that folder as its
    base model or DPO reference. Saving the new model renames the folder, so the other run's path will be out of date.
    """
    log.info("%s", describe_plan(plan))
    if inputs.steps and inputs.steps < _FEW_STEPS:
        is_auto = inputs.model.recipe.train.batch_size == "auto"
        advice = "Raise train.epochs." if is_auto else "Use train.batch_size=auto, or raise train.epochs."
        log.warning("%s will teach the model little. %s", counted(inputs.steps, "step"), advice)
    folder = inputs.run.folder
    if not (folder.model / CONFIG).is_file():
        return
    for dependent in runs_that_need(folder.model, but_for=folder.path):
        log.warning(
            "%s was trained on %s, which this run will move aside. shardfit finds it there. For any other program, "
            "export that run again afterwards.",
            dependent,
            folder.model,
        )


def _begin_folder(request: Request, inputs: Inputs, plan: Plan, lock: RunLock, steps_done: int) -> str:
    """Set up the run folder for training, and return the run's id.

    This writes run.json, the recipe, the plan, and the start/ folder with the model config and tokenizer. Anything that
    an earlier job recorded for steps after `steps_done` is discarded.
    """
    assert inputs.data
    folder = inputs.run.folder
    recipe = inputs.model.recipe
    corpus = inputs.data.corpus
    with explaining_no_room(folder.path, "Make room there, or choose another output.dir."):
        check_still_held(folder.path, lock.token)
        if inputs.run.restarts:
            folder.checkpoints.empty()
        if recipe.objective.needs.samples_replies:
            folder.rollouts.prepare(inputs.run.restarts)
            reject_stale_rollouts(inputs.run, recipe, inputs.data.steps, steps_done)
        identity = claim(inputs.run, request, recipe, inputs.steps, steps_done, inputs.data.held_out_digests())
        folder.rewind(steps_done, portable_yaml(recipe, corpus.fingerprint), plan.as_json())
        has_images = any(one and one.images for one in (corpus, inputs.data.eval_corpus))
        write_start(folder, inputs.model.spec, recipe, corpus.has_conversations, has_images, identity)
    return identity
