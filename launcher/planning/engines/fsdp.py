"""Planning for FSDP.

FSDP all-gathers a unit (a decoder layer, the embedding, the head or the root) just before it runs, and frees it after.
In the backward pass it prefetches the next unit, and reduce-scatters each unit's gradients through an fp32 buffer. The
peak depends on which of these buffers overlap, so `_MicroBatchReplay` replays them in FSDP's order, interleaved with
the traced activations.
"""

from functools import lru_cache

from launcher.engines.fsdp import holds_whole_experts
from launcher.errors import Refusal
from launcher.hardware.allocator import pinning_waste
from launcher.hardware.devices import Hardware
from launcher.parallel.mesh import Layout, divisors
from launcher.parallel.plans import Choice
from launcher.planning.costs.parameter_counts import ParameterCounts, Unit
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import ModelPart, Timeline
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE
from launcher.planning.engines.memory import EngineMemory
from launcher.planning.engines.rules import OFFLOADS, EngineRules
from launcher.recipe.schema import StrategySection

# The memory that the CUDA allocator caches for FSDP's all-gather stream, as a multiple of the largest all-gather. Only
# two buffers are in use at a time, but the cache grew to this size on the CUDA simulator that the tests use.
_CACHED_GATHERS = 3.5


class FsdpMemory(EngineMemory):
    def gathered_bytes(self, unit: Unit) -> int:
        size = self.size(unit)
        if unit.expert_parallel_size > 1 and holds_whole_experts(self.choice):
            # Under this expert-parallel layout, FSDP does not shard a rank's experts, so it never all-gathers their
            # frozen weights.
            return size.bytes(self.item_bytes) - size.frozen_bytes
        return size.bytes(self.item_bytes)

    @classmethod
    def weight_item_bytes(cls, profile: ModelProfile) -> int:
        return profile.item_bytes

    @classmethod
    def row_multiple(cls, layout: Layout) -> int:
        return layout.shard

    def host_extras(self, gradient_bytes: float) -> float:
        return _pinning_waste(self.counts, self.choice.offload, self.shard_size)

    def kept_between_steps(self, gradient_bytes: float) -> float:
        return 0

    def cached_on_side_streams(self, gradient_bytes: float) -> float:
        """Return the bytes that the CUDA allocator caches for FSDP's all-gather stream and its reduce-scatter stream.

        Gradient shards are allocated on the reduce-scatter stream. Once they are freed, their memory stays cached for
        that stream, and activations cannot reuse it. With one micro-batch per step, memory peaks after the previous
        step's shards are freed and before the new ones are allocated. The result then includes the bytes of all the
        shards.
        """
        units = [part for unit in self.counts.distinct for part in unit.split_off_experts(self.choice.layout.expert)]
        gathers = [self.gathered_bytes(unit) for unit in units if self.shard_size > unit.expert_parallel_size]
        gathering_cache = _CACHED_GATHERS * max(gathers, default=0)
        if self.profile.is_forward_only:
            return gathering_cache
        largest_reduced = max(
            4 * self.size(unit).trainable * unit.expert_parallel_size / self.shard_size for unit in units
        )
        reducing_cache = gradient_bytes if self.micro_batches == 1 else largest_reduced
        return gathering_cache + reducing_cache

    def training_peak(self, gradient_bytes: float) -> float:
        """Simulate a step's first, middle and last micro-batches, and return the highest peak in bytes."""
        layout = self.choice.layout
        keep_gathered = self.choice.keep_gathered
        defers_all_reduce = layout.shard < layout.devices and self.choice.offload != "all" and self.micro_batches > 1
        if not gradient_bytes:  # The gradients are offloaded to the host, so they take no device memory.
            gradient_item_bytes = 0
        elif defers_all_reduce:  # Gradient shards stay in fp32 until the replicas have all-reduced them.
            gradient_item_bytes = 4
        else:
            gradient_item_bytes = self.trained_item_bytes

        timeline = Timeline()
        count = min(self.micro_batches, 2 if keep_gathered == "none" else 3)
        for number in range(1, count + 1):
            # With keep_gathered="none", FSDP reshards each unit after use. The last micro-batch then has the highest
            # peak, so only that micro-batch is simulated.
            if keep_gathered != "none" or number == count:
                _MicroBatchReplay(
                    self,
                    timeline,
                    is_first=number == 1,
                    is_last=number == count,
                    gradient_item_bytes=gradient_item_bytes,
                ).run()
            timeline.live = self._between_micro_batches(gradient_item_bytes)
        return timeline.peak

    def forward_peak(self) -> float:
        """Return the peak bytes of forward-only micro-batches.

        This simulates the first micro-batch, and then a later one, which starts with some weights still gathered.
        """
        timeline = Timeline()
        _MicroBatchReplay(self, timeline, is_first=True, is_last=False, gradient_item_bytes=0).run_forward()
        if self.micro_batches > 1:
            if self.choice.keep_gathered == "none":
                # FSDP reshards the LM head only in a backward pass. There is none here, so the head stays gathered.
                timeline.live = self.gathered_bytes(self.counts.head)
            else:
                timeline.live = sum(map(self.gathered_bytes, self._units()))
            later = _MicroBatchReplay(self, timeline, is_first=False, is_last=True, gradient_item_bytes=0)
            later.run_forward(is_head_gathered=True)
        if self.item_bytes == self.trained_item_bytes:
            return timeline.peak
        # Before an all-gather, FSDP casts the rank's shard of the unit's trainable weights to the compute dtype.
        most_trainable = max(self.size(unit).trainable for unit in self.counts.distinct)
        return timeline.peak + most_trainable * self.item_bytes / self.shard_size

    def _units(self) -> list[Unit]:
        return [part for unit in self.counts.whole for part in unit.split_off_experts(self.choice.layout.expert)]

    def _between_micro_batches(self, gradient_item_bytes: int) -> float:
        """Return the bytes of gathered weights and of gradients that live from one micro-batch to the next."""
        gradient_shards = self.trainable * gradient_item_bytes
        if self.choice.keep_gathered == "none":
            return gradient_shards
        units = self._units()
        gathered = sum(map(self.gathered_bytes, units))
        if self.choice.keep_gathered == "all":
            return gathered + sum(4 * self.size(unit).trainable for unit in units)
        return gathered + gradient_shards


