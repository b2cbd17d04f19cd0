"""`shardfit plan`: predict a job's memory, time and cost on one or several machines, or explain why it cannot run.

Planning downloads no weights, and writes nothing to disk outside the cache."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.data.readers import is_at_hand
from launcher.errors import BadInput, Fix, Refusal
from launcher.hardware.inventory import find_hardware
from launcher.hardware.machines import Machine, parse_machines
from launcher.hardware.prices import Prices, prices_of
from launcher.model.source import ModelSource, NoTokenizer, shipped_shape
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.planning.decision import Decision
from launcher.planning.fewest import fewest_that_fit
from launcher.planning.planner import Planner
from launcher.preparation.continuing import check_adapter_suits, continued
from launcher.preparation.data import TokenizedData, survey_data, tokenize_data
from launcher.preparation.data_checks import check_surveyed, check_tokenized
from launcher.preparation.model import OpenedModel, open_source, with_unlearnt_targets
from launcher.preparation.plan import check_layouts, planner_for
from launcher.preparation.request import Request
from launcher.preparation.teacher import open_teacher
from launcher.preparation.teacher_checks import check_teacher_suits
from launcher.recipe.schema import Recipe
from launcher.reporting.machine_plan import MachinePlan
from launcher.reporting.plan_table import MachineRow, PlanTable
from launcher.utils.terminal import silenced


@dataclass(frozen=True)
class _Job:
    """What is planned. All machines share it, and so share the planner's traces of the model."""

    recipe: Recipe
    planner: Planner
    force: bool
    # Assumptions and warnings about the data.
    notes: tuple[str, ...]


def plan(
    request: Request, gpus: str | Sequence[str] | None = None, price: Prices | None = None, tokens: int | None = None
) -> MachinePlan | PlanTable:
    """Make a plan from the model's config, or a table of plans if `gpus` is a list or names several machines.

    `request.hardware` has the flags that all machines share. If the data and a tokenizer are available, plans use the
    data's real sequence lengths, unless `tokens` gives the size of the data in place of the data.
    """
    machines = parse_machines(gpus, request.hardware)
    prices = prices_of(price, machines)
    _check_flags(request, machines, tokens)

    if len(machines) > 1 or not isinstance(gpus, str | None):
        job = _read_job(request, tokens, only_machine=None)
        return PlanTable(tuple(_row(job, machine, price) for machine, price in zip(machines, prices, strict=True)))
    (machine,) = machines
    # An early refusal's fixes use --gpus and --nodes, which `fewest:H100` and `4x8xH100` do not combine with.
    may_refuse_early = not (machine.is_fewest or machine.has_own_nodes)
    job = _read_job(request, tokens, only_machine=machine if may_refuse_early else None)
    return _plan_on(job, machine, prices[0], in_detail=True)


def _check_flags(request: Request, machines: list[Machine], tokens: int | None) -> None:
    """Reject bad flags before the slow work of opening the model."""
    for machine in machines:
        find_hardware(machine.flags, to_run=False)
        if machine.is_fewest and request.force:
            raise BadInput(f"--gpus {machine.name} looks for GPUs that fit, which --force would not. Give one of them.")
    if tokens and (steps := request.recipe.train.steps):
        raise BadInput(
            f"--tokens and train.steps={steps} both set the run's length. Leave out --tokens, or add train.steps=null."
        )


def _read_job(request: Request, tokens: int | None, only_machine: Machine | None) -> _Job:
    """Open the model and read the data. A job that cannot run on `only_machine` is refused before the data is read."""
    has_data = tokens is None and _has_data(request.recipe)
    recipe, source = _open(request, has_data)
    if not source.is_shape:
        check_adapter_suits(request.recipe, recipe, source)
    model = _opened(recipe, source)
    if not has_data:
        cause = "--tokens stands in for the data" if tokens else "the data is not at hand"
        return _Job(
            recipe, replace(planner_for(model), data_tokens=tokens), request.force, (_assumption(model, cause),)
        )

    if only_machine:
        flags = only_machine.flags
        check_layouts(replace(request, hardware=flags), find_hardware(flags, to_run=False), model)
    data, notes = _read_data(model)
    if data:
        # Planning does not need the weights, so ignore a problem with the weight files. `train` will report it.
        with suppress(BadInput):
            if source.has_weights_here():
                model, warning = with_unlearnt_targets(model, data.corpus)
                notes = [f"Warning: {warning}", *notes] if warning else notes
    return _Job(recipe, planner_for(model, data), request.force, tuple(notes))


