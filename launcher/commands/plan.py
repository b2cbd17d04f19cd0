"""`shardfit plan`: from a request to a plan or a refusal, with no weights."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.commands.prepare import (
    check_surveyed,
    check_tokenized,
    for_unlearnt_targets,
    load_data,
    set_workload,
    survey_data,
)
from launcher.data.holding_out import split_documents
from launcher.data.readers import is_at_hand
from launcher.errors import BadInput
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import find_hardware
from launcher.model.source import ModelSource, NoTokenizer, shipped_shape
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.preparation.continuing import check_adapter_suits, continued
from launcher.preparation.request import Request


def make_plan(request: Request, hardware: Hardware) -> Plan:
    """Plan from the model's config, and for the real sequences if the data and a tokenizer are at hand."""
    recipe = continued(request.recipe, request.trust_remote_code)
    data = recipe.data
    has_data = is_at_hand(data.sources(data.path)) and (not data.eval_path or is_at_hand(data.sources(data.eval_path)))
    source = shipped_shape(recipe.model.name) if recipe.model.revision is None else None
    if source is None or has_data:
        try:
            source = ModelSource.open(recipe.model.name, recipe.model.revision, request.trust_remote_code)
        except BadInput:
            if source is None:
                raise
    if not source.is_shape:
        check_adapter_suits(request.recipe, recipe, source)
    planner, steps = Planner(ModelSpec.of(recipe, source)), None
    decision = Decision(planner, recipe, hardware, request.hardware)
    decision.compare_layouts()
    each = "reply of a pair" if recipe.objective.needs.examples.group_size > 1 else "sequence"
    length = recipe.data.packed_length(planner.spec.trained_length)
    notes = [f"Assumed: every {each} has {length:,} tokens, since the data is not at hand."]
    if has_data:
        examples = survey_data(recipe, planner.spec)
        checks = [partial(check_surveyed, examples)]
        try:
            corpus, eval_corpus = load_data(recipe, planner.spec, examples)
            steps, notes = set_workload(planner, recipe, corpus, eval_corpus), []
        except NoTokenizer:
            notes = [notes[0].replace("the data", "the tokenizer")]
        else:
            split = split_documents(corpus, eval_corpus, recipe)
            checks.append(partial(check_tokenized, recipe, planner.spec, examples[0][0], corpus, split))
            with suppress(BadInput):  # A plan needs no weights, so it is for `train` to find fault with them.
                if source.has_weights_here():
                    planner.spec, note = for_unlearnt_targets(planner.spec, recipe, corpus)
                    notes += [f"Warning: {note}"] if note else []
        try:
            for check in checks:
                check()
        except BadInput as error:  # The plan may be for a run that has begun.
            notes.append(f"Warning: a new run is refused, since {error}")
    plan = decision.with_advice(decision.plan(steps, request.force))
    return replace(plan, notes=(*plan.notes, *notes))


def plan_without_data(request: Request) -> Plan:
    """Make a plan that is the same on every machine, whatever data that has."""
    recipe, trust = continued(request.recipe, request.trust_remote_code), request.trust_remote_code
    shape = shipped_shape(recipe.model.name) if recipe.model.revision is None else None
    source = shape or ModelSource.open(recipe.model.name, recipe.model.revision, trust)
    hardware = find_hardware(request.hardware, to_run=False)
    return Decision(Planner(ModelSpec.of(recipe, source)), recipe, hardware, request.hardware).plan()