class FsdpRules(EngineRules):
    memory = FsdpMemory
    offloads = OFFLOADS
    supports_expert_parallel = True

    def shard_sizes(self, settings: StrategySection, hardware: Hardware) -> list[int]:
        if settings.shard != "auto":
            return [settings.shard]
        device_count = len(hardware.devices)
        per_node = hardware.per_node
        # Also try sharding within groups of whole nodes, with a replica in each group. Weights are then all-gathered
        # only within a group, which reduces network traffic.
        within_nodes = [size for size in divisors(device_count)[:-1] if size % per_node == 0 and per_node > 1]
        return [device_count, *within_nodes]

    def obstacle(self, layout: Layout, hardware: Hardware) -> Refusal | None:
        if layout.shard == 1 and layout.devices > 1:
            devices = f"{layout.devices} {hardware.noun}s"
            message = f"strategy.shard=1 shards nothing: each of the {devices} would hold a whole copy."
            return Refusal("replicates", message)
        return None

    def keep_gathered(self, allowed: tuple[str, ...], layout: Layout) -> tuple[str, ...]:
        return allowed if layout.shard > 1 else allowed[:1]

    def weight_transfers(self, choice: Choice, is_first: bool, is_last: bool) -> tuple[int, int]:
        reduce_scatters = 1 if choice.keep_gathered != "all" or is_last else 0
        if choice.keep_gathered == "none":
            return 2, reduce_scatters
        return (1 if is_first else 0), reduce_scatters

    def all_reduces_per_step(self, choice: Choice, micro_batches: int) -> int:
        return micro_batches if choice.offload == "all" else 1


