"""Turning a comparison of parallel layouts into a `Plan`, or into a `Refusal` error that says why nothing fits."""

import math
from collections.abc import Iterator
from dataclasses import replace

from launcher.errors import Refusal
from launcher.hardware.devices import DTYPES, Hardware
from launcher.model.adapters.config import Adapter
from launcher.model.adapters.peft_limits import peft_can_only_merge, peft_would_misread, unloadable_targets
from launcher.model.configuration import rotary_reach, scaling_to_reach
from launcher.model.spec import ModelSpec
from launcher.parallel.expert_group import IMBALANCE
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Alternative, Choice, DevicePlan, ImagePlan, Plan, TeacherPlan
from launcher.parallel.sampling_plan import SamplingPlan
from launcher.planning.constraints import Constraints
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.engines import rules_for
from launcher.planning.layouts import layout_overrides
from launcher.planning.planner import Comparison
from launcher.planning.search import Candidate, Search
from launcher.planning.storage_time import WRITE_RATE, loading_seconds, saving_seconds
from launcher.planning.teacher import PassSize, about_the_teacher
from launcher.utils.units import counted, format_bytes, format_seconds


def plan_of(comparison: Comparison, steps: int | None = None, finds_longest_context: bool = True) -> Plan:
    """Make the `Plan` for the best layout and settings in `comparison`, even if they do not fit in memory."""
    constraints = comparison.constraints
    search = comparison.search
    best = comparison.best if comparison.best.fits else search.timed(comparison.best)
    choice = best.choice
    profile = search.profile
    tower = profile.tower
    hardware = constraints.hardware
    recipe = constraints.recipe
    steps = steps or constraints.steps
    timer = search.timer(choice)
    max_context = comparison.longest_sequence() if finds_longest_context else None
    teacher = _teacher_plan(comparison, steps)
    plan = Plan(
        choice=choice,
        device_type=hardware.devices[0].type,
        precision=constraints.precision,
        kernels=profile.kernels,
        compile=recipe.train.compile,
        batch_size=constraints.batch_size,
        micro_batch_tokens=search.tokens_per_rank(choice),
        is_forward_only=constraints.is_forward_only,
        image_token_cost=timer.image_token_cost(),
        sampling=best.sampling,
        teacher=teacher,
        objective=recipe.objective.name,
        group_size=constraints.workload.groups.size if constraints.workload.groups else None,
        steps=steps,
        micro_batches=search.micro_batches(choice),
        longest_row=constraints.workload.longest[0],
        max_context=max_context,
        trained_length=constraints.spec.trained_length,
        parameters=profile.counts.parameters + (tower.parameters if tower else 0),
        trainable_parameters=profile.counts.trainable + (tower.trainable if tower else 0),
        reached_share=profile.counts.reached_share,
        images=_image_plan(profile, constraints.spec),
        devices=tuple(_device_plans(best, hardware)),
        host_bytes=best.host_bytes,
        host_capacity_bytes=hardware.host_bytes,
        step_seconds=best.seconds,
        tokens_per_step=constraints.tokens_per_step,
        reference_seconds=_reference_seconds(search, best, steps),
        launches=timer.launches(),
        flops_per_token=timer.flops_per_token(),
        alternatives=_alternatives(comparison),
        notes=(
            *_notes(constraints, choice, profile),
            *_context_notes(constraints.spec, constraints.workload.longest_document, max_context),
            *constraints.kernel_notes,
            *_teacher_warnings(teacher),
            *hardware.notes,
        ),
    )
    plan = replace(
        plan, loading_seconds=loading_seconds(plan, constraints), saving_seconds=saving_seconds(plan, constraints)
    )
    return rules_for(choice.strategy).complete(plan, recipe, constraints.spec, profile.counts)


def _teacher_plan(comparison: Comparison, steps: int | None) -> TeacherPlan | None:
    """Plan a distillation job's teacher. `comparison` and `steps` are the student's."""
    load = comparison.teacher
    if not load:
        return None
    student = comparison.constraints
    dtype = DTYPES[student.precision]
    size = load.missing(dtype) if load.missing else None
    if steps and not size:  # Without the data, assume that no sequence repeats in an epoch, and that all tokens count.
        tokens = round(min(steps, student.steps_per_epoch or steps) * student.tokens_per_step)
        size = PassSize(tokens, targets=tokens)
    plan = plan_of(comparison.of_teacher, finds_longest_context=False) if comparison.of_teacher else None
    state_bytes = load.teacher.state_bytes(dtype)
    seconds = 0.0
    if plan and size:
        writing_seconds = size.targets * state_bytes / student.hardware.nodes / WRITE_RATE
        seconds = plan.loading_seconds + size.tokens / plan.tokens_per_second + writing_seconds
    return TeacherPlan(
        name=load.teacher.name,
        plan=plan,
        store=str(load.folder),
        state_bytes=state_bytes,
        targets=size.targets if size else None,
        seconds=seconds,
    )


