"""The fastest way to run each allowed layout within the devices' memory."""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cache

from launcher.hardware.devices import Hardware
from launcher.layout import Choice, Layout, engine_of
from launcher.planning.costs import Costs
from launcher.planning.device_map import balance, fill
from launcher.planning.memory import Load, Need, StageMemory
from launcher.planning.timing import StepTime
from launcher.planning.workload import Workload
from launcher.recipe.schema import MAX_LENGTH_LIMIT, Recipe

# Memory is traded for speed only up to this share of a device, so that a prediction a little low does no harm.
COMFORTABLE = 0.92
_WORTH_MORE_MEMORY = 0.99
_WORTH_A_WHOLE_COPY = 0.95
# An allowance for each rank's Python, libraries and CUDA's own host memory.
_PROCESS_BYTES = {True: 3 * 2**30, False: 2**29}


@dataclass(frozen=True)
class Option:
    """A choice and what it needs, by stage. `seconds` is infinite if it does not fit."""

    choice: Choice
    needs: tuple[Need, ...]
    host_bytes: int
    # The largest share of any device's memory, and the share of the host's.
    fullness: float
    host_fullness: float
    seconds: float = math.inf

    @property
    def fits(self) -> bool:
        return self.fullness <= 1 and self.host_fullness <= 1


@dataclass(frozen=True)
class Freedom:
    """What the recipe leaves to the search."""

    offloads: tuple[str, ...]
    micro_batch_size: int | None
    recompute: int | None
    cuts: tuple[int, ...] | None
    # The values to try, the plainer first.
    keep_attention: tuple[bool, ...]
    tile: tuple[bool, ...]
    pair_layers: tuple[bool, ...]
    keep_gathered: tuple[str, ...]