@lru_cache(maxsize=8)
def _pinning_waste(counts: ParameterCounts, offload: str, shard_size: int) -> int:
    """Return the host bytes that are wasted because torch rounds up the size of each pinned buffer.

    FSDP pins one buffer for each offloaded weight, and one for each offloaded gradient.
    """
    buffers = []
    for unit in counts.whole:
        for parameter in unit.parameters:
            size = -(-parameter.rows // shard_size) * parameter.row_elements * parameter.item_bytes
            if parameter.is_trainable:
                buffers += [size, size]
            elif offload == "all":
                buffers.append(size)
    return pinning_waste(buffers)


class _MicroBatchReplay:
    """Simulates one micro-batch's allocations on a `Timeline`, with FSDP's collectives in their real order."""

    def __init__(
        self, memory: FsdpMemory, timeline: Timeline, is_first: bool, is_last: bool, gradient_item_bytes: int
    ) -> None:
        """`is_first` and `is_last` say whether this is the first or the last micro-batch of its step."""
        self._memory = memory
        self._timeline = timeline
        self._is_first = is_first
        self._is_last = is_last
        self._gradient_item_bytes = gradient_item_bytes
        self._reshards = memory.choice.keep_gathered == "none"
        self._keeps_whole_gradients = memory.choice.keep_gathered == "all"
        # The sizes in bytes of the buffers of the latest all-gather and the latest reduce-scatter. FSDP keeps each
        # buffer until the next collective of the same kind.
        self._gather_buffer = 0
        self._reduce_buffer = 0
        # The FSDP units of each layer. Under expert parallelism, a layer's experts form a second unit.
        self._layer_units = [layer.split_off_experts(memory.choice.layout.expert) for layer in memory.counts.layers]

    def run(self) -> None:
        self.run_forward()
        self._run_backward()

    def run_forward(self, is_head_gathered: bool = False) -> None:
        memory = self._memory
        counts = memory.counts
        self._gather(counts.rest)
        parts: dict[ModelPart, tuple[Unit, ...]] = {BEFORE: (counts.embedding,), **dict(enumerate(self._layer_units))}
        for part, units in parts.items():
            for unit in units:
                self._gather(unit)
            self._timeline.run(memory.activations.span(part))
            self._timeline.add(-sum(map(self._resharded_bytes, units)))
        if not is_head_gathered:
            self._gather(counts.head)
        self._timeline.run(memory.activations.span(AFTER))
        self._timeline.add(-self._gather_buffer)

    def _run_backward(self) -> None:
        memory = self._memory
        counts = memory.counts
        rebuilt = memory.activations.rebuilt
        # `units_before[n]` holds the FSDP units that run just before layer n in the forward pass.
        units_before = [(counts.embedding,), *self._layer_units]
        self._prefetch(units_before[-1][0])
        self._reduce_scatter(counts.head, self._backward(AFTER))
        for layer in reversed(memory.layers):
            # `rebuilt` has the layers whose input is not saved, but is recomputed by running the previous layer forward
            # again. If `layer + 1` is in `rebuilt`, `layer` has just been rerun and its weights are still gathered.
            # They need no second all-gather.
            if layer + 1 not in rebuilt:
                self._regather(*self._layer_units[layer])
            self._prefetch(units_before[layer][0])
            if layer in rebuilt:
                self._regather(*units_before[layer])
            pending = self._backward(layer)
            for unit in reversed(self._layer_units[layer]):
                unit_gradients = pending
                if unit.expert_parallel_size > 1:
                    unit_gradients = min(pending, memory.item_bytes * memory.size(unit).trainable)
                self._reduce_scatter(unit, unit_gradients)
                pending -= unit_gradients
        if memory.size(counts.embedding).trainable:
            self._regather(counts.embedding)
        self._reduce_scatter(counts.rest if counts.is_tied else counts.embedding, self._backward(BEFORE))

    def _resharded_bytes(self, unit: Unit) -> int:
        """Return the bytes of a unit's weights that FSDP frees after forward and gathers again for backward."""
        return self._memory.gathered_bytes(unit) if self._reshards else 0

    def _shard_size(self, unit: Unit) -> int:
        return self._memory.shard_size // unit.expert_parallel_size

    def _transfer_copies(self, unit: Unit) -> int:
        return self._memory.transfer_copies if self._shard_size(unit) > 1 else 0

    def _gather(self, unit: Unit) -> None:
        """Simulate a unit's forward all-gather, which fills a flat buffer and then copies the parameters out of it."""
        size = self._memory.gathered_bytes(unit)
        if size and (self._reshards or self._is_first):
            buffer = size if self._shard_size(unit) > 1 else 0
            # The previous all-gather's buffer is freed only after this unit's parameters have been copied out. On the
            # CPU, gloo makes a temporary copy of the same size as the parameters. That copy is freed before they are
            # copied out, so it does not raise the peak.
            self._timeline.spike(buffer + size)
            self._timeline.add(buffer - self._gather_buffer)
            self._timeline.add(size)
            self._gather_buffer = buffer

    def _prefetch(self, unit: Unit) -> None:
        """Simulate the start of a unit's backward all-gather, which allocates a flat buffer to receive the weights."""
        size = self._resharded_bytes(unit) if self._shard_size(unit) > 1 else 0
        self._timeline.add(size)
        self._timeline.spike(size * self._transfer_copies(unit))

    def _regather(self, unit: Unit, experts: Unit | None = None) -> None:
        """Simulate the end of a unit's prefetch, which copies the parameters out of the all-gather's flat buffer.

        If the layer has a separate unit of `experts`, that unit is all-gathered afterwards.
        """
        self._timeline.spike(self._resharded_bytes(unit))
        if self._shard_size(unit) == 1:
            # With a shard size of 1 there is no all-gather buffer, so the unsharded parameters add to live memory. With
            # a larger shard size they replace the buffer, which is as large, so live memory does not change.
            self._timeline.add(self._resharded_bytes(unit))
        if experts:
            self._prefetch(experts)
            self._regather(experts)

    def _backward(self, part: ModelPart) -> float:
        """Simulate the backward pass of a part of the model, and return the bytes of its gradients not yet reduced."""
        # With keep_gathered="all", FSDP accumulates unsharded gradients in fp32 across micro-batches. If a new gradient
        # is also fp32, it is added to the accumulated gradient and freed at once. If it is 16-bit, it lives until the
        # unit's backward pass ends.
        adds_at_once = self._keeps_whole_gradients and not self._is_first and self._memory.item_bytes == 4
        span = self._memory.activations.span(part, is_backward=True, keeps_gradients=not adds_at_once)
        self._timeline.run(span)
        return 0 if adds_at_once else span.gradients

    def _reduce_scatter(self, unit: Unit, pending: float) -> None:
        """Simulate the end of a unit's backward pass: free its gathered weights, and reduce-scatter its gradients.

        `pending` is the size in bytes of the unit's unsharded gradients.
        """
        memory = self._memory
        timeline = self._timeline
        size = memory.size(unit)
        shard_size = self._shard_size(unit)
        buffer = 4 * size.trainable
        if self._keeps_whole_gradients and memory.micro_batches > 1:
            # The gradients accumulate unsharded in fp32, and are reduce-scattered only after the last micro-batch.
            if self._is_first and memory.item_bytes < 4:
                timeline.spike(4 * size.largest_trainable)
            timeline.add((buffer if self._is_first else 0) - pending)
            if not self._is_last:
                return
            pending = buffer
        if self._reshards or self._is_last:
            timeline.add(-memory.gathered_bytes(unit))
        if not buffer:
            return
        timeline.add(-self._reduce_buffer)
        timeline.add(buffer)
        timeline.add(-pending)
        # FSDP holds on to the unsharded gradient of the unit's last parameter until the reduce-scatter ends.
        last = next(parameter for parameter in reversed(unit.parameters) if parameter.is_trainable)
        lingering = last.rows * last.row_elements * pending / size.trainable if shard_size > 1 else 0
        timeline.spike(buffer / shard_size + buffer * self._transfer_copies(unit) + lingering)
        if self._is_first or self._keeps_whole_gradients:
            timeline.add(self._gradient_item_bytes * size.trainable / shard_size)
        if self._is_last and memory.shard_size < memory.choice.layout.devices and memory.trained_item_bytes < 4:
            # When replicas all-reduce a bf16 gradient, FSDP holds the gradient in both bf16 and fp32 until the backward
            # pass ends. Add whichever of the two copies has not been counted yet.
            timeline.add((2 if self._gradient_item_bytes == 4 else 4) * size.trainable / shard_size)
        self._reduce_buffer = buffer
