"""Finding the fastest way to run a layout within the devices' memory.

A layout gives the size of each kind of parallelism, such as data 4 and pipeline 2. The search for one layout has two
phases. The first finds out whether the layout fits at all. It starts with one sequence per micro-batch and every layer
checkpointed. It then turns on CPU offload and memory optimizations, such as `train.tile`, until the job fits. It adds
them one at a time, starting with those that cost the least time. If the job never fits, the settings that came closest
are reported.

The second phase uses the remaining memory to make steps faster. It tries larger micro-batches, and for each size it
checkpoints as few layers as memory allows and evens out the pipeline's stages. Last, it tries keeping FSDP's weights
gathered through a step. This phase fills more than the `COMFORTABLE` fraction of a device only for a large speed-up.
"""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cache, partial

from launcher.model.memory import OPTIMIZATIONS_BY_KEY, optimizations_of
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice
from launcher.parallel.sampling_plan import SamplingPlan
from launcher.planning.constraints import Constraints, SearchSpace
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import StageLoad
from launcher.planning.engines import rules_for
from launcher.planning.engines.memory import EngineMemory, MemoryNeed
from launcher.planning.pipeline_stages import balance, even_boundaries, fill
from launcher.planning.sampling import SamplingCosts, SamplingLoad
from launcher.planning.timing import StepTime
from launcher.planning.workload import Workload
from launcher.recipe.schema import MAX_LENGTH_LIMIT

# When trading memory for speed, the search normally fills at most this fraction of a device's memory. The rest is a
# margin, in case the prediction is slightly too low.
COMFORTABLE = 0.92
# The speed-up that justifies nearly filling a device's memory, beyond the COMFORTABLE fraction. 1.1 means 10% faster.
TIGHTNESS_PENALTY = 1.1
# No gain in speed justifies filling more than this fraction of a device, because a prediction may be 3% too low.
_TIGHTEST = 0.97
# On short sequences, a memory optimization such as `train.tile` can use more memory than it saves. With at least this
# many tokens on a device, every memory optimization saves more than it uses.
_LONG = 2**15
# A larger micro-batch size is taken only if its step time is below this fraction of the best step time so far.
_WORTH_MORE_MEMORY = 0.99
# Keeping FSDP's weights gathered through a step costs a full copy of the weights on each device. The search chooses
# this only if it brings the step time below this fraction of the best step time so far.
_WORTH_A_WHOLE_COPY = 0.95
# An allowance of host memory for each rank's Python, libraries and CUDA runtime.
_PROCESS_BYTES = {"gpu": 3 * 2**30, "cpu": 2**29}


@dataclass(frozen=True)
class Candidate:
    """One way to run the job (a `Choice`), with its predicted memory and step time."""

    choice: Choice
    # The memory that one rank needs, for each pipeline stage.
    needs: tuple[MemoryNeed, ...]
    # The bytes of host memory that the fullest node needs.
    host_bytes: int
    # The memory needed divided by the memory available, on the fullest device. Above 1, the choice does not fit.
    fullness: float
    # The host memory needed divided by the host memory available, on the fullest node.
    host_fullness: float
    # Like `fullness`, but the memory needed also includes the freed blocks that the CUDA allocator keeps for reuse. The
    # job can run without room for these blocks, but more slowly.
    fullness_with_cache: float
    # The step time. It stays infinite for a choice that does not fit.
    seconds: float = math.inf
    # How the ranks generate replies between steps, if the job does, and that phase's time divided among the steps.
    sampling: SamplingPlan | None = None
    sampling_seconds_per_step: float = 0

    @property
    def seconds_with_sampling(self) -> float:
        return self.seconds + self.sampling_seconds_per_step

    @property
    def is_comfortable(self) -> bool:
        return self.fullness_with_cache <= COMFORTABLE

    @property
    def fits(self) -> bool:
        return self.fullness <= 1 and self.host_fullness <= 1

    @property
    def worst_fullness(self) -> float:
        return max(self.fullness, self.host_fullness)

    @property
    def largest_need(self) -> MemoryNeed:
        return max(self.needs, key=lambda need: need.total)


