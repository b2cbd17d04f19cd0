"""Planning the phase in which the ranks generate replies, for `train.metrics` or GRPO. One such phase is a *round*.

During a round, a device holds what training keeps between two steps, and on top of that:

    the copy      a stock model's resident parameters, except those that it can share with the engine
    one layer     of those that are streamed, which means gathered anew for every forward pass
    the cache     the KV cache of the replies that it decodes at a time
    activations   of the largest prefill

The least memory is that of one reply at a time, with every layer streamed. A layout fits only if that does. Any further
room can hold more layers, which makes each forward pass quicker, or more replies, which makes fewer passes. The planner
tries each number of resident layers, gives the rest of the room to the cache, and takes the quickest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.hardware.devices import Hardware
from launcher.model.cache_size import MAX_ROWS, PREFILL_TOKENS
from launcher.parallel.sampling_plan import SamplingPlan, streamed_layers
from launcher.planning.constraints import Constraints
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stock_copy import Weights, stock_copy_sizes
from launcher.planning.engines.memory import EngineMemory
from launcher.planning.timing import StepTime
from launcher.planning.workload import PromptLoad, Workload

# What is assumed if neither the data nor its size is at hand.
_ASSUMED_PROMPTS = 100
_ASSUMED_STEPS = 1000
# A stock layer's kernel launches in one forward pass, for each of its parameters. Llama's 9 parameters take about 40.
_LAUNCHES_PER_PARAMETER = 4.5


@dataclass(frozen=True)
class SamplingLoad:
    """What a job generates in each round, and how often."""

    prompts: PromptLoad
    replies_per_prompt: int
    max_new_tokens: int
    # The number of rounds in the run, or None if its number of steps is unknown.
    rounds: int | None
    rounds_per_step: float
    # The rounds of the evaluations, if this load is that of GRPO's steps.
    held_out: "SamplingLoad | None" = None

    @classmethod
    def of(cls, constraints: Constraints, workload: Workload) -> "SamplingLoad | None":
        """Return the load of a job, or None if its ranks generate nothing.

        `workload` is the job's own, or one with other lengths that the search is trying.
        """
        held_out = cls._of_evaluations(constraints)
        groups = constraints.workload.groups
        if not groups or constraints.recipe.objective.server:
            return held_out
        has_images = bool(constraints.workload.images) or constraints.recipe.expects_images
        prompts = PromptLoad(
            count=constraints.sequences_per_step // groups.size,
            longest=groups.longest_prompt,
            mean=groups.mean_prompt,
            most_images=max(constraints.workload.most_images, has_images),
        )
        new_tokens = groups.reply_tokens if workload.groups else workload.longest_document - groups.longest_prompt
        return cls(prompts, groups.size, max(1, new_tokens), constraints.steps, rounds_per_step=1, held_out=held_out)

    @classmethod
    def _of_evaluations(cls, constraints: Constraints) -> "SamplingLoad | None":
        train = constraints.recipe.train
        if constraints.is_forward_only or not constraints.recipe.scores_held_out_replies:
            return None
        steps = constraints.steps or _ASSUMED_STEPS
        if train.eval_every == "auto":
            steps_between = max(1, (constraints.steps_per_epoch or steps) / train.evals_per_epoch)
        else:
            steps_between = train.eval_every
        rounds = 1 + math.ceil(steps / steps_between)  # The first round is before step 1.
        return cls(
            prompts=constraints.workload.prompts or _assumed_prompts(constraints),
            replies_per_prompt=1,
            max_new_tokens=train.max_new_tokens,
            rounds=rounds if constraints.steps else None,
            rounds_per_step=rounds / steps,
        )


def _assumed_prompts(constraints: Constraints) -> PromptLoad:
    """Assume that every prompt is the longest document less its reply, and at least a sixteenth of that document."""
    workload = constraints.workload
    held_out = round((workload.sequences or 0) * (constraints.recipe.data.eval_fraction or 0))
    document = workload.longest_document
    length = max(document - constraints.recipe.train.max_new_tokens, math.ceil(document / 16))
    most_images = int(constraints.recipe.expects_images)
    return PromptLoad(held_out or _ASSUMED_PROMPTS, longest=length, mean=length, most_images=most_images)


class SamplingCosts:
    """Predicts the memory and the time of a job's rounds, under any layout."""

    def __init__(self, load: SamplingLoad, profile: ModelProfile, hardware: Hardware) -> None:
        self.load = load
        self._profile = profile
        self._hardware = hardware
        self._sizes = stock_copy_sizes(profile.spec, profile.precision, load.prompts.most_images > 0)
        self._layers = len(self._sizes.layers)
        self._prompts_per_rank = math.ceil(load.prompts.count / len(hardware.devices))
        # A prompt's replies go to one rank, unless there are more ranks than prompts.
        ranks_per_prompt = max(1, len(hardware.devices) // load.prompts.count)
        self._replies_per_rank = math.ceil(self._prompts_per_rank * load.replies_per_prompt / ranks_per_prompt)
        self._held_out = SamplingCosts(load.held_out, profile, hardware) if load.held_out else None
        self._row_tokens = min(load.prompts.longest + load.max_new_tokens, profile.traits.position_limit or 2**62)
        self._row_bytes = self._sizes.cache.row_bytes(self._row_tokens)
        self._prefill_bytes = self._sizes.cache.prefill_bytes(load.prompts.longest, self._prompts_per_rank)

    def least_bytes(self, memory: EngineMemory) -> float:
        """Return the least memory that a round needs on a rank, beyond what training keeps there."""
        return self.round_bytes(memory, resident_layers=0, cache_bytes=self._row_bytes)

    def round_bytes(self, memory: EngineMemory, resident_layers: int, cache_bytes: int) -> float:
        """Return the memory that the largest round needs on a rank, beyond what training keeps there."""
        own = self._own_round_bytes(memory, resident_layers, cache_bytes)
        if not (held_out := self._held_out):
            return own
        held_out_cache = held_out._rows_within(cache_bytes) * held_out._row_bytes
        return max(own, held_out.round_bytes(memory, resident_layers, held_out_cache))

    def _rows_within(self, cache_bytes: int) -> int:
        """Return how many replies a rank decodes at a time with a cache of `cache_bytes`. It always decodes one."""
        return max(1, min(MAX_ROWS, self._replies_per_rank, cache_bytes // self._row_bytes))

    def _own_round_bytes(self, memory: EngineMemory, resident_layers: int, cache_bytes: int) -> float:
        copy, forward_pass = self._bytes_besides_the_cache(memory, resident_layers)
        # Part of the rows' memory is for rebuilding the batch and for choosing tokens, but not in a prefill.
        temporary = cache_bytes / self._row_bytes * self._sizes.cache.working_row_bytes(self._row_tokens)
        decoding = copy + forward_pass + cache_bytes - min(temporary, self._prefill_bytes)
        # The copy gets the parameters outside the layers first, and then its resident layers.
        without_layers, _ = self._bytes_besides_the_cache(memory, resident_layers=0)
        filling_outside = without_layers + self._gathering_bytes(memory, self._sizes.outside)
        filling_layers = copy + self._gathering_bytes(memory, self._sizes.layers)
        return max(filling_outside, filling_layers, decoding)

    def plan(self, memories: Sequence[EngineMemory], limits: Sequence[float], timer: StepTime) -> SamplingPlan:
        """Return the quickest way to run a round, given each pipeline stage's memory model and the bytes it may fill.

        If nothing fits within those limits, return the plan that needs the least memory.
        """
        stages = [(memory, memory.room_between_steps(limit)) for memory, limit in zip(memories, limits, strict=True)]
        most_rows = min(MAX_ROWS, self._replies_per_rank)
        options = []
        for resident_layers in reversed(range(self._layers + 1)):
            spare = min(room - sum(self._bytes_besides_the_cache(memory, resident_layers)) for memory, room in stages)
            rows = min(most_rows, int(spare // self._row_bytes))
            fits = rows >= 1 and all(
                self.round_bytes(memory, resident_layers, rows * self._row_bytes) <= room for memory, room in stages
            )
            if fits or not resident_layers:
                rows = max(1, rows)
                options.append((self._seconds(timer, resident_layers, rows), resident_layers, rows))
            if fits and rows == most_rows:
                break
        seconds, resident_layers, rows = min(options, key=lambda option: option[0])

        cache_bytes = rows * self._row_bytes
        needed_bytes = max(
            memory.with_overhead(memory.peak_between_steps(self.round_bytes(memory, resident_layers, cache_bytes)))
            for memory in memories
        )
        evaluation_seconds = 0.0
        if held_out := self._held_out:
            evaluation_seconds = held_out._seconds(timer, resident_layers, held_out._rows_within(cache_bytes))
        return SamplingPlan(
            layers=self._layers,
            resident_layers=resident_layers,
            cache_bytes=cache_bytes,
            replies=self.load.prompts.count * self.load.replies_per_prompt,
            longest_prompt=self.load.prompts.longest,
            max_new_tokens=self.load.max_new_tokens,
            cache_tokens=rows * self._row_tokens,
            needed_bytes=needed_bytes,
            seconds=seconds,
            rounds=self.load.rounds,
            evaluation_seconds=evaluation_seconds,
            evaluations=(held_out.load.rounds or 0) if held_out else 0,
        )

    # The methods below predict memory.

    def _bytes_besides_the_cache(self, memory: EngineMemory, resident_layers: int) -> tuple[float, float]:
        """Return the bytes of the resident copy, and the most that decoding allocates besides its cache."""
        sizes = self._sizes
        streamed = [sizes.layers[layer] for layer in streamed_layers(self._layers, resident_layers)]
        copy = sum(self._own_bytes(memory, weights) for weights in (*sizes.outside, *sizes.layers))
        copy -= sum(self._own_bytes(memory, weights) for weights in streamed)
        copy += sizes.buffer_bytes + self._tower_bytes(memory)

        one_layer = max((self._own_bytes(memory, weights) for weights in streamed), default=0)
        # A weight is dequantized only during its matmul, when at most half of a layer's activations exist.
        activations = max(self._prefill_bytes, self._prefill_bytes / 2 + sizes.dequantized_bytes)
        in_a_layer = one_layer + self._gathering_bytes(memory, streamed) + activations
        tower = self._profile.tower
        in_the_tower = self.load.prompts.most_images * (tower.input_bytes + tower.forward_peak) if tower else 0
        return copy, max(in_a_layer, in_the_tower)

    def _own_bytes(self, memory: EngineMemory, weights: Weights) -> int:
        """Return the bytes that the copy allocates for `weights`. It shares what the engine holds in the same dtype."""
        is_held = memory.holds_whole_weights and weights.is_on_stage(memory.layers, memory.is_first, memory.is_last)
        return weights.bytes - weights.shareable_bytes if is_held else weights.bytes

    def _tower_bytes(self, memory: EngineMemory) -> int:
        tower = self._sizes.tower
        is_held = self._profile.tower and (self._profile.tower.trainable or self._profile.uses_images(memory.layers))
        return tower.bytes - tower.shareable_bytes if is_held else tower.bytes

    def _gathering_bytes(self, memory: EngineMemory, gathered: Sequence[Weights]) -> float:
        """Return the bytes of the temporary tensors for gathering the largest parameter of `gathered`."""
        layout = memory.choice.layout
        # The experts of one rank are gathered from their shards before the ranks exchange them.
        copies = memory.transfer_copies + (1 / layout.expert if 1 < layout.expert < layout.shard else 0)
        # The second stage that holds a tied weight receives it too, and then uses its own.
        received = (weights.largest_bytes for weights in gathered if layout.pipeline > 1 and weights.place == "both")
        return max(copies * max((weights.largest_bytes for weights in gathered), default=0), max(received, default=0))

    # The methods below predict time.

    def _seconds(self, timer: StepTime, resident_layers: int, rows: int) -> float:
        """Estimate a round's time, if no reply ends early.

        A decoding pass takes the longer of two times: that of reading the weights and the cache, and that of launching
        its kernels. Gathering the streamed layers does not overlap with either.
        """
        sizes = self._sizes
        prompts = self.load.prompts
        new_tokens = self.load.max_new_tokens
        everything = [*sizes.outside, *sizes.layers]
        weight_bytes = sum(weights.bytes for weights in everything)
        launches = _LAUNCHES_PER_PARAMETER * sum(weights.tensors for weights in sizes.layers)

        # The cache has room for `rows` of the longest prompts, and so for more of the typical ones.
        typical_rows = rows * self._row_bytes // sizes.cache.row_bytes(round(prompts.mean + new_tokens))
        rows = max(rows, min(MAX_ROWS, self._replies_per_rank, typical_rows))
        cache_bytes = rows * sum(layer.row_bytes(round(prompts.mean + new_tokens / 2)) for layer in sizes.cache.layers)
        decoding_passes = math.ceil(self._replies_per_rank / rows) * new_tokens
        seconds = decoding_passes * timer.generating_pass_seconds(rows, weight_bytes + cache_bytes, launches)

        prompt_tokens = self._prompts_per_rank * prompts.mean
        prefills = min(self._prompts_per_rank, math.ceil(prompt_tokens / PREFILL_TOKENS))
        seconds += prefills * timer.generating_pass_seconds(prompt_tokens / prefills, weight_bytes, launches)

        streamed = [sizes.layers[layer] for layer in streamed_layers(self._layers, resident_layers)]
        seconds += (decoding_passes + prefills) * _gathering_seconds(timer, streamed)
        return seconds + _gathering_seconds(timer, everything)


def _gathering_seconds(timer: StepTime, gathered: Sequence[Weights]) -> float:
    return timer.gathering_seconds(sum(one.bytes for one in gathered), sum(one.tensors for one in gathered))
