"""A plan, for reading."""

import itertools
import textwrap
from dataclasses import replace

from launcher.parallel.plans import ATTENTION, DevicePlan, Plan, main_attention
from launcher.utils.units import counted, format_bytes, format_seconds, number_ranges

_BAR_WIDTH = 40
_SAVINGS = {"keep_attention": "attention kept", "pair_layers": "in pairs", "tile": "in tiles"}
_KINDS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "overhead": "+"}


def describe_plan(plan: Plan) -> str:
    lines = [f"Plan: {describe_layout(plan)}", *_memory(plan), *(f"  {label:<9}{text}" for label, text in _facts(plan))]
    for index, other in enumerate(plan.alternatives):
        lines.append(f"  {'' if index else 'Not used':<9}{' '.join(other.overrides)}: {other.reason}")
    return "\n".join([*lines, *(f"  {note}" for note in plan.notes)])


def describe_layout(plan: Plan) -> str:
    layout = plan.layout
    weights = f"sharded {layout.shard} ways" if layout.shard > 1 else "whole on each" if layout.devices > 1 else "whole"
    if layout.pipeline > 1:
        weights = (
            f"in stages of {', '.join(str(len(plan.layers_of(stage))) for stage in range(layout.pipeline))} layers"
        )
    split = f", each sequence split {layout.context} ways" if layout.context > 1 else ""
    split += f", experts spread over {layout.expert}" if layout.expert > 1 else ""
    names = itertools.groupby(sorted(device.name for device in plan.devices))
    devices = ", ".join(f"{len(list(same))} × {name}" for name, same in names)
    return f"strategy={plan.strategy} on {devices}; weights {weights}{split}"


def _memory(plan: Plan) -> list[str]:
    """Draw a bar for each group of devices that are alike."""
    noun, stages = "GPU" if plan.device_type == "cuda" else "Rank", plan.layout.pipeline
    devices = list(plan.devices)
    if 1 < stages < len(devices):  # Of each stage's replicas, the one with the least memory.
        noun = "Stage"
        devices = [min(devices[stage::stages], key=lambda one: one.capacity_bytes) for stage in range(stages)]
    groups: dict[DevicePlan, list[int]] = {}
    for number, device in enumerate(devices):
        groups.setdefault(replace(device, rank=0), []).append(number)
    labels = [
        f"{noun} {textwrap.shorten(number_ranges(numbers), 24, placeholder=' ...')}" for numbers in groups.values()
    ]
    width = max(map(len, labels))
    lines = [
        f"  {label:<{width}} [{_bar(device)}] {format_bytes(device.needed_bytes)} of "
        f"{format_bytes(device.capacity_bytes)}"
        for label, device in zip(labels, groups, strict=True)
    ]
    sizes = {kind: getattr(plan.tightest, f"{kind}_bytes") for kind in _KINDS}
    legend = ", ".join(f"{_KINDS[kind]} {kind} {format_bytes(size)}" for kind, size in sizes.items() if size)
    return [*lines, f"  {'Fullest' if len(groups) > 1 else 'Each':<9}{legend}"]


def _bar(device: DevicePlan) -> str:
    scale = _BAR_WIDTH / max(device.capacity_bytes, device.needed_bytes, 1)
    bar, total = "", 0
    for kind, letter in _KINDS.items():
        total += getattr(device, f"{kind}_bytes")
        bar += letter * (min(_BAR_WIDTH, round(total * scale)) - len(bar))
    return bar.ljust(_BAR_WIDTH, ".")


def _kernels(plan: Plan) -> list[str]:
    main = main_attention(plan.kernels)
    described = [f"{plan.attention} attention"] if main.layers or not plan.kernels else []
    for one in plan.kernels:
        if one.operation == ATTENTION and one.name != main.name:
            described.append(f"{one.name} attention in {counted(len(one.layers), 'layer')}")
    return described


def _other_kernels(plan: Plan) -> str:
    by_kernel: dict[str, list[str]] = {}
    for one in plan.kernels:
        if one.operation != ATTENTION:
            by_kernel.setdefault(one.name, []).append(one.operation)
    return "; ".join(f"{', '.join(operations)} by {kernel}" for kernel, operations in by_kernel.items())


def _facts(plan: Plan) -> list[tuple[str, str]]:
    layout = plan.layout
    slots = layout.data * plan.micro_batches * plan.micro_batch_size
    sign, bound = ("=", "") if slots == plan.batch_size else ("in", "up to ")
    batch = f"{counted(plan.batch_size, 'sequence')} per step {sign} {layout.data} data-parallel"
    batch += f" × {counted(plan.micro_batches, 'micro-batch')} × {bound}{counted(plan.micro_batch_size, 'sequence')}"
    context = f"sequences of up to {plan.longest_row:,} tokens; the longest that would fit is {plan.max_context:,}"
    if plan.objective != "sft":
        fitting = f"the longest prompt and reply that would fit have {plan.max_context:,}"
        context = f"sequences of pairs, of up to {plan.longest_row:,} tokens; {fitting}"
    time = f"about {format_seconds(plan.step_seconds)} a step"
    if plan.steps and plan.total_seconds:
        time += f", {format_seconds(plan.total_seconds)} for {counted(plan.steps, 'step')}"
        time += f", {format_seconds(plan.reference_seconds)} of it for the reference" if plan.reference_seconds else ""
    host = f"{format_bytes(plan.host_bytes)} per node"
    host += f", of {format_bytes(plan.host_capacity_bytes)}" if plan.host_capacity_bytes else ""
    optimizations = [
        key for key in plan.optimizations if plan.recompute or key not in ("keep_attention", "pair_layers")
    ]
    memory = [f"{counted(plan.recompute, 'layer')} checkpointed", *(_SAVINGS.get(key, key) for key in optimizations)]
    compiled, kernels = ["compiled layers"] if plan.compile else [], _other_kernels(plan)
    whole = {"weights": "weights", "all": "weights and gradients"}.get(plan.keep_gathered)
    batch += f"; {whole} stay gathered through a step" if whole else ""
    reach = f"; the adapted weights are {plan.reached_share:.0%} of the model" if plan.reached_share < 1 else ""
    return [
        ("Model", f"{plan.trainable_parameters:,} of {plan.parameters:,} parameters train, in {plan.precision}{reach}"),
        ("Layers", ", ".join([*_kernels(plan), *compiled, *memory, f"offload={plan.offload}"])),
        *([("Kernels", kernels)] if kernels else []),
        ("Batch", batch),
        ("Context", context),
        ("Time", f"{time} (an estimate)"),
        ("Host", host),
        *(("Disk", f"{format_bytes(use.bytes)} for {use.what}, in {use.path}") for use in plan.disk),
    ]