class Search:
    """Searches for the fastest settings that fit in memory, for one model, machine and set of sequence lengths."""

    def __init__(self, constraints: Constraints, profile: ModelProfile, space: SearchSpace, workload: Workload) -> None:
        self.constraints = constraints
        self.profile = profile
        self.space = space
        self.workload = workload
        self.hardware = constraints.hardware
        self._sequences = constraints.sequences_per_step
        self._layers = len(profile.traits.layers)
        self._last_boundary = profile.traits.flow.last_cut
        self._cached_need = cache(self._least_need)
        load = SamplingLoad.of(constraints, workload)
        self._sampling = SamplingCosts(load, profile, self.hardware) if load else None
        self._capacities = cache(self._stage_capacities)

    def best(self, strategy: str, layout: Layout) -> Candidate:
        """Return the fastest settings for `layout`. Offload and other slow ways to save memory are used only if needed.

        If no settings fit in memory, return the candidate that comes closest to fitting.
        """
        misses: list[Candidate] = []
        for choice in self._lean_choices(strategy, layout):
            if any(miss.choice.offload == choice.offload and self._is_model_state_too_large(miss) for miss in misses):
                # An earlier choice had the same `offload` value, and its weights, gradients and optimizer state alone
                # did not fit. This choice only adds optimizations that shrink activations, so it cannot fit either.
                continue
            leanest = self._fitted(choice) or self._nearest_miss(choice)
            if leanest.fits:
                return self._with_sampling(self._with_less_traffic(leanest, self._fastest(leanest)))
            misses.append(leanest)
        return self._with_sampling(min(misses, key=lambda miss: miss.worst_fullness))

    def can_fit(self, strategy: str, layout: Layout) -> bool:
        return any(self._fitted(choice) for choice in reversed(self._lean_choices(strategy, layout)))

    def again(self, choice: Choice) -> Candidate | None:
        """Predict the memory and step time of `choice`, the layout and settings that an earlier run used.

        Return None if the recipe no longer allows those settings, or if they do not fit in memory.
        """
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
        if not is_allowed:
            return None
        candidate = self._candidate(choice)
        return self._with_sampling(self.timed(candidate)) if candidate.fits else None

    def longest_sequence(self, layouts: list[tuple[str, Layout]]) -> int:
        """Return the length of the longest sequence that fits under any of these layouts, by bisection."""
        limit = self.profile.traits.position_limit or MAX_LENGTH_LIMIT
        ordered = sorted(layouts, key=lambda pair: (-pair[1].context, -pair[1].shard, -pair[1].expert))
        widest = ordered[0][1]
        divides_everything = widest.context == widest.shard == widest.devices
        longest = 0
        for strategy, layout in ordered:
            # Activations take most of the memory when sequences are very long. No layout then fits longer sequences
            # than one that splits both tokens and weights over all devices. If `widest` is such a layout, test only
            # `widest`, with and without expert parallelism.
            is_settled = divides_everything and longest > _LONG * widest.context
            if is_settled and layout not in (widest, replace(widest, expert=1)):
                continue
            fits = partial(self._fits_length, strategy, layout)
            lengths = range(max(2, longest + 1), limit + 1)
            if longest < limit and fits(lengths.start):
                first_too_long = bisect.bisect(lengths, False, key=lambda length: not fits(length))
                longest = lengths[first_too_long - 1]
        return longest

    def timed(self, candidate: Candidate) -> Candidate:
        return replace(candidate, seconds=self.timer(candidate.choice).step_seconds())

    def timer(self, choice: Choice) -> StepTime:
        return StepTime(self.profile, self.hardware, self.workload, self._sequences, choice)

    def micro_batches(self, choice: Choice) -> int:
        return choice.layout.micro_batches(self._sequences, choice.micro_batch_size)

    def tokens_per_rank(self, choice: Choice) -> int:
        """Return the largest number of tokens that one rank holds for one micro-batch."""
        if self.profile.traits.cannot_pad:  # A model that cannot take padded batches runs one document at a time.
            return self.workload.longest_document
        return math.ceil(self.workload.most_tokens(self._sequences_per_micro_batch(choice)) / choice.layout.context)

    # Phase one of the search: finding settings with which a layout fits in memory.

    def _lean_choices(self, strategy: str, layout: Layout) -> list[Choice]:
        """List the low-memory settings to try for a layout, in order.

        The list has two parts. The first part goes through the values of `strategy.offload`, from "none" to "all". At
        each value, it turns on the memory optimizations marked `tried="before offload"`, such as `train.tile`, one by
        one. The second part keeps all of those on, and adds the optimizations marked `tried="last"`, such as
        `train.pair_layers`, one by one. After each addition, it goes through the offload values again.
        """
        space = self.space
        rules = rules_for(strategy)
        always_on = [key for key, values in space.optimizations.items() if values[0]]
        plain = Choice(
            strategy=strategy,
            layout=layout,
            offload="none",
            micro_batch_size=space.micro_batch_size or 1,
            recompute=self._layers if space.recompute is None else space.recompute,
            stage_boundaries=space.stage_boundaries
            or even_boundaries(self._layers, layout.pipeline, self._last_boundary),
            keep_gathered=rules.keep_gathered(space.keep_gathered, layout)[0],
        ).with_optimizations(*always_on)
        offloaded = [replace(plain, offload=offload) for offload in space.offloads if offload in rules.offloads]

        early = space.optional_optimizations("before offload")
        late = space.optional_optimizations("last")
        choices = []
        for choice in offloaded:
            choices += [choice.with_optimizations(*early[:count]) for count in range(len(early) + 1)]
        for count in range(1, len(late) + 1):
            choices += [choice.with_optimizations(*early, *late[:count]) for choice in offloaded]
        return [
            choice for choice in choices if all(optimization.suits(choice) for optimization in optimizations_of(choice))
        ]

    def _fitted(self, choice: Choice, comfortably: bool = False) -> Candidate | None:
        """Return a `Candidate` with the predicted memory of `choice`, or None if `choice` does not fit in memory.

        With `comfortably`, the choice must also fill no more than the `COMFORTABLE` fraction of a device's memory. For
        a pipeline, layers are moved between stages to make the choice fit, unless the user has fixed the stages.
        """
        if self._can_move_boundaries(choice):
            limit = COMFORTABLE if comfortably else 1
            stage_boundaries = fill(
                self._layers,
                choice.layout.pipeline,
                allows=lambda stage, layers: self._fullness(choice, stage, layers) <= limit,
                last_boundary=self._last_boundary,
            )
            if stage_boundaries is None:
                return None
            choice = replace(choice, stage_boundaries=stage_boundaries)
        elif self._memory_model(choice, 0, choice.layers_of(0)).resident_bytes() > self._capacity(choice, stage=0):
            # Weights, gradients and optimizer state alone do not fit. Return now, to avoid running the model on fake
            # tensors to measure its activations.
            return None
        candidate = self._candidate(choice)
        if not candidate.fits or (comfortably and not candidate.is_comfortable):
            return None
        return candidate

    def _nearest_miss(self, choice: Choice) -> Candidate:
        """Return a `Candidate` for a `choice` that does not fit, so that the shortfall in memory can be reported.

        For a pipeline, layers are first moved between stages to spread the memory as evenly as possible.
        """
        if self._can_move_boundaries(choice):
            stage_boundaries = balance(choice.stage_boundaries, partial(self._fullness, choice), self._last_boundary)
            choice = replace(choice, stage_boundaries=stage_boundaries)
        return self._candidate(choice)

    def _is_model_state_too_large(self, miss: Candidate) -> bool:
        """Say whether weights, gradients and optimizer state alone exceed the total memory of all pipeline stages."""
        model_state = sum(need.weights + need.gradients + need.optimizer for need in miss.needs)
        return model_state > sum(self._capacities(miss.choice.layout.pipeline))

    def _fits_length(self, strategy: str, layout: Layout, length: int) -> bool:
        """Say whether a layout would fit if every document had `length` tokens."""
        group_size = self.profile.objective.needs.examples.group_size
        workload = Workload.of_length(length, self.workload.sequences, group_size)
        search = Search(self.constraints, self.profile, self.space, workload)
        if length <= _LONG * layout.context:
            return search.can_fit(strategy, layout)
        # For long sequences, the choice with the most memory optimizations needs the least memory. Test only that
        # choice for each `offload` value. Testing any other choice could mean running the model on fake tensors again
        # to measure its activations.
        leanest_by_offload = {choice.offload: choice for choice in search._lean_choices(strategy, layout)}
        return any(search._fitted(choice) for choice in leanest_by_offload.values())

    # Phase two of the search: using the memory that is left over to make steps faster.

    def _fastest(self, leanest: Candidate) -> Candidate:
        """Speed up `leanest`, a low-memory candidate that fits, with larger micro-batches and less checkpointing."""
        sizes = self._micro_batch_sizes(leanest.choice.layout)
        best: Candidate | None = None
        tight_sizes: list[int] = []
        for index, size in enumerate(sizes):
            candidate = self._fastest_at_size(replace(leanest.choice, micro_batch_size=size))
            if candidate is None:
                tight_sizes = [] if self.space.micro_batch_size else sizes[index:]
                break
            if best is None or candidate.seconds < _WORTH_MORE_MEMORY * best.seconds:
                best = candidate
            elif candidate.choice.recompute > best.choice.recompute:
                # This micro-batch size is no faster than the best so far, and needs more checkpointed layers. Larger
                # sizes would not help either.
                break
        best = best or self.timed(self._balanced(leanest))
        return self._tight_if_faster(best, leanest.choice, tight_sizes)

    def _micro_batch_sizes(self, layout: Layout) -> list[int]:
        """List the micro-batch sizes to try, in increasing order."""
        if self.space.micro_batch_size:
            return [self.space.micro_batch_size]
        largest = math.ceil(self._sequences / layout.data / layout.pipeline)
        powers_of_two = [2**power for power in range(largest.bit_length())]
        # Shrink each size to the smallest that gives the same number of micro-batches. For example, 10 sequences make
        # two micro-batches at size 8 and also at size 5, so 5 is used.
        counts = [math.ceil(largest / size) for size in (*powers_of_two, largest)]
        return sorted({math.ceil(largest / count) for count in counts})

    def _fastest_at_size(self, lean: Choice) -> Candidate | None:
        """Return the fastest candidate for one micro-batch size.

        `lean` holds that size and the low-memory settings to start from, normally with every layer checkpointed. Return
        None if even these settings would fill more than the `COMFORTABLE` fraction of a device's memory.
        """
        fitting = self._fitted(lean, comfortably=True)
        if fitting is None:
            return None
        fastest = self._with_least_time(fitting)
        # The loop below tries optimizations that make recomputation cheaper. For example, `keep_attention` saves
        # attention's output instead of recomputing it. Such optimizations cannot help if no layer is checkpointed.
        if not fastest.choice.recompute:
            return fastest
        for key in self.space.optional_optimizations("for speed"):
            if fitting := self._fitted(lean.with_optimizations(key), comfortably=True):
                fastest = min(fastest, self._with_least_time(fitting), key=lambda candidate: candidate.seconds)
        return fastest

    def _tight_if_faster(self, best: Candidate, lean: Choice, sizes: list[int]) -> Candidate:
        """Try the settings `lean` at each micro-batch size in `sizes`, and return `best` unless one is much faster.

        These sizes nearly fill the device's memory, so they risk running out of it. A size therefore replaces `best`
        only if it is more than `TIGHTNESS_PENALTY` times as fast. Large micro-batches can gain that much when the step
        time is limited by kernel launches.
        """
        for size in sizes:
            candidate = self._fitted(replace(lean, micro_batch_size=size))
            if candidate is None or candidate.fullness_with_cache > _TIGHTEST:
                break
            candidate = self.timed(self._balanced(candidate))
            if candidate.seconds * TIGHTNESS_PENALTY < best.seconds:
                best = candidate
        return best

    def _with_least_time(self, candidate: Candidate) -> Candidate:
        if self.space.recompute is None and not candidate.choice.offloads_activations:
            candidate = self._with_least_checkpointing(candidate)
        return self.timed(self._balanced(candidate))

    def _with_least_checkpointing(self, candidate: Candidate) -> Candidate:
        """Checkpoint as few layers as possible, while filling at most the `COMFORTABLE` fraction of device memory."""
        if without := self._fitted(replace(candidate.choice, recompute=0), comfortably=True):
            return without
        choice = self._balanced(candidate).choice

        def checkpointing(layers: int) -> Candidate:
            return self._candidate(replace(choice, recompute=layers))

        fewest = bisect.bisect(range(self._layers), False, key=lambda layers: checkpointing(layers).is_comfortable)
        return checkpointing(fewest)

    def _balanced(self, candidate: Candidate) -> Candidate:
        """Move a pipeline's stage boundaries to even out the stages' times, as far as memory allows."""
        choice = candidate.choice
        if not self._can_move_boundaries(choice):
            return candidate
        timer = self.timer(choice)
        limit = max(COMFORTABLE, candidate.fullness)

        def cost(stage: int, layers: range) -> float:
            return timer.stage_seconds(stage, layers) if self._fullness(choice, stage, layers) <= limit else math.inf

        stage_boundaries = balance(choice.stage_boundaries, cost, self._last_boundary)
        balanced = self._candidate(replace(choice, stage_boundaries=stage_boundaries))
        return balanced if balanced.fits else candidate

    def _with_less_traffic(self, leanest: Candidate, fastest: Candidate) -> Candidate:
        """Return `fastest`, or a faster candidate in which FSDP does not reshard between micro-batches.

        This starts again from `leanest`, the low-memory candidate from which `fastest` was derived. It tries keeping
        the weights gathered through a step, and then keeping the gradients unsharded too.
        """
        lean = leanest.choice
        is_short_of_memory = lean.offload != "none" or any(
            OPTIMIZATIONS_BY_KEY[key].tried != "for speed" for key in lean.optimizations
        )
        if is_short_of_memory or self.micro_batches(fastest.choice) == 1:
            return fastest
        best = fastest
        for keep_gathered in rules_for(lean.strategy).keep_gathered(self.space.keep_gathered, lean.layout)[1:]:
            if fitting := self._fitted(replace(lean, keep_gathered=keep_gathered), comfortably=True):
                candidate = self._fastest(fitting)
                if candidate.seconds < _WORTH_A_WHOLE_COPY * best.seconds:
                    best = candidate
        return best

    def _with_sampling(self, candidate: Candidate) -> Candidate:
        """If the job generates replies between steps, add the quickest plan for that phase to `candidate`."""
        if not self._sampling:
            return candidate
        choice = candidate.choice
        timer = self.timer(choice)
        stages = range(choice.layout.pipeline)
        memories = [self._memory_model(choice, stage, choice.layers_of(stage)) for stage in stages]
        capacities = self._capacities(choice.layout.pipeline)
        plan = self._sampling.plan(memories, [COMFORTABLE * capacity for capacity in capacities], timer)
        tight_plan = self._sampling.plan(memories, [_TIGHTEST * capacity for capacity in capacities], timer)
        if tight_plan.seconds * TIGHTNESS_PENALTY < plan.seconds:
            plan = tight_plan
        needs = tuple(
            memory.need_with(need, self._sampling.round_bytes(memory, plan.resident_layers, plan.cache_bytes))
            for memory, need in zip(memories, candidate.needs, strict=True)
        )
        seconds = plan.seconds * self._sampling.load.rounds_per_step
        return replace(candidate, needs=needs, sampling=plan, sampling_seconds_per_step=seconds)

    # Predicting a choice's memory.

    def _candidate(self, choice: Choice) -> Candidate:
        stages = choice.layout.pipeline
        needs = tuple(self._need(choice, stage, choice.layers_of(stage)) for stage in range(stages))
        by_stage = list(zip(needs, self._capacities(stages), strict=True))
        host_bytes = self._host_bytes(needs)
        return Candidate(
            choice=choice,
            needs=needs,
            host_bytes=host_bytes,
            fullness=max(need.total / capacity for need, capacity in by_stage),
            host_fullness=host_bytes / (self.hardware.host_bytes or math.inf),
            fullness_with_cache=max((need.total + need.cached) / capacity for need, capacity in by_stage),
        )

    def _host_bytes(self, needs: tuple[MemoryNeed, ...]) -> int:
        """Return the host memory that the fullest node needs, given the needs of each pipeline stage."""
        counts = self.profile.counts
        per_node = self.hardware.per_node
        stages = len(needs)
        process_bytes = _PROCESS_BYTES["gpu" if self.hardware.on_gpus else "cpu"]
        # Allow host memory for the temporary copies of weights that loading and saving make. Each rank loads one tensor
        # at a time, and rank 0 collects one layer at a time when saving.
        in_transit = 2 * counts.largest_bytes + 2 * counts.largest_quantized
        by_stage = [process_bytes + in_transit + need.host for need in needs]
        return max(
            sum(by_stage[rank % stages] for rank in range(first_rank, first_rank + per_node))
            for first_rank in range(0, max(stages, per_node), per_node)
        )

    def _fullness(self, choice: Choice, stage: int, layers: range) -> float:
        """Return the share of its device's memory that a pipeline stage would need if it held `layers`."""
        return self._need(choice, stage, layers).total / self._capacity(choice, stage)

    def _need(self, choice: Choice, stage: int, layers: range) -> MemoryNeed:
        # A pipeline stage's memory depends on its own `layers`, and not on how the remaining layers are divided. So
        # leave `stage_boundaries` out of the cache's key.
        return self._cached_need(replace(choice, stage_boundaries=()), stage, layers)

    def _least_need(self, choice: Choice, stage: int, layers: range) -> MemoryNeed:
        """Return a stage's memory. If the job generates replies, that phase counts with the least that it can take."""
        memory = self._memory_model(choice, stage, layers)
        return memory.need_with(memory.need(), self._sampling.least_bytes(memory)) if self._sampling else memory.need()

    def _memory_model(self, choice: Choice, stage: int, layers: range) -> EngineMemory:
        # If the model cannot pack documents into one row, training may split a planned micro-batch into several. So
        # plan for at least two micro-batches, so that the prediction includes the memory for accumulating gradients.
        fewest_micro_batches = 2 if self.profile.traits.cannot_pack else 1
        load = StageLoad(
            micro_batches=max(fewest_micro_batches, self.micro_batches(choice)),
            tokens=self.tokens_per_rank(choice),
            documents=self._sequences_per_micro_batch(choice) * self.workload.documents_per_sequence,
            longest_document=self.workload.longest_document,
            nvlink_ranks=self.hardware.per_node if self.hardware.link == "nvlink" else 1,
        )
        optimizer = self.constraints.recipe.optimizer.name
        return rules_for(choice.strategy).memory(self.profile, choice, optimizer, stage, layers, load)

    def _sequences_per_micro_batch(self, choice: Choice) -> int:
        """Return the largest number of sequences that one micro-batch can have.

        This can be less than `choice.micro_batch_size`, because each of the step's other micro-batches takes at least
        one sequence. For example, if a step has 5 sequences in 4 micro-batches, none has more than 2.
        """
        micro_batches = choice.layout.data * self.micro_batches(choice)
        return min(choice.micro_batch_size, self._sequences - min(self._sequences, micro_batches) + 1)

    def _can_move_boundaries(self, choice: Choice) -> bool:
        return choice.layout.pipeline > 1 and not self.space.stage_boundaries

    def _capacity(self, choice: Choice, stage: int) -> int:
        return self._capacities(choice.layout.pipeline)[stage]

    def _stage_capacities(self, stages: int) -> list[int]:
        """Return, for each pipeline stage, the memory of the smallest device that runs it."""
        by_stage = [self.hardware.devices[stage::stages] for stage in range(stages)]
        return [max(1, min(device.memory_bytes for device in devices)) for devices in by_stage]
