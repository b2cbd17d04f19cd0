"""What the planner asks of an engine besides its memory: its layouts, its refusals and its traffic."""

from typing import ClassVar

from launcher.errors import Refusal
from launcher.hardware.devices import Hardware
from launcher.model.spec import ModelSpec
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice, Plan
from launcher.planning.costs.parameter_counts import ParameterCounts
from launcher.recipe.schema import Recipe, StrategySection

OFFLOADS = ("none", "activations", "optimizer", "all")


class EngineRules:
    """The answers of an engine that keeps a whole model on each device. Others override some."""

    offloads: tuple[str, ...] = OFFLOADS[:2]
    # The keys of the savings that it cannot run, each with words to follow `train.<key>=true`.
    refused_optimizations: ClassVar[dict[str, str]] = {}
    copies_the_model = False
    spreads_experts = False

    def layouts(self, settings: StrategySection, hardware: Hardware, contexts: list[int]) -> list[Layout]:
        """List the layouts to try, given the degrees of context parallelism that the recipe allows."""
        count, shards = len(hardware.devices), self.shard_degrees(settings, hardware)
        return [Layout(count // context, context, shard=shard) for context in contexts for shard in shards]

    def shard_degrees(self, settings: StrategySection, hardware: Hardware) -> list[int]:
        return [1]

    def obstacle(self, layout: Layout, hardware: Hardware) -> Refusal | None:
        return None

    def keep_gathered(self, asked: tuple[str, ...], layout: Layout) -> tuple[str, ...]:
        """List the values of `keep_gathered` to try, of those that the recipe allows."""
        return ("none",)

    def weight_transfers(self, choice: Choice, is_first: bool, is_last: bool) -> tuple[int, int]:
        """Count how often a micro-batch gathers the weights, and reduces their gradients, within a shard group."""
        return 0, 0

    def replica_sums(self, choice: Choice, micro_batches: int) -> int:
        """Count how often a step sums the gradients among the ranks that hold the same weights."""
        return 1

    def complete(self, plan: Plan, recipe: Recipe, spec: ModelSpec, counts: ParameterCounts) -> Plan:
        """Fill in the plan's fields that are this engine's own."""
        return plan

    # The rest is asked only of an engine that the recipe names.

    def check(self, recipe: Recipe, hardware: Hardware) -> None:
        """Raise an error if the engine cannot run this recipe on any layout."""

    def check_precision(self, recipe: Recipe) -> None:
        """Raise a refusal if the engine cannot train in the recipe's precision."""

    def automatic_offloads(self, recipe: Recipe, has_room_on_host: bool) -> tuple[str, ...]:
        """List what `strategy.offload=auto` tries, the least first."""
        return OFFLOADS if has_room_on_host else OFFLOADS[:1]
