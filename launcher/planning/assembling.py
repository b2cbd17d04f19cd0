"""From a comparison to the plan that users see, or to the refusal that says why nothing fits."""

import math
from collections.abc import Iterator
from dataclasses import replace

from launcher.errors import Refusal
from launcher.kernels import LIGER
from launcher.model.adapters.config import Adapter
from launcher.model.adapters.peft_limits import peft_can_only_merge, peft_would_misread, unloadable_targets
from launcher.model.configuration import rotary_reach, scaling_to_reach
from launcher.model.spec import ModelSpec
from launcher.parallel.expert_group import IMBALANCE
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Alternative, Choice, DevicePlan, Plan, main_attention
from launcher.planning.constraints import Constraints
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.engines import rules_for
from launcher.planning.layouts import layout_overrides
from launcher.planning.planner import Comparison
from launcher.planning.search import Candidate, Search
from launcher.utils.units import counted, format_bytes, format_seconds


def plan_of(comparison: Comparison, steps: int | None = None) -> Plan:
    """Make the plan of the best candidate, whether or not it fits."""
    asked, search = comparison.constraints, comparison.search
    best = comparison.best if comparison.best.fits else search.timed(comparison.best)
    choice, counts, hardware, train = best.choice, search.profile.counts, asked.hardware, asked.recipe.train
    devices = []
    for rank, device in enumerate(hardware.devices):
        need = best.needs[choice.layout.stage(rank)]
        sizes = need.peak, need.weights, need.gradients, need.optimizer, need.activations, need.overhead
        devices.append(DevicePlan(rank, device.name, device.memory_bytes, *sizes, cached_bytes=need.cached))
    timer = search.timer(choice)
    plan = Plan(
        **choice.as_fields(),
        device_type=hardware.devices[0].type,
        precision=asked.precision,
        attention=main_attention(search.profile.kernels).name,
        liger=any(kernel.name == LIGER for kernel in search.profile.kernels),
        compile=train.compile,
        batch_size=asked.batch_size,
        micro_batches=search.micro_batches(choice),
        longest_row=asked.workload.longest[0],
        parameters=counts.parameters,
        trainable_parameters=counts.trainable,
        devices=tuple(devices),
        host_bytes=best.host_bytes,
        host_capacity_bytes=hardware.host_bytes,
        step_seconds=best.seconds,
        steps=steps or train.steps,
        max_context=search.longest_sequence(asked.layouts),
        alternatives=_alternatives(comparison),
        notes=(*_notes(asked, choice, search.profile), *asked.kernel_notes, *hardware.notes),
        attention_candidates=main_attention(asked.kernels).candidates,
        kernels=search.profile.kernels,
        micro_batch_tokens=search.tokens_per_rank(choice),
        reached_share=counts.reached_share,
        launches=timer.launches(),
        flops_per_token=timer.flops_per_token(),
        objective=asked.recipe.objective.name,
        reference_seconds=_reference_seconds(search, best, steps or train.steps),
    )
    return rules_for(choice.strategy).complete(plan, asked.recipe, asked.spec, counts)


def _reference_seconds(search: Search, best: Candidate, steps: int | None) -> float:
    """Estimate one forward pass over the pairs that the run will see."""
    if not search.profile.objective.needs.reference_scores or not steps:
        return 0
    profile, sequences = search.profile, search.workload.sequences
    # Of a step's products, in forward passes: that pass, the backward pass's one or two, and recomputation.
    passes = (3 if profile.trains_all else 2) + best.choice.recompute / len(profile.traits.layers)
    batches = min(steps, math.ceil(sequences / search.constraints.sequences_per_step)) if sequences else steps
    return batches * best.seconds / passes


def _alternatives(comparison: Comparison) -> tuple[Alternative, ...]:
    """List the best layout of each strategy that was not chosen."""
    asked, best, found = comparison.constraints, comparison.best, {}
    for candidate in sorted(comparison.candidates, key=lambda candidate: (candidate.seconds, candidate.fullness)):
        strategy = candidate.choice.strategy
        is_chosen = strategy == best.choice.strategy
        if strategy in found or (
            is_chosen and (candidate.choice.layout == best.choice.layout or asked.recipe.strategy.name == "auto")
        ):
            continue
        if candidate.fits:
            reason = f"fits, and takes about {format_seconds(candidate.seconds)} a step"
        elif candidate.fullness > 1:
            reason = f"needs {format_bytes(max(need.total for need in candidate.needs))} per {asked.hardware.noun}"
        else:
            reason = f"needs {format_bytes(candidate.host_bytes)} of host memory"
        found[strategy] = Alternative(layout_overrides(strategy, candidate.choice.layout), reason)
    refused = [Alternative((f"strategy={name}",), why.message.removesuffix(".")) for name, why in asked.refused.items()]
    return (*found.values(), *refused)


