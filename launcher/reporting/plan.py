"""Formatting a run's plan (its parallel layout, memory and time) as text, for `shardfit plan` and `shardfit train`."""

import itertools
import textwrap
from dataclasses import replace

from launcher.parallel.plans import ATTENTION, DevicePlan, ImagePlan, Plan, TeacherPlan, main_attention
from launcher.recipe.objectives import OBJECTIVES
from launcher.reporting.sampling import sampling_rows
from launcher.utils.units import counted, format_bytes, format_cost, format_estimate, format_seconds, number_ranges

_BAR_WIDTH = 40
# The letter that represents each kind of memory use in the text bar chart of a device's memory.
_LETTERS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "overhead": "+"}
# Maps a memory optimization's name to the phrase that the printed plan shows for it. An optimization that is not listed
# here is shown by its name.
_OPTIMIZATION_WORDS = {"keep_attention": "attention kept", "pair_layers": "in pairs", "tile": "in tiles"}
# These memory optimizations work only with activation checkpointing, so the printed plan omits them if no layer is
# checkpointed.
_NEED_CHECKPOINTING = ("keep_attention", "pair_layers")


def describe_plan(plan: Plan, price: float | None = None) -> str:
    """Format a plan. `price` is that of one GPU for an hour."""
    lines = [f"Plan: {describe_layout(plan)}", f"  {describe_fit(plan)}", *_memory(plan)]
    lines += [f"  {label:<9}{text}" for label, text in plan_rows(plan, price)]
    lines += [f"  {note}" for note in plan.notes]
    return "\n".join(lines)


def plan_rows(plan: Plan, price: float | None) -> list[tuple[str, str]]:
    """Return the label and the text of each row of a plan. A row that continues the one above has an empty label."""
    rows = [("Model", _model(plan)), ("Layers", _layers(plan))]
    if kernels := _other_kernels(plan):
        rows.append(("Kernels", kernels))
    if plan.images:
        rows += [("Images", _images(plan.images)), ("Tower", _tower(plan.images))]
    rows += [("Batch", _batch(plan)), ("Context", _context(plan)), ("Time", _time(plan))]
    if plan.total_seconds:
        rows.append(("", _time_outside_steps(plan)))
    if plan.sampling:
        rows += sampling_rows(plan.sampling)
    if plan.teacher:
        rows += _teacher_rows(plan.teacher)
    rows.append(("Speed", f"about {format_estimate(plan.tokens_per_second)} tokens a second"))
    if cost := _cost(plan, price):
        rows.append(("Cost", cost))
    rows.append(("Host", _host(plan)))
    rows += [("Disk", f"{format_bytes(use.bytes)} for {use.what}, in {use.path}") for use in plan.disk]
    for index, alternative in enumerate(plan.alternatives):
        rows.append(("" if index else "Not used", f"{' '.join(alternative.overrides)}: {alternative.reason}"))
    return rows


def describe_fit(plan: Plan) -> str:
    """Say in a sentence whether the job fits, and by how much."""
    device = plan.tightest
    spare = device.capacity_bytes - device.needed_bytes
    noun = "GPU" if plan.device_type == "cuda" else "rank"
    where = f"the fullest {noun}" if len(plan.devices) > 1 else f"the {noun}"
    if plan.fits:
        return f"It fits, with {format_bytes(spare)} to spare on {where}."
    if plan.teacher and plan.teacher.plan and not plan.teacher.plan.fits:
        return describe_fit(plan.teacher.plan).replace("It does", "The teacher does")
    if spare < 0:
        return f"It does not fit: {where} is {format_bytes(-spare)} over."
    return f"It does not fit: the host is {format_bytes(plan.host_bytes - (plan.host_capacity_bytes or 0))} over."


def describe_layout(plan: Plan) -> str:
    layout = plan.layout
    if layout.pipeline > 1:
        sizes = ", ".join(str(len(plan.layers_of(stage))) for stage in range(layout.pipeline))
        weights = f"in stages of {sizes} layers"
    elif layout.shard > 1:
        weights = f"sharded {layout.shard} ways"
    else:
        weights = "whole on each" if layout.devices > 1 else "whole"
    by_name = itertools.groupby(sorted(device.name for device in plan.devices))
    devices = ", ".join(f"{len(list(same))} × {name}" for name, same in by_name)
    text = f"strategy={plan.strategy} on {devices}; weights {weights}"
    if layout.context > 1:
        text += f", each sequence split {layout.context} ways"
    if layout.expert > 1:
        text += f", experts spread over {layout.expert}"
    return text