def _teacher_warnings(teacher: TeacherPlan | None) -> Iterator[str]:
    """Yield the warnings of the teacher's plan that also apply to a model that is not trained."""
    for note in teacher.plan.notes if teacher and teacher.plan else ():
        if note.startswith(("Warning: sequences of", "Warning: activations are")):
            yield note.replace("Warning: ", "Warning: for the teacher, ").partition(" Consider ")[0]


def _image_plan(profile: ModelProfile, spec: ModelSpec) -> ImagePlan | None:
    images = profile.images
    tower = profile.tower
    if not (images and tower):
        return None
    return ImagePlan(
        largest_tokens=images.largest_tokens,
        mean_tokens=images.mean_tokens,
        token_share=images.mean_share,
        vision=spec.trained_vision,
        tower_parameters=tower.parameters,
        tower_trainable_parameters=tower.trainable,
        tower_weights_bytes=tower.weight_bytes,
        tower_activations_bytes=max(tower.forward_peak, tower.backward_peak),
    )


def _device_plans(candidate: Candidate, hardware: Hardware) -> Iterator[DevicePlan]:
    for rank, device in enumerate(hardware.devices):
        need = candidate.needs[candidate.choice.layout.stage(rank)]
        yield DevicePlan(
            rank=rank,
            name=device.name,
            capacity_bytes=device.memory_bytes,
            peak_bytes=need.peak,
            weights_bytes=need.weights,
            gradients_bytes=need.gradients,
            optimizer_bytes=need.optimizer,
            activations_bytes=need.activations,
            overhead_bytes=need.overhead,
            cached_bytes=need.cached,
        )


def _reference_seconds(search: Search, best: Candidate, steps: int | None) -> float:
    """Estimate the seconds that the reference model, as in DPO, takes to score each of the run's examples once."""
    profile = search.profile
    if not profile.objective.needs.reference_scores or not steps:
        return 0
    forward_passes_per_step = profile.matmul_passes + best.choice.recompute / len(profile.traits.layers)
    # KTO's step has one more forward pass, for the mismatches, and its reference scores those too.
    mismatch_passes = int(profile.objective.needs.examples.is_rated)
    batches = steps
    # The reference model scores each example only once, so count at most one epoch of batches.
    if sequences := search.workload.sequences:
        batches = min(steps, math.ceil(sequences / search.constraints.sequences_per_step))
    return batches * best.seconds * (1 + mismatch_passes) / (forward_passes_per_step + mismatch_passes)


def _alternatives(comparison: Comparison) -> tuple[Alternative, ...]:
    """List the options that the planner did not choose, each with its step time or the reason that it cannot run.

    Under `strategy=auto`, these are the best layouts of the other strategies. If the recipe names a strategy, the list
    has that strategy's second-best layout.
    """
    constraints = comparison.constraints
    chosen = comparison.best.choice
    is_auto = constraints.recipe.strategy.name == "auto"
    by_strategy: dict[str, Alternative] = {}
    for candidate in sorted(comparison.candidates, key=lambda one: (one.seconds_with_sampling, one.fullness)):
        strategy = candidate.choice.strategy
        layout = candidate.choice.layout
        is_chosen = strategy == chosen.strategy and (is_auto or layout == chosen.layout)
        if is_chosen or strategy in by_strategy:
            continue
        if candidate.fits:
            reason = f"fits, and takes about {format_seconds(candidate.seconds)} a step"
            if candidate.sampling:
                reason += f" and {format_seconds(candidate.sampling.seconds)} a round of replies"
            if candidate.seconds_with_sampling < comparison.best.seconds_with_sampling and not comparison.is_kept:
                reason += ", which is a tie" if candidate.is_comfortable else ", but nearly fills the memory"
        elif candidate.fullness > 1:
            reason = f"needs {format_bytes(candidate.largest_need.total)} per {constraints.hardware.noun}"
        else:
            reason = f"needs {format_bytes(candidate.host_bytes)} of host memory"
        by_strategy[strategy] = Alternative(layout_overrides(strategy, layout), reason)
    refused = [
        Alternative((f"strategy={strategy}",), refusal.message.removesuffix("."))
        for strategy, refusal in constraints.refused.items()
    ]
    return (*by_strategy.values(), *refused)


