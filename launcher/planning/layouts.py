"""Listing the parallel layouts that a recipe allows on given devices, before memory is taken into account."""

import math
from collections.abc import Iterator
from dataclasses import replace

from launcher.errors import BadInput, Refusal
from launcher.hardware.devices import Hardware
from launcher.model.device_map import shared_layers
from launcher.model.traits import Traits
from launcher.parallel.mesh import Layout, divisors
from launcher.parallel.plans import CONTEXT_STRATEGIES, engine_of
from launcher.planning.engines import rules_for
from launcher.recipe.schema import StrategySection
from launcher.utils.units import counted

# The strategies that `strategy=auto` tries; an earlier strategy wins a tie. ZeRO-3 is left out, because it does what
# FSDP does and needs DeepSpeed installed.
_AUTOMATIC = ("ddp", "fsdp", "pipeline", "ring", "ulysses")


def allowed_layouts(
    settings: StrategySection, traits: Traits, hardware: Hardware, sequences: int, experts: set[int]
) -> tuple[list[tuple[str, Layout]], dict[str, Refusal]]:
    """Return the allowed (strategy, layout) pairs, and a `Refusal` error for each strategy that has no allowed layout.

    `sequences` is the number of sequences in a step. `experts` has the expert counts, such as {64}, of the layers whose
    experts can be divided among ranks.
    """
    allowed = []
    refused: dict[str, Refusal] = {}
    for strategy, layout in _candidates(settings, traits, hardware, experts):
        obstacles = (
            _obstacle(strategy, layout, traits, hardware, sequences),
            _expert_obstacle(layout, experts, hardware),
        )
        refusals = [refusal for refusal in obstacles if refusal]
        if refusals:
            refused.setdefault(strategy, min(refusals, key=Refusal.precedence))
        else:
            allowed.append((strategy, layout))
    usable = {strategy for strategy, _ in allowed}
    return allowed, {strategy: refusal for strategy, refusal in refused.items() if strategy not in usable}


def _candidates(
    settings: StrategySection, traits: Traits, hardware: Hardware, experts: set[int]
) -> Iterator[tuple[str, Layout]]:
    """Yield every (strategy, layout) pair that the settings ask for, whether or not it can run."""
    is_auto = settings.name == "auto"
    strategies = _AUTOMATIC if is_auto else (settings.name,)
    for strategy in strategies:
        rules = rules_for(strategy)
        if settings.expert_parallel not in ("auto", 1) and not rules.supports_expert_parallel:
            continue
        if settings.offload not in ("auto", *rules.offloads):
            if is_auto:
                continue
            raise BadInput(f"strategy={strategy} takes only strategy.offload={'|'.join(rules.offloads)}.")
        context_sizes = _context_parallel_sizes(strategy, settings, traits, len(hardware.devices))
        if is_auto and engine_of(strategy) == "fsdp":
            # The "fsdp", "ring" and "ulysses" strategies all run on FSDP. To avoid trying a layout twice, give layouts
            # with context parallelism only to "ring" and "ulysses", and the others only to "fsdp".
            context_sizes = [size for size in context_sizes if (size > 1) == (strategy in CONTEXT_STRATEGIES)]
        for layout in rules.layouts(settings, hardware, context_sizes):
            if not rules.supports_expert_parallel:
                yield strategy, layout
                continue
            for size in _expert_parallel_sizes(settings, layout, hardware, experts):
                yield strategy, replace(layout, expert=size)


def _context_parallel_sizes(strategy: str, settings: StrategySection, traits: Traits, device_count: int) -> list[int]:
    if settings.context_parallel != "auto":
        return [settings.context_parallel]
    if settings.name == "auto":
        return divisors(device_count)
    if strategy == "ulysses":
        # Use the largest context-parallel size that divides both the device count and the number of attention heads. If
        # no size above 1 does, Ulysses cannot run. Then return the device count anyway, so that `_obstacle` rejects
        # that size and tells the user why.
        largest = math.gcd(device_count, *(site.heads for site in traits.attention.values()))
        return [largest if largest > 1 else device_count]
    return [device_count if strategy == "ring" else 1]


def _expert_parallel_sizes(
    settings: StrategySection, layout: Layout, hardware: Hardware, experts: set[int]
) -> list[int]:
    """List the expert-parallel sizes to try: 1, the largest valid size within one node, and the largest valid size.

    A size is valid if it divides `layout.shard` and every expert count in `experts`.

    On 4 nodes of 8 GPUs, these could be 1, 8 and 32. A size in between, such as 16, is not tried, because both the
    tokens' all-to-alls and the experts' all-gathers would then cross the network.
    """
    if settings.expert_parallel != "auto":
        return [settings.expert_parallel]
    largest = math.gcd(layout.shard, *experts) if experts else 1
    return sorted({1, math.gcd(largest, hardware.per_node), largest})