def device_groups(plan: Plan) -> list[tuple[str, DevicePlan]]:
    """Return a label, such as "GPU 0 to 7", and the memory use of each group of identical devices."""
    noun = "GPU" if plan.device_type == "cuda" else "Rank"
    stages = plan.layout.pipeline
    devices = list(plan.devices)
    # If each pipeline stage is replicated on several devices, show only one bar per stage. The bar is for whichever of
    # those devices has the smallest memory capacity.
    if 1 < stages < len(devices):
        noun = "Stage"
        devices = [min(devices[stage::stages], key=lambda device: device.capacity_bytes) for stage in range(stages)]
    groups: dict[DevicePlan, list[int]] = {}
    for number, device in enumerate(devices):
        groups.setdefault(replace(device, rank=0), []).append(number)
    labels = [
        f"{noun} {textwrap.shorten(number_ranges(numbers), 24, placeholder=' ...')}" for numbers in groups.values()
    ]
    return list(zip(labels, groups, strict=True))


def _memory(plan: Plan) -> list[str]:
    """Return the lines of a text bar chart of memory use: one bar per group of identical devices, then a legend."""
    groups = device_groups(plan)
    width = max(len(label) for label, _ in groups)
    lines = []
    for label, device in groups:
        figures = f"{format_bytes(device.needed_bytes)} of {format_bytes(device.capacity_bytes)}"
        lines.append(f"  {label:<{width}} [{_bar(device)}] {figures}")
    sizes = {kind: getattr(plan.tightest, f"{kind}_bytes") for kind in _LETTERS}
    legend = ", ".join(f"{_LETTERS[kind]} {kind} {format_bytes(size)}" for kind, size in sizes.items() if size)
    return [*lines, f"  {'Fullest' if len(groups) > 1 else 'Each':<9}{legend}"]


def _bar(device: DevicePlan) -> str:
    scale = _BAR_WIDTH / max(device.capacity_bytes, device.needed_bytes, 1)
    bar = ""
    total = 0
    for kind, letter in _LETTERS.items():
        total += getattr(device, f"{kind}_bytes")
        bar += letter * (min(_BAR_WIDTH, round(total * scale)) - len(bar))
    return bar.ljust(_BAR_WIDTH, ".")


def _model(plan: Plan) -> str:
    text = f"{plan.trainable_parameters:,} of {plan.parameters:,} parameters train, in {plan.precision}"
    if plan.reached_share < 1:
        text += f"; the adapted weights are {plan.reached_share:.0%} of the model"
    return text


def _layers(plan: Plan) -> str:
    parts = []
    main = main_attention(plan.kernels)
    if main.layers or not plan.kernels:
        parts.append(f"{main.name} attention")
    for kernel in plan.kernels:
        if kernel.operation == ATTENTION and kernel.name != main.name:
            parts.append(f"{kernel.name} attention in {counted(len(kernel.layers), 'layer')}")
    if plan.compile:
        parts.append("compiled layers")
    parts.append(f"{counted(plan.recompute, 'layer')} checkpointed")
    for key in plan.optimizations:
        if plan.recompute or key not in _NEED_CHECKPOINTING:
            parts.append(_OPTIMIZATION_WORDS.get(key, key))
    parts.append(f"offload={plan.offload}")
    return ", ".join(parts)


def _other_kernels(plan: Plan) -> str:
    """List which kernel runs each operation other than attention, in the form "<operations> by <kernel>; ..."."""
    by_kernel: dict[str, list[str]] = {}
    for kernel in plan.kernels:
        if kernel.operation != ATTENTION:
            by_kernel.setdefault(kernel.name, []).append(kernel.operation)
    return "; ".join(f"{', '.join(operations)} by {name}" for name, operations in by_kernel.items())


def _images(images: ImagePlan) -> str:
    sizes = f"up to {images.largest_tokens:,} tokens each, and {images.mean_tokens:,.0f} on average"
    return f"{sizes}; {images.token_share:.0%} of all tokens"


def _tower(images: ImagePlan) -> str:
    trained = f"{images.tower_trainable_parameters:,} of {images.tower_parameters:,} parameters train"
    if images.vision == "frozen":
        trained = f"{images.tower_parameters:,} parameters"
    weights = f"{format_bytes(images.tower_weights_bytes)} of weights, not sharded"
    activations = f"{format_bytes(images.tower_activations_bytes)} for the largest image"
    return f"method.vision={images.vision}, {trained}; {weights}, and {activations}"


