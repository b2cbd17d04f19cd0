"""`shardfit evaluate`: score a model and its base on some data, or several models side by side, using all devices.

The losses come from a job that is planned like training (`preparation/evaluation.py`, `training/evaluation.py`). For
task metrics, a second job generates the replies, and this process scores them. So a user's function runs only here.

Modules that import transformers are slow to load, so they are imported inside the functions.
"""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from launcher.errors import BadInput, Stopped
from launcher.hardware.inventory import HardwareFlags, on_the_cpu_without_gpus
from launcher.launch.evaluation_requests import EvaluationRequest, RepliesRequest
from launcher.launch.origin import sees_all_files
from launcher.launch.start import start_job
from launcher.preparation.evaluation_recipe import Candidate, candidates_for, obstacle_to_a_loss, without_training_data
from launcher.recipe.layers import Override, override_key
from launcher.recipe.metrics import MetricSpec
from launcher.recipe.schema import SOURCE_KEYS, Recipe
from launcher.recipe.trust import check_code_may_run
from launcher.results.generation.decoding import Decoding, PromptOptions
from launcher.results.judging.assessment import Assessment, side_by_side
from launcher.results.judging.metrics import Metric, check_questions, load_metrics
from launcher.results.judging.questions import Question, read_questions
from launcher.results.judging.reward import Reward
from launcher.results.judging.scores import Scores
from launcher.runs.checkpoints.choosing import CheckpointChoice

log = logging.getLogger(__name__)

_METRIC_KEYS = ("train.metrics", "train.best_by", "objective.reward")


@dataclass(frozen=True)
class EvaluateOptions:
    """The flags of `shardfit evaluate`."""

    wanted: CheckpointChoice
    metrics: list[MetricSpec]
    max_new_tokens: int | None
    with_base: bool
    hardware: HardwareFlags
    trust_remote_code: bool
    trust_recipe_code: bool
    force: bool
    stall_timeout: float


def evaluate(places: list[str], overrides: list[Override], options: EvaluateOptions) -> dict[str, Any]:
    """Evaluate the runs or models at `places`, and return the dict that `shardfit evaluate --json` prints."""
    if not places:
        raise BadInput("name a model to evaluate: a run, a checkpoint, a folder or a name on the Hub.")
    metrics = load_metrics(options.metrics)
    from launcher.results.locating import held_place

    with ExitStack() as stack:
        held = [stack.enter_context(held_place(place, options.wanted)) for place in places]
        of_metrics = [override for override in overrides if override_key(override) in _METRIC_KEYS]
        others = [override for override in overrides if override not in of_metrics]
        candidates = candidates_for(held, others, must_exist=sees_all_files())
        metrics = metrics or _metrics_of_the_run(_leader(candidates), of_metrics, options.trust_recipe_code)
        if options.max_new_tokens is not None and not metrics:
            raise BadInput("--max-new-tokens is for the replies that task metrics score. Add --metric exact_match.")
        options = replace(
            options,
            hardware=on_the_cpu_without_gpus(options.hardware),
            with_base=options.with_base and len(places) == 1,
        )
        try:
            assessments = _assess(places, candidates, metrics, options)
        except Stopped as stop:
            stop.progress = "The evaluation was not finished."
            raise
    found = assessments[0].as_json() if len(places) == 1 else side_by_side(assessments)
    return {"version": 1, "ok": True, **found}


def _leader(candidates: list[Candidate]) -> Candidate:
    return next(candidate for candidate in candidates if candidate.chose_the_data)


def _metrics_of_the_run(run: Candidate, overrides: list[Override], trust_recipe_code: bool) -> list[Metric]:
    """Load the task metrics that a run measured while it trained, which are the default for `--metric`."""
    from launcher.results.opening import recipe_of

    if any(override_key(override) == "train.metrics" for override in overrides):
        overrides = ["~train.best_by", *overrides]
    # A recipe with task metrics must have held-out data, though this one is only asked for their names.
    recipe = recipe_of(run.place, ["~data.eval_path", "data.eval_fraction=0.5", *overrides])
    try:
        check_code_may_run(recipe, trust_recipe_code)
    except BadInput as error:
        raise BadInput(f"{error} Or choose others with --metric, or none with 'train.metrics=[]'.") from None
    reward = [Reward(recipe.objective.reward)] if recipe.objective.reward else []
    return [*reward, *load_metrics(recipe.train.measured_metrics)]


