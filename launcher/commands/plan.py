"""`shardfit plan`: predict a job's memory use and choose its strategy, or explain why the job cannot run.

Planning downloads no weights, and writes nothing to disk outside the cache."""

from contextlib import suppress
from dataclasses import replace

from launcher.data.readers import is_at_hand
from launcher.errors import BadInput
from launcher.hardware.inventory import find_hardware
from launcher.model.source import ModelSource, NoTokenizer, shipped_shape
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.preparation.continuing import check_adapter_suits, continued
from launcher.preparation.data import TokenizedData, survey_data, tokenize_data
from launcher.preparation.data_checks import check_surveyed, check_tokenized
from launcher.preparation.model import OpenedModel, open_source, with_unlearnt_targets
from launcher.preparation.plan import check_layouts
from launcher.preparation.request import Request
from launcher.recipe.schema import Recipe
from launcher.utils.terminal import silenced


def plan(request: Request) -> Plan:
    """Make a plan from the model's config.

    If the data and a tokenizer are available, the plan uses the data's real sequence lengths.
    """
    hardware = find_hardware(request.hardware, to_run=False)
    has_data = _has_data(request.recipe)
    recipe, source = _open(request, has_data)
    if not source.is_shape:
        check_adapter_suits(request.recipe, recipe, source)
    model = OpenedModel(recipe, ModelSpec.of(recipe, source))
    check_layouts(request, hardware, model)

    data, notes = _read_data(model) if has_data else (None, [_assumption(model, "the data")])
    if data:
        # Planning does not need the weights, so ignore a problem with the weight files. `train` will report it.
        with suppress(BadInput):
            if source.has_weights_here():
                model, warning = with_unlearnt_targets(model, data.corpus)
                notes = [f"Warning: {warning}", *notes] if warning else notes

    decision = Decision(Planner(model.spec, data.workload if data else None), recipe, hardware, request.hardware)
    planned = decision.with_advice(decision.plan(data.steps if data else None, request.force))
    return replace(planned, notes=(*planned.notes, *notes))


def plan_without_data(request: Request) -> Plan:
    """Plan without looking at the data, so that the plan does not depend on which data files this machine has."""
    recipe, source = _open(request, has_data=False)
    hardware = find_hardware(request.hardware, to_run=False)
    return Decision(Planner(ModelSpec.of(recipe, source)), recipe, hardware, request.hardware).plan()


def _has_data(recipe: Recipe) -> bool:
    data = recipe.data
    return is_at_hand(data.sources(data.path)) and (not data.eval_path or is_at_hand(data.sources(data.eval_path)))


def _open(request: Request, has_data: bool) -> tuple[Recipe, ModelSource]:
    """Return the recipe and the model's config.

    If the recipe continues from an earlier run's model or adapter, the returned recipe has the settings needed for
    that, such as the adapter's LoRA rank.

    The config is normally read from the model's folder or from the Hub. shardfit also bundles the configs of some
    models. A bundled config is used if `has_data` is false, or if the model cannot be accessed.
    """
    if not has_data:
        recipe = continued(request.recipe, request.trust_remote_code)
        shape = _bundled_config(recipe)
        return recipe, shape or ModelSource.open(recipe.model.name, recipe.model.revision, request.trust_remote_code)
    try:
        return open_source(request)
    except BadInput:
        with silenced():  # `open_source` has already called `continued`, so do not repeat that call's warnings.
            recipe = continued(request.recipe, request.trust_remote_code)
        if shape := _bundled_config(recipe):
            return recipe, shape
        raise


def _bundled_config(recipe: Recipe) -> ModelSource | None:
    return shipped_shape(recipe.model.name) if recipe.model.revision is None else None


def _read_data(model: OpenedModel) -> tuple[TokenizedData | None, list[str]]:
    """Return the tokenized data, or None if no tokenizer is available, and a list of notes for the user.

    This also runs the data checks that `train` runs before a new run. A failed check becomes a note, not an exception.
    """
    examples = survey_data(model.recipe, model.spec.traits.vocabulary)
    data, notes = None, []
    try:
        data = tokenize_data(model.recipe, model.spec, examples)
    except NoTokenizer:
        notes.append(_assumption(model, "the tokenizer"))
    try:
        check_surveyed(examples)
        if data:
            check_tokenized(model.recipe, model.spec, examples, data)
    except BadInput as error:
        # A failed data check is only a warning, because the run may be resuming, and `train` then skips the checks.
        notes.append(f"Warning: a new run is refused, since {error}")
    return data, notes


def _assumption(model: OpenedModel, missing: str) -> str:
    examples = model.recipe.objective.needs.examples
    unit = "sequence" if examples.group_size == 1 else f"reply of a {examples.noun}"
    length = model.recipe.data.packed_length(model.spec.trained_length)
    images = ", all of them of the largest images" if model.recipe.expects_images else ""
    return f"Assumed: every {unit} has {length:,} tokens{images}, since {missing} is not at hand."