def _teacher_rows(teacher: TeacherPlan) -> list[tuple[str, str]]:
    plan = teacher.plan
    if not plan:
        return [("Teacher", f"{teacher.name} does not run, since its states are all in {teacher.store}")]
    device = plan.tightest
    memory = f"{format_bytes(device.needed_bytes)} of {format_bytes(device.capacity_bytes)} on the fullest device"
    offload = "" if plan.offload == "none" else f", offload={plan.offload} with {_host(plan)}"
    work = f"it stores {format_bytes(teacher.state_bytes)} for each target, in {teacher.store}"
    if teacher.targets:
        work = f"about {format_seconds(teacher.seconds)} for {counted(teacher.targets, 'target')}; {work}"
    return [
        ("Teacher", f"{teacher.name}, of {plan.parameters:,} parameters, runs first and is then freed"),
        ("", describe_layout(plan)),
        ("", f"{memory}{offload}; about {format_estimate(plan.tokens_per_second)} tokens a second"),
        ("", work),
    ]


def _batch(plan: Plan) -> str:
    step = f"{counted(plan.batch_size, 'sequence')} per step"
    micro_batches = f"{plan.layout.data} data-parallel × {counted(plan.micro_batches, 'micro-batch')}"
    size = counted(plan.micro_batch_size, "sequence")
    if plan.group_size:
        replies = f"{counted(plan.batch_size, 'prompt')} × {plan.group_size} replies per step"
        text = f"{replies}, in {micro_batches} with room for {plan.micro_batch_size:,} at full length"
    elif plan.layout.data * plan.micro_batches * plan.micro_batch_size == plan.batch_size:
        text = f"{step} = {micro_batches} × {size}"
    else:
        text = f"{step} in {micro_batches} × up to {size}"
    if gathered := {"weights": "weights", "all": "weights and gradients"}.get(plan.keep_gathered):
        text += f"; {gathered} stay gathered through a step"
    return text


def _context(plan: Plan) -> str:
    if plan.group_size:
        text = f"a prompt and its reply have up to {plan.longest_row:,} tokens"
        longest = "the most that would fit is"
    elif OBJECTIVES[plan.objective].needs.examples.group_size == 1:
        text = f"sequences of up to {plan.longest_row:,} tokens"
        longest = "the longest that would fit is"
    else:
        text = f"sequences of pairs, of up to {plan.longest_row:,} tokens"
        longest = "the longest prompt and reply that would fit have"
    return text if plan.max_context is None else f"{text}; {longest} {plan.max_context:,}"


def _time(plan: Plan) -> str:
    text = f"about {format_seconds(plan.step_seconds)} a step"
    if plan.group_size:
        text += " besides sampling"
    if plan.steps and plan.total_seconds:
        text += f", {format_seconds(plan.total_seconds)} for {counted(plan.steps, 'step')}"
        if plan.reference_seconds:
            text += f", {format_seconds(plan.reference_seconds)} of it for the reference"
    return f"{text} (an estimate)"


def _time_outside_steps(plan: Plan) -> str:
    text = f"of that, {format_seconds(plan.loading_seconds)} to load"
    if plan.saving_seconds:
        text += f" and {format_seconds(plan.saving_seconds)} to save"
    return f"{text} (modelled)"


def _cost(plan: Plan, price: float | None) -> str:
    """Describe the device time and the money that the job takes. The text is empty if neither is known."""
    unit = "GPU-hour" if plan.device_type == "cuda" else "rank-hour"
    if price is None:
        is_worth_showing = plan.device_type == "cuda"
        return f"{format_estimate(plan.gpu_hours)} {unit}s" if plan.gpu_hours and is_worth_showing else ""
    at_price = f"at {price:g} a {unit}"
    if plan.gpu_hours:
        return f"{format_estimate(plan.gpu_hours)} {unit}s, which cost {format_cost(plan.gpu_hours * price)} {at_price}"
    rate = format_cost(cost_per_million_tokens(plan, price))
    return f"{rate} for a million tokens, {at_price}. For a total, give the data or its size: --tokens 200M"


def cost_per_million_tokens(plan: Plan, price: float) -> float:
    """Return the cost of the steps that train on a million tokens, without loading and saving."""
    return 1e6 / plan.tokens_per_second / 3600 * len(plan.devices) * price


def _host(plan: Plan) -> str:
    text = f"{format_bytes(plan.host_bytes)} per node"
    return f"{text}, of {format_bytes(plan.host_capacity_bytes)}" if plan.host_capacity_bytes else text