def _assess(
    places: list[str], candidates: list[Candidate], metrics: list[Metric], options: EvaluateOptions
) -> list[Assessment]:
    """Measure every model's loss, and then score every model's replies to the same questions."""
    assessments = [Assessment(place) for place in places]
    recipe = _leader(candidates).recipe
    decoding = Decoding(recipe.train.max_new_tokens if options.max_new_tokens is None else options.max_new_tokens)
    if recipe.objective.needs.samples_replies:
        questions = _held_out_prompts(_leader(candidates), metrics, options)
        return _with_replies(assessments, candidates, questions, metrics, decoding, options)
    obstacle = obstacle_to_a_loss(recipe, sees_all_files(), downloads=bool(metrics))
    if obstacle and (not metrics or recipe.data.eval_fraction):
        raise obstacle
    # Which rows `data.eval_fraction` holds out is known only once they are tokenized.
    questions = _questions(recipe, metrics) if metrics and not recipe.data.eval_fraction else []

    if obstacle:
        log.info("Only the task metrics are measured, and no loss: %s", obstacle)
    else:
        for assessment, candidate in zip(assessments, candidates, strict=True):
            request = EvaluationRequest(**_request_fields(candidate, options), with_base=options.with_base)
            assessment.losses = start_job(request)
    if not metrics:
        return assessments

    # Of a run's own held-out rows, ask those that it asked while it trained. Data that the user names is asked whole.
    is_named = any(map(recipe.is_overridden, SOURCE_KEYS)) and not recipe.data.eval_fraction
    losses = assessments[candidates.index(_leader(candidates))].losses
    if losses and not is_named:
        questions = _questions(recipe, metrics, list(losses.by_example))
    return _with_replies(assessments, candidates, questions, metrics, decoding, options)


def _held_out_prompts(run: Candidate, metrics: list[Metric], options: EvaluateOptions) -> list[Question]:
    from launcher.preparation.evaluation import held_out_prompts

    if not metrics:
        raise BadInput(
            f"{run.place} was trained on rewards, and does not record which. Add --metric, or add objective=sft to "
            "measure the loss on the data's replies."
        )
    questions = held_out_prompts(run.recipe, run.place, options.trust_remote_code)
    check_questions(metrics, questions)
    return questions


def _with_replies(
    assessments: list[Assessment],
    candidates: list[Candidate],
    questions: list[Question],
    metrics: list[Metric],
    decoding: Decoding,
    options: EvaluateOptions,
) -> list[Assessment]:
    """Have every model reply to the questions, and add the replies' scores to its assessment."""
    for assessment, candidate in zip(assessments, candidates, strict=True):
        with_base = options.with_base and (assessment.has_base or not assessment.losses)
        replies = RepliesRequest(
            **_request_fields(candidate, options),
            prompts=[question.prompt for question in questions],
            places=[question.place for question in questions],
            options=PromptOptions(decoding, with_base),
        )
        answers = replies.run()
        in_order = [answers.tuned[index] for index in range(len(questions))]
        assessment.add_replies(in_order, Scores.of(metrics, questions, in_order))
        if answers.base:
            in_order = [answers.base[index] for index in range(len(questions))]
            assessment.add_replies(in_order, Scores.of(metrics, questions, in_order), of_base=True)
    return assessments


def _request_fields(candidate: Candidate, options: EvaluateOptions) -> dict[str, Any]:
    return {
        "recipe": candidate.recipe,
        "model": candidate.place,
        "hardware": options.hardware,
        "trust_remote_code": options.trust_remote_code,
        "force": options.force,
        "stall_timeout": options.stall_timeout,
    }


def _questions(recipe: Recipe, metrics: list[Metric], numbers: list[int] | None = None) -> list[Question]:
    data = without_training_data(recipe).data
    questions = read_questions(data.sources(data.path), numbers, limit=data.limit, kind=recipe.objective.needs.examples)
    check_questions(metrics, questions)
    return questions
