"""Making a job's plan, once its model config and its data have been read."""

import logging
from dataclasses import replace

from launcher.errors import BadInput
from launcher.hardware.devices import Hardware
from launcher.parallel.plans import Choice, Plan
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.preparation.data import TokenizedData
from launcher.preparation.inputs import Inputs
from launcher.preparation.model import OpenedModel, with_unlearnt_targets
from launcher.preparation.request import Request
from launcher.preparation.sampling_server import check_servable, check_server_may_be_asked
from launcher.preparation.teacher import teacher_in_training
from launcher.recipe.metrics import BUILT_IN_METRICS
from launcher.recipe.trust import check_code_exists, check_code_may_run

log = logging.getLogger(__name__)


def planner_for(model: OpenedModel, data: TokenizedData | None = None) -> Planner:
    """Return the planner of a training job. Without `data`, it assumes that every sequence has the full length."""
    check_servable(model.recipe, model.spec, has_images=bool(data and data.corpus.images))
    corpora = (data.corpus, data.eval_corpus) if data else (None, None)
    teacher = teacher_in_training(model.teacher, model.recipe, *corpora) if model.teacher else None
    return Planner(model.spec, data.workload if data else None, teacher=teacher)


def check_layouts(request: Request, hardware: Hardware, model: OpenedModel) -> None:
    """Raise `Refusal` if the job can be ruled out before reading the data or estimating memory.

    For example, the recipe may ask for a parallelism strategy that the model does not support.
    """
    Decision(planner_for(model), model.recipe, hardware, request.hardware).compare_layouts()


def check_before_the_data(request: Request, hardware: Hardware, model: OpenedModel) -> None:
    """Refuse a job that is about to be trained or submitted, if that can be decided without its data.

    `model.recipe` may have values from an existing run folder, so the code that it names is checked here.
    """
    check_code_may_run(model.recipe, request.trust_recipe_code)
    check_code_exists(model.recipe)
    if model.recipe.objective.needs.samples_replies and not model.recipe.objective.reward:
        raise BadInput(
            f"objective={model.recipe.objective.name} needs a reward. Add objective.reward=<one of "
            f"{', '.join(BUILT_IN_METRICS)}>, or objective.reward=file.py:function for your own."
        )
    check_server_may_be_asked(model.recipe)
    check_layouts(request, hardware, model)


def plan_job(request: Request, hardware: Hardware, inputs: Inputs, last_choice: Choice | None = None) -> Plan:
    """Choose a parallel layout and return the plan. If no layout fits, raise a `Refusal` that suggests fixes.

    When a run resumes, `last_choice` is the layout that its checkpoint was trained with.
    """
    planner = planner_for(inputs.model, inputs.data)
    decision = Decision(planner, inputs.model.recipe, hardware, request.hardware)
    return decision.plan(inputs.steps, request.force, last_choice)


def revised_for_the_weights(request: Request, hardware: Hardware, inputs: Inputs, plan: Plan) -> tuple[Inputs, Plan]:
    """Make a new plan if the pretrained weights show that the embeddings have to be trained too.

    That is the case if the labels include a special token that the base model never learnt. Finding out may mean
    downloading the weights. So call this only once a first plan exists: a job that does not fit in memory is then
    rejected without any download.
    """
    if not inputs.data:
        return inputs, plan
    model, warning = with_unlearnt_targets(inputs.model, inputs.data.corpus)
    if warning:
        log.warning("%s", warning)
    if model is inputs.model:
        return inputs, plan
    inputs = replace(inputs, model=model)
    return inputs, plan_job(request, hardware, inputs)