class Search:
    def __init__(self, recipe: Recipe, costs: Costs, hardware: Hardware, workload: Workload, freedom: Freedom) -> None:
        self.costs, self.hardware, self.workload = costs, hardware, workload
        self._recipe, self.freedom = recipe, freedom
        self._layers = costs.traits.layers
        self.rows = min(recipe.train.batch_size, workload.rows or recipe.train.batch_size)
        self._need = cache(self._stage_need)
        self._capacities = cache(self._stage_capacities)

    def best(self, strategy: str, layout: Layout) -> Option:
        """The fastest that fits, with no more tiling, offload and pairing than it takes; or else the nearest miss."""
        misses: list[Option] = []
        for choice in self._lean_choices(strategy, layout):
            if any(miss.choice.offload == choice.offload and self._is_beyond_savings(miss) for miss in misses):
                continue
            leanest = self._leanest(choice)
            if leanest.fits:
                return self._with_less_traffic(leanest, self._fastest(leanest))
            misses.append(leanest)
        return min(misses, key=lambda option: max(option.fullness, option.host_fullness))

    def again(self, choice: Choice) -> Option | None:
        """An earlier choice, if the recipe leaves room for it and it still fits."""
        freedom = self.freedom
        is_allowed = (
            choice.offload in freedom.offloads
            and freedom.micro_batch_size in (None, choice.micro_batch_size)
            and freedom.recompute in (None, choice.recompute)
            and freedom.cuts in (None, choice.cuts)
            and choice.keep_attention in freedom.keep_attention
            and choice.tile in freedom.tile
            and choice.pair_layers in freedom.pair_layers
            and choice.keep_gathered in self._gathering(choice.strategy, choice.layout)
        )
        return self.timed(option) if is_allowed and (option := self._option(choice)).fits else None

    def can_fit(self, strategy: str, layout: Layout) -> bool:
        return any(map(self._fitted, reversed(self._lean_choices(strategy, layout))))

    def longest_row(self, layouts: list[tuple[str, Layout]]) -> int:
        """That fits under any of these layouts."""
        longest, most = 0, self.costs.traits.position_limit or MAX_LENGTH_LIMIT
        for strategy, layout in sorted(layouts, key=lambda pair: (-pair[1].context, -pair[1].shard)):

            def fits(length: int, strategy: str = strategy, layout: Layout = layout) -> bool:
                workload = Workload.of_length(length, self.workload.rows)
                search = Search(self._recipe, self.costs, self.hardware, workload, self.freedom)
                return search.can_fit(strategy, layout)

            if longest < most and fits(max(2, longest + 1)):
                lengths = range(max(2, longest + 1), most + 1)
                longest = lengths[bisect.bisect(lengths, False, key=lambda length: not fits(length)) - 1]
        return longest

    def _leanest(self, choice: Choice) -> Option:
        if fitting := self._fitted(choice):
            return fitting
        if choice.layout.pipeline > 1 and not self.freedom.cuts:
            choice = replace(choice, cuts=balance(choice.cuts, lambda stage, held: self._fullness(choice, stage, held)))
        return self._option(choice)

    def timed(self, option: Option) -> Option:
        return replace(option, seconds=self._timer(option.choice).step_seconds())

    def passes(self, choice: Choice) -> int:
        return choice.layout.passes(self.rows, choice.micro_batch_size)

    def tokens_per_rank(self, choice: Choice) -> int:
        """The most tokens that one rank holds of a micro-batch."""
        if not self.costs.traits.attention:  # A document at a time.
            return self.workload.longest_document
        return math.ceil(self.workload.most_tokens(self._rows_per_micro_batch(choice)) / choice.layout.context)

    def _rows_per_micro_batch(self, choice: Choice) -> int:
        micro_batches = choice.layout.data * self.passes(choice)
        return min(choice.micro_batch_size, self.rows - min(self.rows, micro_batches) + 1)

    def _lean_choices(self, strategy: str, layout: Layout) -> list[Choice]:
        """The least memory of each kind of offload, without tiles and with them; and last, with layers in pairs."""
        freedom, stages, is_sharded = self.freedom, layout.pipeline, strategy not in ("ddp", "pipeline")
        cuts = freedom.cuts or tuple(stage * self._layers // stages for stage in range(stages + 1))
        recompute, size = (
            self._layers if freedom.recompute is None else freedom.recompute,
            freedom.micro_batch_size or 1,
        )
        plain = Choice(strategy, layout, "none", size, recompute, cuts, freedom.keep_attention[0])
        plain = replace(plain, keep_gathered=self._gathering(strategy, layout)[0])
        return [
            replace(plain, offload=offload, tile=tile, pair_layers=pairs)
            for pairs in freedom.pair_layers
            for offload in freedom.offloads
            if (is_sharded or offload in ("none", "activations")) and not (pairs and offload in ("activations", "all"))
            for tile in (freedom.tile[-1:] if pairs and len(freedom.pair_layers) > 1 else freedom.tile)
        ]

    def _gathering(self, strategy: str, layout: Layout) -> tuple[str, ...]:
        allowed = self.freedom.keep_gathered
        return ("none",) if engine_of(strategy) != "fsdp" else allowed if layout.shard > 1 else allowed[:1]

    def _is_beyond_savings(self, miss: Option) -> bool:
        """Whether the weights and their state alone are too much for the devices, however they are cut into stages."""
        held = sum(need.weights + need.gradients + need.optimizer for need in miss.needs)
        return held > sum(self._capacities(miss.choice.layout.pipeline))

    def _with_less_traffic(self, leanest: Option, fastest: Option) -> Option:
        """Where a step takes several passes, weights and gradients may stay whole between them."""
        best, choice = fastest, leanest.choice
        if self.passes(fastest.choice) == 1 or choice.offload != "none" or choice.tile or choice.pair_layers:
            return best
        for kept in self._gathering(choice.strategy, choice.layout)[1:]:
            keeping = self._fitted(replace(choice, keep_gathered=kept), COMFORTABLE)
            if keeping and (option := self._fastest(keeping)).seconds < _WORTH_A_WHOLE_COPY * best.seconds:
                best = option
        return best

    def _fitted(self, choice: Choice, limit: float = 1) -> Option | None:
        """The choice, with its cuts moved if that makes it fit."""
        stages = choice.layout.pipeline
        if stages > 1 and not self.freedom.cuts:
            cuts = fill(self._layers, stages, lambda stage, held: self._fullness(choice, stage, held) <= limit)
            if cuts is None:
                return None
            choice = replace(choice, cuts=cuts)
        option = self._option(choice)
        return option if option.fits and option.fullness <= limit else None

    def _fastest(self, leanest: Option) -> Option:
        layout = leanest.choice.layout
        best: Option | None = None
        most = math.ceil(self.rows / layout.data / layout.pipeline)
        # For each number of passes worth trying, the smallest micro-batch that gives it.
        sizes = sorted(
            {
                math.ceil(most / math.ceil(most / size))
                for size in [2**power for power in range(most.bit_length())] + [most]
            }
        )
        for size in [self.freedom.micro_batch_size] if self.freedom.micro_batch_size else sizes:
            option = self._fitted(replace(leanest.choice, micro_batch_size=size), COMFORTABLE)
            if option is None:
                break
            option = self._quickened(option)
            if option.choice.recompute and len(self.freedom.keep_attention) > 1:
                keeping = self._fitted(replace(leanest.choice, micro_batch_size=size, keep_attention=True), COMFORTABLE)
                option = min([option, *([self._quickened(keeping)] if keeping else [])], key=lambda one: one.seconds)
            if best is None or option.seconds < _WORTH_MORE_MEMORY * best.seconds:
                best = option
            elif option.choice.recompute > best.choice.recompute:
                break  # A still larger one would only recompute more.
        return best or self.timed(self._balanced(leanest))

    def _quickened(self, option: Option) -> Option:
        if self.freedom.recompute is None and option.choice.offload not in ("activations", "all"):
            option = self._with_least_recomputation(option)
        return self.timed(self._balanced(option))

    def _with_least_recomputation(self, option: Option) -> Option:
        if none := self._fitted(replace(option.choice, recompute=0), COMFORTABLE):
            return none
        choice = self._balanced(option).choice

        def recomputing(layers: int) -> Option:
            return self._option(replace(choice, recompute=layers))

        return recomputing(
            bisect.bisect(range(self._layers), False, key=lambda layers: recomputing(layers).fullness <= COMFORTABLE)
        )

    def _balanced(self, option: Option) -> Option:
        choice = option.choice
        if choice.layout.pipeline == 1 or self.freedom.cuts:
            return option
        timer, limit = self._timer(choice), max(COMFORTABLE, option.fullness)

        def cost(stage: int, held: range) -> float:
            return timer.stage_seconds(stage, held) if self._fullness(choice, stage, held) <= limit else math.inf

        balanced = self._option(replace(choice, cuts=balance(choice.cuts, cost)))
        return balanced if balanced.fits else option

    def _timer(self, choice: Choice) -> StepTime:
        return StepTime(self.costs, self.hardware, self.workload, self.rows, choice)

    def _stage_capacities(self, stages: int) -> list[int]:
        return [
            max(1, min(device.memory_bytes for device in self.hardware.devices[stage::stages]))
            for stage in range(stages)
        ]

    def _fullness(self, choice: Choice, stage: int, layers: range) -> float:
        return (
            self._need(replace(choice, cuts=()), stage, layers).total / self._capacities(choice.layout.pipeline)[stage]
        )

    def _stage_need(self, choice: Choice, stage: int, layers: range) -> Need:
        passes = self.passes(choice) if self.costs.traits.attention else max(2, self.passes(choice))
        documents = self._rows_per_micro_batch(choice) * self.workload.documents_per_row
        load = Load(self.tokens_per_rank(choice), documents, passes, self.workload.longest_document)
        return StageMemory(self.costs, choice, self._recipe.optimizer.name, stage, layers, load).need()

    def _option(self, choice: Choice) -> Option:
        hardware, stages = self.hardware, choice.layout.pipeline
        needs = tuple(self._need(replace(choice, cuts=()), stage, choice.layers_of(stage)) for stage in range(stages))
        fullness = max(need.total / capacity for need, capacity in zip(needs, self._capacities(stages), strict=True))
        # A rank reads one tensor at a time, and the first one collects a layer at a time to save.
        passing = 2 * self.costs.census.largest_bytes + 2 * self.costs.census.largest_quantized
        per_rank = [_PROCESS_BYTES[hardware.on_gpus] + passing + need.host for need in needs]
        host_bytes = max(
            sum(per_rank[rank % stages] for rank in range(first, first + hardware.per_node))
            for first in range(0, max(stages, hardware.per_node), hardware.per_node)
        )
        return Option(choice, needs, host_bytes, fullness, host_bytes / (hardware.host_bytes or math.inf))