def _expert_obstacle(layout: Layout, experts: set[int], hardware: Hardware) -> Refusal | None:
    """Return a `Refusal` that says why the layout's expert-parallel size cannot be used, or None if it can."""
    count = len(hardware.devices)
    asked = f"strategy.expert_parallel={layout.expert}"
    if layout.expert == 1:
        return None
    if not experts:
        return Refusal("unsupported", f"{asked} needs fused experts that divide, and this model has none.")
    choices = f"Use strategy.expert_parallel={'|'.join(map(str, divisors(math.gcd(layout.shard, *experts))))}."
    if layout.expert > count:
        return Refusal("devices", f"{asked} needs {layout.expert} {hardware.noun}s, and there are {count}. {choices}")
    if uneven := [number for number in experts if number % layout.expert]:
        return Refusal("unsupported", f"{asked} does not divide a layer's {uneven[0]} experts. {choices}")
    if layout.shard % layout.expert:
        sharing = f"the {layout.shard} {hardware.noun}s that share the weights"
        return Refusal("idle-gpu", f"{asked} does not divide {sharing}. {choices}")
    return None


def _obstacle(strategy: str, layout: Layout, traits: Traits, hardware: Hardware, sequences: int) -> Refusal | None:
    """Return a `Refusal` that says why `layout` cannot be used, or None if it can.

    The checks run in the order of `Refusal.precedence`, so the most basic problem is the one reported.
    """
    count = len(hardware.devices)
    noun = hardware.noun
    groups = {"context_parallel": layout.context, "stages": layout.pipeline, "shard": layout.shard}
    for key, size in groups.items():
        if size > count:
            return Refusal("devices", f"strategy.{key}={size} needs {size} {noun}s, and there are {count}.")
    if layout.context > 1 and traits.cannot_split:
        return Refusal("unsupported", f"this model's sequences cannot be split exactly, because {traits.cannot_split}.")
    if layout.pipeline > 1 and traits.cannot_stage:
        return Refusal("unsupported", f"this model cannot be cut into stages, because {traits.cannot_stage}.")
    if engine_of(strategy) == "fsdp" and traits.flow.shares_weights:
        return Refusal("unsupported", "this model's layers share weights, which FSDP would hold in two layers' shards.")
    if not traits.flow.can_begin_stage(layout.pipeline - 1):
        return Refusal(
            "unsupported", f"{shared_layers(traits.flow)}, which leaves too few for {layout.pipeline} stages."
        )
    for site in traits.attention.values():
        if strategy == "ulysses" and site.heads % layout.context:
            message = f"{site.heads} heads do not divide among {layout.context} ranks; strategy=ring has no such limit."
            return Refusal("unsupported", message)
    for key, size in groups.items():
        if count % size:
            choices = "|".join(map(str, divisors(count)))
            problem = f"groups of {size} would leave {count % size} of the {count} {noun}s idle"
            return Refusal("idle-gpu", f"{problem}. Use strategy.{key}={choices}.")
    if layout.pipeline > len(traits.layers):
        message = f"{len(traits.layers)} layers cannot fill {layout.pipeline} stages, so some {noun}s would idle."
        return Refusal("idle-gpu", message)
    if sequences < layout.data * layout.pipeline:
        takers = counted(layout.data * layout.pipeline, "stage" if layout.pipeline > 1 else "data-parallel rank")
        cause = "train.batch_size, or all that the data has"
        has = f"{counted(sequences, 'sequence')} ({cause})"
        return Refusal("idle-gpu", f"a step has {has} for {takers}, so some {noun}s would idle.")
    return rules_for(strategy).obstacle(layout, hardware)


def layout_overrides(strategy: str, layout: Layout) -> tuple[str, ...]:
    """List the command-line overrides that select `layout`, omitting values that are the default for `strategy`."""
    usual_context = layout.devices if strategy in CONTEXT_STRATEGIES else 1
    overrides = [f"strategy={strategy}"]
    if layout.context != usual_context:
        overrides.append(f"strategy.context_parallel={layout.context}")
    if 1 < layout.pipeline < layout.devices:
        overrides.append(f"strategy.stages={layout.pipeline}")
    if 1 < layout.shard < layout.devices:
        overrides.append(f"strategy.shard={layout.shard}")
    if layout.expert > 1:
        overrides.append(f"strategy.expert_parallel={layout.expert}")
    return tuple(overrides)