def _row(job: _Job, machine: Machine, price: float | None) -> MachineRow:
    """Plan one row of a table. A machine that is refused is a row too."""
    flags = machine.flags
    try:
        planned = _plan_on(job, machine, price, in_detail=False)
    except Refusal as refusal:
        # A refused `fewest:` has the plan of the size that it gives as an example.
        described = refusal.plan or flags
        return MachineRow(machine.name, described.gpus, described.nodes, price, plan=None, refusal=refusal)
    found = Machine(replace(flags, gpus=planned.gpus, nodes=planned.nodes))
    return MachineRow(found.name, planned.gpus, planned.nodes, price, plan=planned, refusal=None)


def _plan_on(job: _Job, asked: Machine, price: float | None, in_detail: bool) -> MachinePlan:
    """Plan the job on a machine, or raise a `Refusal`.

    Only with `in_detail` is the planner run again to find the longest context, whether an adapter would fit one GPU,
    and a refusal's fixes. Those searches trace more variants of the model, and take longer than the plan itself.
    """
    machine = asked
    notes = []
    preface = ""
    if asked.is_fewest:
        machine, is_found = fewest_that_fit(job.planner, job.recipe, asked)
        if is_found:
            nodes = f" --nodes {machine.flags.nodes}" if machine.flags.nodes > 1 else ""
            notes.append(f"The fewest that fit are --gpus {machine.flags.gpus}{nodes}.")
        else:
            *_, largest = asked.sizes()
            preface = f"no number of these GPUs fits, up to {largest.name}. On {machine.name}, "

    hardware = find_hardware(machine.flags, to_run=False)
    decision = Decision(job.planner, job.recipe, hardware, machine.flags, finds_fixes=in_detail)
    try:
        planned = decision.plan(force=job.force, finds_longest_context=in_detail)
    except Refusal as refusal:
        refusal.message = preface + refusal.message
        refusal.fixes = tuple(_priced(asked.respelled(fix), price) for fix in refusal.fixes)
        if refusal.plan:
            refusal.plan = MachinePlan.of(refusal.plan, machine.flags.gpus, machine.flags.nodes, price)
        raise
    planned = decision.with_larger_batches(planned)
    if in_detail:
        planned = decision.with_advice(planned)
    planned = replace(planned, notes=(*notes, *planned.notes, *machine.notes(), *job.notes))
    return MachinePlan.of(planned, machine.flags.gpus, machine.flags.nodes, price)


def _priced(fix: Fix, price: float | None) -> Fix:
    return fix if price is None or fix.gpu_hours is None else replace(fix, cost=fix.gpu_hours * price)


def plan_without_data(request: Request) -> Plan:
    """Plan without looking at the data, so that the plan does not depend on which data files this machine has."""
    recipe, source = _open(request, has_data=False)
    hardware = find_hardware(request.hardware, to_run=False)
    return Decision(planner_for(_opened(recipe, source)), recipe, hardware, request.hardware).plan()


def _opened(recipe: Recipe, source: ModelSource) -> OpenedModel:
    spec = ModelSpec.of(recipe, source)
    return OpenedModel(recipe, spec, teacher=open_teacher(recipe, spec, is_for_a_plan=True))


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
        notes.append(_assumption(model, "the tokenizer is not at hand"))
    if data and model.teacher:
        check_teacher_suits(model.teacher, model.spec, model.recipe, [data.corpus, data.eval_corpus])
    try:
        check_surveyed(examples)
        if data:
            check_tokenized(model.recipe, model.spec, examples, data)
    except BadInput as error:
        # A failed data check is only a warning, because the run may be resuming, and `train` then skips the checks.
        notes.append(f"Warning: a new run is refused, since {error}")
    return data, notes


def _assumption(model: OpenedModel, cause: str) -> str:
    examples = model.recipe.objective.needs.examples
    unit = "sequence" if examples.group_size == 1 else f"reply of a {examples.noun}"
    unit = "prompt" if model.recipe.objective.needs.samples_replies else unit
    length = model.recipe.data.packed_length(model.spec.trained_length)
    images = ", all of them of the largest images" if model.recipe.expects_images else ""
    return f"Assumed: every {unit} has {length:,} tokens{images}, since {cause}."
