"""Planning a job whose inputs have been read."""

import logging
from dataclasses import replace

from launcher.hardware.devices import Hardware
from launcher.parallel.plans import Choice, Plan
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.preparation.inputs import Inputs
from launcher.preparation.model import OpenedModel, with_unlearnt_targets
from launcher.preparation.request import Request

log = logging.getLogger(__name__)


def check_layouts(request: Request, hardware: Hardware, model: OpenedModel) -> None:
    """Raise the refusals that need neither the data nor a memory estimate, such as a strategy that the model lacks."""
    Decision(Planner(model.spec), model.recipe, hardware, request.hardware).compare_layouts()


def plan_job(request: Request, hardware: Hardware, inputs: Inputs, last_choice: Choice | None = None) -> Plan:
    """Choose the layout, or raise a refusal with its fixes. `last_choice` is that of the checkpoint to resume."""
    planner = Planner(inputs.model.spec, workload=inputs.data.workload if inputs.data else None)
    decision = Decision(planner, inputs.model.recipe, hardware, request.hardware)
    return decision.plan(inputs.steps, request.force, last_choice)


def revised_for_the_weights(request: Request, hardware: Hardware, inputs: Inputs, plan: Plan) -> tuple[Inputs, Plan]:
    """Look at the weights, which may show that the embeddings have to be trained too. That needs a new plan.

    This comes after the first plan so that a job which does not fit is refused before anything is downloaded.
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
