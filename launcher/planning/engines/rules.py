"""The interface through which the planner gets an engine's layouts, restrictions, communication and memory model."""

from typing import ClassVar

from launcher.errors import Refusal
from launcher.hardware.devices import Hardware
from launcher.model.spec import ModelSpec
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice, Plan
from launcher.planning.costs.parameter_counts import ParameterCounts
from launcher.planning.engines.memory import EngineMemory
from launcher.recipe.schema import Recipe, StrategySection

# The values of `strategy.offload`, from the least offloaded to the most.
OFFLOADS = ("none", "activations", "optimizer", "all")


class EngineRules:
    """Tells the planner what a training engine, such as FSDP, supports and how much it communicates.

    The defaults suit an engine that keeps a whole model on each device, as DDP does.
    """

    # The engine's memory model.
    memory: type[EngineMemory]
    # The values of `strategy.offload` that the engine supports.
    offloads: tuple[str, ...] = ("none", "activations")
    # The memory optimizations that this engine cannot run, as {key: reason}. The user sees the reason in an error
    # message, directly after the text "train.<key>=true".
    refused_optimizations: ClassVar[dict[str, str]] = {}
    copies_the_model = False
    supports_expert_parallel = False

    def layouts(self, settings: StrategySection, hardware: Hardware, context_sizes: list[int]) -> list[Layout]:
        """List the layouts (combinations of parallelism sizes) that the planner should try.

        `context_sizes` holds the context-parallel sizes that the recipe allows.
        """
        device_count = len(hardware.devices)
        return [
            Layout(data=device_count // context_size, context=context_size, shard=shard_size)
            for context_size in context_sizes
            for shard_size in self.shard_sizes(settings, hardware)
        ]

    def shard_sizes(self, settings: StrategySection, hardware: Hardware) -> list[int]:
        """List the numbers of ranks over which to try sharding the weights."""
        return [1]

    def obstacle(self, layout: Layout, hardware: Hardware) -> Refusal | None:
        """Return a `Refusal` that says why this engine cannot use `layout`, or None if it can."""
        return None

    def keep_gathered(self, allowed: tuple[str, ...], layout: Layout) -> tuple[str, ...]:
        """List the values of `strategy.keep_gathered` to try, out of the `allowed` values.

        That key says what stays unsharded between a step's micro-batches: nothing, the weights, or the gradients too.
        """
        return ("none",)

    def weight_transfers(self, choice: Choice, is_first: bool, is_last: bool) -> tuple[int, int]:
        """Return how many times a micro-batch all-gathers the weights, and how often it reduce-scatters gradients.

        `is_first` and `is_last` say whether it is the first or the last micro-batch of its step.
        """
        return 0, 0

    def all_reduces_per_step(self, choice: Choice, micro_batches: int) -> int:
        """Count how often a step all-reduces the gradients among the ranks that hold the same weights."""
        return 1

    def complete(self, plan: Plan, recipe: Recipe, spec: ModelSpec, counts: ParameterCounts) -> Plan:
        """Fill in the plan's engine-specific fields, such as a pipeline's device map."""
        return plan

    # The methods below are called only if the recipe chooses a strategy, as in `strategy=fsdp`. Under `strategy=auto`,
    # no engine's override of them is called.

    def check(self, recipe: Recipe, hardware: Hardware) -> None:
        """Raise an error if the engine cannot run this recipe on any layout."""

    def check_precision(self, recipe: Recipe) -> None:
        """Raise `Refusal` if the engine cannot train in the recipe's precision."""

    def automatic_offloads(self, recipe: Recipe, has_room_on_host: bool) -> tuple[str, ...]:
        """List the values that `strategy.offload=auto` tries, from the least offloaded to the most."""
        return OFFLOADS if has_room_on_host else ("none",)
