"""The layouts that a recipe allows on some devices, whatever their memory."""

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

# ZeRO-3 does what FSDP does and needs an extra, so it is used only when asked for. Earlier ones win ties.
_AUTOMATIC = ("ddp", "fsdp", "pipeline", "ring", "ulysses")


def allowed_layouts(
    settings: StrategySection, traits: Traits, hardware: Hardware, sequences: int, experts: set[int]
) -> tuple[list[tuple[str, Layout]], dict[str, Refusal]]:
    """List the layouts for steps of so many sequences, and why each strategy that has no layout has none.

    `experts` are the counts of a layer's experts that devices could divide among them.
    """
    allowed = []
    refused: dict[str, Refusal] = {}
    for strategy, layout in _candidates(settings, traits, hardware, experts):
        refusals = _obstacle(strategy, layout, traits, hardware, sequences), _expert_obstacle(layout, experts, hardware)
        if refusal := min(filter(None, refusals), key=Refusal.precedence, default=None):
            refused.setdefault(strategy, refusal)
        else:
            allowed.append((strategy, layout))
    return allowed, {strategy: why for strategy, why in refused.items() if strategy not in dict(allowed)}


def _candidates(
    settings: StrategySection, traits: Traits, hardware: Hardware, experts: set[int]
) -> Iterator[tuple[str, Layout]]:
    is_auto = settings.name == "auto"
    for strategy in _AUTOMATIC if is_auto else [settings.name]:
        rules, contexts = rules_for(strategy), _contexts(strategy, settings, traits, len(hardware.devices))
        if is_auto and engine_of(strategy) == "fsdp":  # Each of these layouts goes by one name.
            contexts = [context for context in contexts if (context > 1) == (strategy in CONTEXT_STRATEGIES)]
        if settings.expert_parallel not in ("auto", 1) and not rules.supports_expert_parallel:
            continue
        if settings.offload in ("auto", *rules.offloads):
            for layout in rules.layouts(settings, hardware, contexts):
                degrees = (
                    _expert_degrees(settings, layout, hardware, experts) if rules.supports_expert_parallel else [1]
                )
                yield from ((strategy, replace(layout, expert=degree)) for degree in degrees)
        elif not is_auto:
            raise BadInput(f"strategy={strategy} takes only strategy.offload={'|'.join(rules.offloads)}.")


def _contexts(strategy: str, settings: StrategySection, traits: Traits, count: int) -> list[int]:
    if settings.context_parallel != "auto":
        return [settings.context_parallel]
    if settings.name == "auto":
        return divisors(count)
    heads = math.gcd(count, *(site.heads for site in traits.attention.values()))
    return [{"ring": count, "ulysses": heads if heads > 1 else count}.get(strategy, 1)]


def _expert_degrees(settings: StrategySection, layout: Layout, hardware: Hardware, experts: set[int]) -> list[int]:
    """List none, the most whose tokens stay within a node, and the most of all. Those between send both ways."""
    if settings.expert_parallel != "auto":
        return [settings.expert_parallel]
    most = math.gcd(layout.shard, *experts) if experts else 1
    return sorted({1, math.gcd(most, hardware.per_node), most})


def _expert_obstacle(layout: Layout, experts: set[int], hardware: Hardware) -> Refusal | None:
    count, asked = len(hardware.devices), f"strategy.expert_parallel={layout.expert}"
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
    """Find why a layout cannot be used. Of several reasons, this gives the first in the order of refusal codes."""
    count, noun = len(hardware.devices), hardware.noun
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
    for site in traits.attention.values() if strategy == "ulysses" else []:
        if site.heads % layout.context:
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
    """List the overrides that ask for a layout, leaving out what `auto` gives under that strategy."""
    usual_context = layout.devices if strategy in CONTEXT_STRATEGIES else 1
    degrees = {"context_parallel": layout.context} if layout.context != usual_context else {}
    degrees |= {key: n for key, n in (("stages", layout.pipeline), ("shard", layout.shard)) if 1 < n < layout.devices}
    degrees |= {"expert_parallel": layout.expert} if layout.expert > 1 else {}
    return f"strategy={strategy}", *(f"strategy.{key}={n}" for key, n in degrees.items())
