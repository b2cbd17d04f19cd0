"""The fastest way to run each allowed layout within the devices' memory."""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cache

from launcher.model.memory import OPTIMIZATIONS_BY_KEY, optimizations_of
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice
from launcher.planning.constraints import Constraints, SearchSpace
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import StageLoad
from launcher.planning.engines import rules_for
from launcher.planning.engines.memory import MemoryNeed
from launcher.planning.pipeline_stages import balance, even_cuts, fill
from launcher.planning.timing import StepTime
from launcher.planning.workload import Workload
from launcher.recipe.schema import MAX_LENGTH_LIMIT

# Memory is traded for speed only up to this share of a device, so that a prediction a little low does no harm.
COMFORTABLE = 0.92
# A fuller choice has to be this much faster, and must still leave room for the 3% by which a prediction may be low.
TIGHTNESS_PENALTY, _TIGHTEST = 1.1, 0.97
# From so many tokens on a device, each further saving takes less memory than it adds.
_LONG = 2**15
_WORTH_MORE_MEMORY = 0.99
_WORTH_A_WHOLE_COPY = 0.95
# An allowance for each rank's Python, libraries and CUDA's own host memory.
_PROCESS_BYTES = {"gpu": 3 * 2**30, "cpu": 2**29}


@dataclass(frozen=True)
class Candidate:
    """A choice and what it needs, by stage. `seconds` is infinite if it does not fit."""

    choice: Choice
    needs: tuple[MemoryNeed, ...]
    host_bytes: int
    # The largest share of any device's memory, and the share of the host's.
    fullness: float
    host_fullness: float
    # The same as `fullness`, with all that the allocator would like to cache.
    fullness_with_cache: float
    seconds: float = math.inf

    @property
    def is_comfortable(self) -> bool:
        return self.fullness_with_cache <= COMFORTABLE

    @property
    def fits(self) -> bool:
        return self.fullness <= 1 and self.host_fullness <= 1