def _notes(constraints: Constraints, choice: Choice, profile: ModelProfile) -> Iterator[str]:
    """Yield the plan's notes and warnings about the model, the layout and the recipe."""
    spec = constraints.spec
    optimizer = constraints.recipe.resolved_optimizer
    if rules_for(choice.strategy).copies_the_model and choice.layout.data > 1:
        yield "Data parallelism adds speed and no room: each device holds a whole copy of the model."
    if reason := spec.traits.cannot_pack:
        how = "a document at a time" if spec.traits.cannot_pad else "on padded batches"
        yield f"This model runs its own attention, {how}, because {reason}."
    if constraints.recipe.objective.needs.examples.group_size > 1:
        yield (
            "A pair's prompt is computed once for both replies."
            if spec.traits.can_share_prompts
            else "A pair's prompt is computed for each reply, since tokens meet outside shardfit's attention here."
        )
    if constraints.recipe.objective.needs.examples.is_rated and not constraints.is_forward_only:
        yield "A step's time includes a pass without gradients over mismatched replies, which gives KTO's baseline."
    if groups := constraints.workload.groups:
        yield (
            "A prompt is computed once for those of its replies that share a micro-batch."
            if groups.shares_prompts
            else "A prompt is computed for each reply, since tokens meet outside shardfit's attention here."
        )
        yield f"Memory and time are those of replies that all reach objective.max_new_tokens={groups.reply_tokens}."
    if choice.layout.expert > 1:
        yield (
            f"A device is taken to get {IMBALANCE:g} times its even share of routed tokens. Where it gets more, they "
            "go in several rounds, which takes longer and no more memory."
        )
    if spec.adapter and spec.expert_counts and not spec.adapter.config.target_parameters and not spec.adapter.weights:
        yield "The experts stay frozen. To adapt them too, use method.experts=true."
    reach = rotary_reach(constraints.config)
    length = constraints.workload.longest_document
    if reach and length > reach:
        scaling = f"'model.rope_scaling={scaling_to_reach(constraints.config, math.ceil(length / reach))}'"
        known = f"the {reach:,} that this model knows"
        yield f"Warning: sequences of {length:,} tokens are past {known}. Consider {scaling}."
    if spec.adapter:
        yield from _target_warnings(spec, spec.adapter)
    if spec.adapter and spec.changes_config():
        yield "The base model's rotary settings are changed: load it with the config in model/base_config."
    if spec.adapter and peft_would_misread(spec.meta_model(), spec.adapter):
        yield "Warning: load this mixture's adapter with PEFT 0.22 or later, or use `export --merge`."
    if constraints.precision == "bf16-pure" and optimizer.name == "adamw" and optimizer.resolved_betas[1] > 0.995:
        yield "Warning: in bf16, a second moment with a beta above 0.995 never decays. Use optimizer.betas=auto."
    if constraints.recipe.train.compile:
        yield "Memory and time are those of layers that are not compiled; the first step also compiles them."
    if profile.trace_failure:
        yield f"Warning: activations are a rough guess, because tracing this model failed: {profile.trace_failure}"


def _context_notes(spec: ModelSpec, longest_document: int, max_context: int | None) -> Iterator[str]:
    """Yield a note if memory allows longer sequences than the model has learnt to handle.

    Documents that are already that long get a warning instead.
    """
    trained_length = spec.trained_length
    if max_context and trained_length and longest_document <= trained_length < max_context:
        how = "scaled" if spec.settings.rope_scaling else "trained"
        yield (
            f"The longest context that would fit, {max_context:,} tokens, is past the {trained_length:,} that this "
            f"model was {how} for."
        )