def _notes(asked: Constraints, choice: Choice, profile: ModelProfile) -> Iterator[str]:
    spec, optimizer = asked.spec, asked.recipe.resolved_optimizer
    if rules_for(choice.strategy).copies_the_model and choice.layout.data > 1:
        yield "Data parallelism adds speed and no room: each device holds a whole copy of the model."
    if reason := spec.traits.cannot_pack:
        how = "a document at a time" if spec.traits.cannot_pad else "on padded batches"
        yield f"This model runs its own attention, {how}, because {reason}."
    if asked.recipe.objective.needs.examples.group_size > 1:
        yield (
            "A pair's prompt is computed once for both replies."
            if spec.traits.can_share_prompts
            else "A pair's prompt is computed for each reply, since tokens meet outside shardfit's attention here."
        )
    if choice.layout.expert > 1:
        yield (
            f"A device is taken to get {IMBALANCE:g} times its even share of routed tokens. Where it gets more, they "
            "go in several rounds, which takes longer and no more memory."
        )
    if spec.adapter and spec.expert_counts and not spec.adapter.config.target_parameters and not spec.adapter.weights:
        yield "The experts stay frozen. To adapt them too, use method.experts=true."
    reach, length = rotary_reach(asked.config), asked.workload.longest_document
    if reach and length > reach:
        scaling = f"'model.rope_scaling={scaling_to_reach(asked.config, math.ceil(length / reach))}'"
        known = f"the {reach:,} that this model knows"
        yield f"Warning: sequences of {length:,} tokens are past {known}. Consider {scaling}."
    if spec.adapter:
        yield from _target_warnings(spec, spec.adapter)
    if spec.adapter and spec.changes_config():
        yield "The base model's rotary settings are changed: load it with the config in model/base_config."
    if spec.adapter and peft_would_misread(spec.meta_model(), spec.adapter):
        yield "Warning: load this mixture's adapter with PEFT 0.22 or later, or use `export --merge`."
    if asked.precision == "bf16-pure" and optimizer.name == "adamw" and optimizer.resolved_betas[1] > 0.995:
        yield "Warning: in bf16, a second moment with a beta above 0.995 never decays. Use optimizer.betas=auto."
    if asked.recipe.train.compile:
        yield "Memory and time are those of layers that are not compiled; the first step also compiles them."
    if profile.trace_failure:
        yield f"Warning: activations are a rough guess, because tracing this model failed: {profile.trace_failure}"


def _target_warnings(spec: ModelSpec, adapter: Adapter) -> Iterator[str]:
    if peft_can_only_merge(spec.meta_model(), adapter):
        yield "Warning: PEFT runs an adapter on these experts only after `merge_and_unload()`. Or use `export --merge`."
    if idle := min(filter(adapter.targets, spec.traits.flow.uncalled), default=None):
        yield f"Warning: the adapter on {idle} and its like has no effect, since no gradient reaches it."
    if lost := min(filter(adapter.targets, unloadable_targets(spec.meta_model())), default=None):
        yield f"Warning: PEFT cannot load an adapter on {lost} and its like. Use `export --merge`."


def memory_refusal(comparison: Comparison) -> Refusal:
    """Say why the best candidate does not fit."""
    asked, candidate = comparison.constraints, comparison.best
    hardware, settings = asked.hardware, asked.recipe.strategy
    count, noun = len(hardware.devices), hardware.noun
    plan = plan_of(comparison)
    device = plan.tightest
    figures = f"{format_bytes(device.needed_bytes)}, and has {format_bytes(device.capacity_bytes)}"
    is_copy = rules_for(candidate.choice.strategy).copies_the_model and settings.name != "auto"
    if candidate.fullness <= 1:
        has = format_bytes(hardware.host_bytes or 0)
        needs = format_bytes(candidate.host_bytes)
        refusal = Refusal("does-not-fit", f"the job needs {needs} of host memory per node, and has {has}.")
    elif is_copy or _splitting_would_help(comparison.search, candidate):
        whole = "copy of the model" if is_copy else "sequence" if candidate.choice.layout.context == 1 else "share"
        refusal = Refusal(
            "replicates",
            f"strategy={settings.name} would only replicate the {'model' if is_copy else 'need'}.\n"
            f"  Each {noun} holds a whole {whole}: it needs {figures}. More {noun}s will not lower that.",
        )
    else:
        over = format_bytes(device.needed_bytes - device.capacity_bytes)
        nearest = " ".join(layout_overrides(plan.strategy, plan.layout))
        refusal = Refusal(
            "does-not-fit",
            f"no layout that the recipe allows fits {counted(count, noun)}.\n"
            f"  The nearest, {nearest}, is {over} over: the fullest {noun} needs {figures}.",
        )
    refusal.plan = plan
    return refusal


def _splitting_would_help(search: Search, candidate: Candidate) -> bool:
    """Say whether the devices repeat what does not fit, and could instead share it."""
    asked = search.constraints
    layout, count = candidate.choice.layout, len(asked.hardware.devices)
    if asked.recipe.strategy.name == "auto" and asked.recipe.strategy.context_parallel == "auto":
        return False
    spread = Layout(1, count, shard=count) if not asked.spec.traits.cannot_split else Layout(count, shard=count)
    if layout.context == spread.context and layout.shard * layout.pipeline == count:
        return False
    need = max(candidate.needs, key=lambda need: need.total)
    is_sequence_too_large = need.activations + need.overhead > min(d.memory_bytes for d in asked.hardware.devices)
    uncut = Search(asked, search.profile, replace(search.space, stage_boundaries=None), asked.workload)
    return uncut.can_fit("ring", spread) or (is_sequence_too_large and layout.context < spread.context)