class Search:
    """Prices the choices that a search space allows, for one model, machine and workload."""

    def __init__(self, constraints: Constraints, profile: ModelProfile, space: SearchSpace, workload: Workload) -> None:
        self.constraints, self.profile, self.space, self.workload = constraints, profile, space, workload
        self.hardware, self._sequences = constraints.hardware, constraints.sequences_per_step
        self._layers, self._last_cut = len(profile.traits.layers), profile.traits.flow.last_cut
        self._need = cache(self._stage_need)
        self._capacities = cache(self._stage_capacities)

    def best(self, strategy: str, layout: Layout) -> Candidate:
        """Find a layout's fastest choice that fits, with no more savings than it takes, or else its nearest miss."""
        misses: list[Candidate] = []
        for choice in self._lean_choices(strategy, layout):
            if any(miss.choice.offload == choice.offload and self._is_model_state_too_large(miss) for miss in misses):
                continue
            leanest = self._leanest(choice)
            if leanest.fits:
                return self._with_less_traffic(leanest, self._fastest(leanest))
            misses.append(leanest)
        return min(misses, key=lambda candidate: max(candidate.fullness, candidate.host_fullness))

    def again(self, choice: Choice) -> Candidate | None:
        """Price an earlier choice, if the recipe leaves room for it and it still fits."""
        space = self.space
        is_allowed = (
            choice.offload in space.offloads
            and space.micro_batch_size in (None, choice.micro_batch_size)
            and space.recompute in (None, choice.recompute)
            and space.stage_boundaries in (None, choice.stage_boundaries)
            and all((key in choice.optimizations) in values for key, values in space.optimizations.items())
            and set(choice.optimizations) <= space.optimizations.keys()
            and choice.keep_gathered in rules_for(choice.strategy).keep_gathered(space.keep_gathered, choice.layout)
        )
        return self.timed(candidate) if is_allowed and (candidate := self._candidate(choice)).fits else None

    def can_fit(self, strategy: str, layout: Layout) -> bool:
        return any(map(self._fitted, reversed(self._lean_choices(strategy, layout))))

    def _fits_with_most_savings(self, strategy: str, layout: Layout) -> bool:
        """Try only the last choice with each offload. Any other would need a trace of its own."""
        by_offload = {choice.offload: choice for choice in self._lean_choices(strategy, layout)}
        return any(map(self._fitted, by_offload.values()))

    def longest_sequence(self, layouts: list[tuple[str, Layout]]) -> int:
        """Find the longest sequence that fits under any of these layouts."""
        longest, most = 0, self.profile.traits.position_limit or MAX_LENGTH_LIMIT
        ordered = sorted(layouts, key=lambda pair: (-pair[1].context, -pair[1].shard, -pair[1].expert))
        widest = ordered[0][1]
        for strategy, layout in ordered:
            # Once tokens are most of the memory, no layout beats those that divide tokens and weights the most ways.
            is_settled = widest.context == widest.shard == widest.devices and longest > _LONG * widest.context
            if is_settled and layout not in (widest, replace(widest, expert=1)):
                continue

            def fits(length: int, strategy: str = strategy, layout: Layout = layout) -> bool:
                workload = Workload.of_length(
                    length, self.workload.sequences, self.profile.objective.needs.examples.group_size
                )
                search = Search(self.constraints, self.profile, self.space, workload)
                is_long = length > _LONG * layout.context
                return (search._fits_with_most_savings if is_long else search.can_fit)(strategy, layout)

            if longest < most and fits(max(2, longest + 1)):
                lengths = range(max(2, longest + 1), most + 1)
                longest = lengths[bisect.bisect(lengths, False, key=lambda length: not fits(length)) - 1]
        return longest

    def _leanest(self, choice: Choice) -> Candidate:
        if fitting := self._fitted(choice):
            return fitting
        if choice.layout.pipeline > 1 and not self.space.stage_boundaries:
            choice = replace(
                choice,
                stage_boundaries=balance(
                    choice.stage_boundaries, lambda stage, held: self._fullness(choice, stage, held), self._last_cut
                ),
            )
        return self._candidate(choice)

    def timed(self, candidate: Candidate) -> Candidate:
        return replace(candidate, seconds=self.timer(candidate.choice).step_seconds())

    def micro_batches(self, choice: Choice) -> int:
        return choice.layout.micro_batches(self._sequences, choice.micro_batch_size)

    def tokens_per_rank(self, choice: Choice) -> int:
        """Give the most tokens that one rank holds of a micro-batch."""
        if self.profile.traits.cannot_pad:  # A document at a time.
            return self.workload.longest_document
        return math.ceil(self.workload.most_tokens(self._sequences_per_micro_batch(choice)) / choice.layout.context)

    def _sequences_per_micro_batch(self, choice: Choice) -> int:
        micro_batches = choice.layout.data * self.micro_batches(choice)
        return min(choice.micro_batch_size, self._sequences - min(self._sequences, micro_batches) + 1)

    def _lean_choices(self, strategy: str, layout: Layout) -> list[Choice]:
        """List the choices that need least memory, in the order to try them: each offload with ever more savings."""
        space, rules, stages = self.space, rules_for(strategy), layout.pipeline
        stage_boundaries = space.stage_boundaries or even_cuts(self._layers, stages, self._last_cut)
        recompute = self._layers if space.recompute is None else space.recompute
        kept = rules.keep_gathered(space.keep_gathered, layout)[0]
        plain = Choice(
            strategy, layout, "none", space.micro_batch_size or 1, recompute, stage_boundaries, keep_gathered=kept
        )
        plain = plain.with_optimizations(*(key for key, values in space.optimizations.items() if values[0]))
        early, late = space.optional_optimizations("before offload"), space.optional_optimizations("last")
        rounds = [[early[:count] for count in range(len(early) + 1)]]
        rounds += [[early + late[:count]] for count in range(1, len(late) + 1)]
        choices = [
            replace(plain, offload=offload).with_optimizations(*keys)
            for optimizations in rounds
            for offload in space.offloads
            if offload in rules.offloads
            for keys in optimizations
        ]
        return [choice for choice in choices if all(saving.suits(choice) for saving in optimizations_of(choice))]

    def _is_model_state_too_large(self, miss: Candidate) -> bool:
        """Say whether the weights and their state alone are too much for the devices, however they are cut."""
        held = sum(need.weights + need.gradients + need.optimizer for need in miss.needs)
        return held > sum(self._capacities(miss.choice.layout.pipeline))

    def _with_less_traffic(self, leanest: Candidate, fastest: Candidate) -> Candidate:
        """Try keeping weights and gradients whole between the micro-batches of a step that has several."""
        best, choice = fastest, leanest.choice
        is_tight = choice.offload != "none" or any(
            OPTIMIZATIONS_BY_KEY[key].tried != "for speed" for key in choice.optimizations
        )
        if self.micro_batches(fastest.choice) == 1 or is_tight:
            return best
        for kept in rules_for(choice.strategy).keep_gathered(self.space.keep_gathered, choice.layout)[1:]:
            keeping = self._fitted(replace(choice, keep_gathered=kept), comfortably=True)
            if keeping and (candidate := self._fastest(keeping)).seconds < _WORTH_A_WHOLE_COPY * best.seconds:
                best = candidate
        return best

    def _fitted(self, choice: Choice, comfortably: bool = False) -> Candidate | None:
        """Price a choice if it fits, with its cuts moved if that is what it takes."""
        stages, limit = choice.layout.pipeline, COMFORTABLE if comfortably else 1
        if stages > 1 and not self.space.stage_boundaries:
            stage_boundaries = fill(
                self._layers, stages, lambda stage, held: self._fullness(choice, stage, held) <= limit, self._last_cut
            )
            if stage_boundaries is None:
                return None
            choice = replace(choice, stage_boundaries=stage_boundaries)
        candidate = self._candidate(choice)
        return candidate if candidate.fits and (candidate.is_comfortable or not comfortably) else None

    def _fastest(self, leanest: Candidate) -> Candidate:
        layout = leanest.choice.layout
        best: Candidate | None = None
        most = math.ceil(self._sequences / layout.data / layout.pipeline)
        # For each number of micro-batches worth trying, the smallest size that gives it.
        counts = [math.ceil(most / size) for size in (*(2**power for power in range(most.bit_length())), most)]
        sizes = sorted({math.ceil(most / count) for count in counts})
        for size in [self.space.micro_batch_size] if self.space.micro_batch_size else sizes:
            candidate = self._fitted(replace(leanest.choice, micro_batch_size=size), comfortably=True)
            if candidate is None:
                return self._tight_if_faster(best or self.timed(self._balanced(leanest)), leanest.choice, size, sizes)
            candidate = self._with_least_time(candidate)
            for key in self.space.optional_optimizations("for speed") if candidate.choice.recompute else []:
                if other := self._fitted(
                    replace(leanest.choice, micro_batch_size=size).with_optimizations(key), comfortably=True
                ):
                    candidate = min(candidate, self._with_least_time(other), key=lambda one: one.seconds)
            if best is None or candidate.seconds < _WORTH_MORE_MEMORY * best.seconds:
                best = candidate
            elif candidate.choice.recompute > best.choice.recompute:
                break  # A still larger one would only checkpoint more layers.
        return best or self.timed(self._balanced(leanest))

    def _tight_if_faster(self, best: Candidate, leanest: Choice, first: int, sizes: list[int]) -> Candidate:
        """Try the micro-batches that fit, but not comfortably. They repay it where the host's launches are slowest."""
        for size in [] if self.space.micro_batch_size else sizes[sizes.index(first) :]:
            candidate = self._fitted(replace(leanest, micro_batch_size=size))
            if candidate is None or candidate.fullness_with_cache > _TIGHTEST:
                break
            if (candidate := self.timed(self._balanced(candidate))).seconds * TIGHTNESS_PENALTY < best.seconds:
                best = candidate
        return best

    def _with_least_time(self, candidate: Candidate) -> Candidate:
        if self.space.recompute is None and not candidate.choice.offloads_activations:
            candidate = self._with_least_checkpointing(candidate)
        return self.timed(self._balanced(candidate))

    def _with_least_checkpointing(self, candidate: Candidate) -> Candidate:
        if none := self._fitted(replace(candidate.choice, recompute=0), comfortably=True):
            return none
        choice = self._balanced(candidate).choice

        def checkpointing(layers: int) -> Candidate:
            return self._candidate(replace(choice, recompute=layers))

        return checkpointing(
            bisect.bisect(range(self._layers), False, key=lambda layers: checkpointing(layers).is_comfortable)
        )

    def _balanced(self, candidate: Candidate) -> Candidate:
        choice = candidate.choice
        if choice.layout.pipeline == 1 or self.space.stage_boundaries:
            return candidate
        timer, limit = self.timer(choice), max(COMFORTABLE, candidate.fullness)

        def cost(stage: int, held: range) -> float:
            return timer.stage_seconds(stage, held) if self._fullness(choice, stage, held) <= limit else math.inf

        balanced = self._candidate(
            replace(choice, stage_boundaries=balance(choice.stage_boundaries, cost, self._last_cut))
        )
        return balanced if balanced.fits else candidate

    def timer(self, choice: Choice) -> StepTime:
        return StepTime(self.profile, self.hardware, self.workload, self._sequences, choice)

    def _stage_capacities(self, stages: int) -> list[int]:
        by_stage = [self.hardware.devices[stage::stages] for stage in range(stages)]
        return [max(1, min(device.memory_bytes for device in devices)) for devices in by_stage]

    def _fullness(self, choice: Choice, stage: int, layers: range) -> float:
        return (
            self._need(replace(choice, stage_boundaries=()), stage, layers).total
            / self._capacities(choice.layout.pipeline)[stage]
        )

    def _stage_need(self, choice: Choice, stage: int, layers: range) -> MemoryNeed:
        # Documents that cannot be packed may take more micro-batches than their sequences would.
        count = max(2 if self.profile.traits.cannot_pack else 1, self.micro_batches(choice))
        documents = self._sequences_per_micro_batch(choice) * self.workload.documents_per_sequence
        nvlink_ranks = self.hardware.per_node if self.hardware.link == "nvlink" else 1
        load = StageLoad(count, self.tokens_per_rank(choice), documents, self.workload.longest_document, nvlink_ranks)
        optimizer = self.constraints.recipe.optimizer.name
        return rules_for(choice.strategy).memory(self.profile, choice, optimizer, stage, layers, load).need()

    def _candidate(self, choice: Choice) -> Candidate:
        hardware, stages = self.hardware, choice.layout.pipeline
        needs = tuple(
            self._need(replace(choice, stage_boundaries=()), stage, choice.layers_of(stage)) for stage in range(stages)
        )
        by_stage = list(zip(needs, self._capacities(stages), strict=True))
        fullness = max(need.total / capacity for need, capacity in by_stage)
        with_cache = max((need.total + need.cached) / capacity for need, capacity in by_stage)
        # A rank reads one tensor at a time, and the first one collects a layer at a time to save.
        passing = 2 * self.profile.counts.largest_bytes + 2 * self.profile.counts.largest_quantized
        per_rank = [_PROCESS_BYTES["gpu" if hardware.on_gpus else "cpu"] + passing + need.host for need in needs]
        host_bytes = max(
            sum(per_rank[rank % stages] for rank in range(first, first + hardware.per_node))
            for first in range(0, max(stages, hardware.per_node), hardware.per_node)
        )
        return Candidate(
            choice, needs, host_bytes, fullness, host_bytes / (hardware.host_bytes or math.inf), with_cache
        )