def _target_warnings(spec: ModelSpec, adapter: Adapter) -> Iterator[str]:
    if peft_can_only_merge(spec.meta_model(), adapter):
        yield "Warning: PEFT runs an adapter on these experts only after `merge_and_unload()`. Or use `export --merge`."
    if idle := min(filter(adapter.targets, spec.traits.flow.uncalled), default=None):
        yield f"Warning: the adapter on {idle} and its like has no effect, since no gradient reaches it."
    if lost := min(filter(adapter.targets, unloadable_targets(spec.meta_model())), default=None):
        yield f"Warning: PEFT cannot load an adapter on {lost} and its like. Use `export --merge`."


def memory_refusal(comparison: Comparison, finds_longest_context: bool = True) -> Refusal:
    """Make a `Refusal` error that says why even the best candidate does not fit in memory.

    That candidate's plan is attached to the error.
    """
    if comparison.teacher and comparison.of_teacher and not comparison.of_teacher.best.fits:
        refusal = about_the_teacher(memory_refusal(comparison.of_teacher, False), comparison.teacher.teacher)
        refusal.plan = plan_of(comparison, finds_longest_context=False)
        return refusal
    candidate = comparison.best
    hardware = comparison.constraints.hardware
    strategy = comparison.constraints.recipe.strategy.name
    noun = hardware.noun
    plan = plan_of(comparison, finds_longest_context=finds_longest_context)
    device = plan.tightest
    figures = f"{format_bytes(device.needed_bytes)}, and has {format_bytes(device.capacity_bytes)}"

    def replicates(what: str, whole: str) -> Refusal:
        return Refusal(
            "replicates",
            f"strategy={strategy} would only replicate the {what}.\n"
            f"  Each {noun} holds a whole {whole}: it needs {figures}. More {noun}s will not lower that.",
        )

    if candidate.fullness <= 1:
        has = format_bytes(hardware.host_bytes or 0)
        needs = format_bytes(candidate.host_bytes)
        refusal = Refusal("does-not-fit", f"the job needs {needs} of host memory per node, and has {has}.")
    elif strategy != "auto" and rules_for(candidate.choice.strategy).copies_the_model:
        refusal = replicates("model", whole="copy of the model")
    elif _splitting_would_help(comparison.search, candidate):
        refusal = replicates("need", whole="sequence" if candidate.choice.layout.context == 1 else "share")
    else:
        over = format_bytes(device.needed_bytes - device.capacity_bytes)
        nearest = " ".join(layout_overrides(plan.strategy, plan.layout))
        refusal = Refusal(
            "does-not-fit",
            f"no layout that the recipe allows fits {counted(len(hardware.devices), noun)}.\n"
            f"  The nearest, {nearest}, is {over} over: the fullest {noun} needs {figures}.",
        )
    if plan.sampling and candidate.fullness > 1 and plan.sampling.needed_bytes >= device.needed_bytes:
        refusal = Refusal(
            refusal.code, f"{refusal.message}\n  {_sampling_is_the_peak(plan.sampling, bool(plan.group_size))}"
        )
    refusal.plan = plan
    return refusal


def _sampling_is_the_peak(sampling: SamplingPlan, has_groups: bool) -> str:
    purpose = "" if has_groups else " for train.metrics"
    return (
        f"That is for generating one reply{purpose}, of up to {sampling.max_new_tokens:,} tokens after a "
        f"prompt of {sampling.longest_prompt:,}."
    )


def _splitting_would_help(search: Search, candidate: Candidate) -> bool:
    """Say whether the recipe's `strategy` settings rule out sharding that would help the job to fit in memory.

    The sharding considered splits the weights and each sequence across all devices. For example, `strategy=ddp` rules
    it out, by keeping all weights and whole sequences on every device.
    """
    constraints = search.constraints
    settings = constraints.recipe.strategy
    if settings.name == "auto" and settings.context_parallel == "auto":
        return False
    devices = constraints.hardware.devices
    if constraints.spec.traits.cannot_split:
        fully_divided = Layout(data=len(devices), shard=len(devices))
    else:
        fully_divided = Layout(context=len(devices), shard=len(devices))
    layout = candidate.choice.layout
    if layout.context == fully_divided.context and layout.shard * layout.pipeline == len(devices):
        return False
    without_device_map = replace(search.space, stage_boundaries=None)
    if Search(constraints, search.profile, without_device_map, constraints.workload).can_fit("ring", fully_divided):
        return True
    need = candidate.largest_need
    is_sequence_too_large = need.activations + need.overhead > min(device.memory_bytes for device in devices)
    return is_sequence_too_large and layout.context < fully_divided.context
