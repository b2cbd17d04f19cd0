"""What FSDP holds, gathers and reduces on one device, for the planner."""

from functools import lru_cache

from launcher.engines.memory import EngineMemory
from launcher.hardware.allocator import pinning_waste
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice
from launcher.planning.costs.parameter_counts import ParameterCounts, Unit
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import ModelPart, Timeline
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE

# The gathering stream's cache, in largest gathers: two are in use, and the stand-in CUDA shows up to this much in all.
_CACHED_GATHERS = 3.5


def keeps_own_experts(choice: Choice) -> bool:
    """Say whether a rank's spread experts are whole on its device. FSDP then leaves their frozen weights alone."""
    return choice.layout.expert == choice.layout.shard > 1 and choice.offload != "all"


class FsdpMemory(EngineMemory):
    def gathered_bytes(self, unit: Unit) -> int:
        is_at_hand = unit.owners > 1 and keeps_own_experts(self.choice)
        return super().gathered_bytes(unit) - (self.size(unit).frozen_bytes if is_at_hand else 0)

    @classmethod
    def weight_item_bytes(cls, profile: ModelProfile) -> int:
        return profile.item_bytes

    @classmethod
    def row_multiple(cls, layout: Layout) -> int:
        return layout.shard

    def host_extras(self, gradients: float) -> float:
        return _pinning_waste(self.counts, self.choice.offload, self.shard)

    def cached_on_side_streams(self, gradients: float) -> float:
        """FSDP gathers on one stream and reduces on another, and each keeps the blocks that it has freed.

        The gradients are the reductions' results. Only in a step of one micro-batch are they free during the peak.
        """
        units = [part for unit in self.counts.distinct for part in unit.divided(self.choice.layout.expert)]
        gathers = [self.gathered_bytes(unit) for unit in units if self.shard > unit.owners]
        largest_reduced = max(4 * self.size(unit).trainable * unit.owners / self.shard for unit in units)
        return _CACHED_GATHERS * max(gathers, default=0) + (gradients if self.micro_batches == 1 else largest_reduced)

    def training_peak(self, gradients: float) -> float:
        """Run a step's first micro-batch, one like those between, and its last."""
        line, kept, layout = Timeline(), self.choice.keep_gathered, self.choice.layout
        # A sum that waits for the other groups stays in fp32.
        waits = layout.shard < layout.devices and self.choice.offload != "all" and self.micro_batches > 1
        item_bytes = 0 if not gradients else 4 if waits else self.trained_bytes
        count = min(self.micro_batches, 2 if kept == "none" else 3)
        for number in range(1, count + 1):
            if kept != "none" or number == count:  # When all is gathered anew, the last one holds the most.
                _MicroBatchMemory(self, line, number == 1, number == count, item_bytes).run()
            units = (
                [part for unit in self.counts.whole for part in unit.divided(layout.expert)] if kept != "none" else []
            )
            line.live = sum(map(self.gathered_bytes, units))
            line.live += (
                sum(4 * self.size(unit).trainable for unit in units) if kept == "all" else self.trainable * item_bytes
            )
        return line.peak


@lru_cache(maxsize=8)
def _pinning_waste(counts: ParameterCounts, offload: str, shard: int) -> int:
    """Sum what rounding adds to the buffers that FSDP pins: a shard of each offloaded weight and gradient."""
    buffers = []
    for entry in (entry for unit in counts.whole for entry in unit.entries):
        size = -(-entry.rows // shard) * entry.row_elements * entry.item_bytes
        buffers += [size, size] if entry.is_trainable else [size] if offload == "all" else []
    return pinning_waste(buffers)


class _MicroBatchMemory:
    """Puts one micro-batch on a timeline, with FSDP's gathers and reductions in the order that it makes them."""

    def __init__(self, memory: FsdpMemory, line: Timeline, is_first: bool, is_last: bool, gradient_bytes: int) -> None:
        self._memory, self._line, self._is_first, self._is_last = memory, line, is_first, is_last
        self._gradient_item_bytes = gradient_bytes
        self._regathers, self._keeps_all = memory.choice.keep_gathered == "none", memory.choice.keep_gathered == "all"
        self._gather_buffer = self._reduce_buffer = 0  # The last of each is kept until the next.

    def run(self) -> None:
        memory, counts, line, rebuilt = self._memory, self._memory.counts, self._line, self._memory.activations.rebuilt
        self._gather(counts.rest)
        layers = [layer.divided(memory.choice.layout.expert) for layer in counts.layers]
        parts: dict[ModelPart, tuple[Unit, ...]] = {BEFORE: (counts.embedding,), **dict(enumerate(layers))}
        for part, units in parts.items():
            for unit in units:
                self._gather(unit)
            line.run(memory.activations.span(part))
            line.add(-sum(map(self._released, units)))
        self._gather(counts.head)
        line.run(memory.activations.span(AFTER))
        line.add(-self._gather_buffer)

        earlier = list(parts.values())
        self._prefetch(earlier[-1][0])
        self._reduce(counts.head, self._backward(AFTER))
        for layer in reversed(memory.layers):
            if layer + 1 not in rebuilt:
                self._regather(*layers[layer])
            self._prefetch(earlier[layer][0])
            if layer in rebuilt:
                self._regather(*earlier[layer])
            finished = self._backward(layer)
            for unit in reversed(layers[layer]):
                own = min(finished, memory.item_bytes * memory.size(unit).trainable) if unit.owners > 1 else finished
                self._reduce(unit, own)
                finished -= own
        if memory.size(counts.embedding).trainable:
            self._regather(counts.embedding)
        self._reduce(counts.rest if counts.is_tied else counts.embedding, self._backward(BEFORE))

    def _released(self, unit: Unit) -> int:
        """Give the bytes that a unit frees after its forward pass, and gathers again for its backward pass."""
        return self._memory.gathered_bytes(unit) if self._regathers else 0

    def _shard(self, unit: Unit) -> int:
        return self._memory.shard // unit.owners

    def _transfer_copies(self, unit: Unit) -> int:
        return self._memory.transfer_copies if self._shard(unit) > 1 else 0

    def _gather(self, unit: Unit) -> None:
        if (size := self._memory.gathered_bytes(unit)) and (self._regathers or self._is_first):
            buffer = size if self._shard(unit) > 1 else 0
            self._line.spike(buffer + size * self._transfer_copies(unit))
            self._line.add(buffer - self._gather_buffer)
            self._line.add(size)
            self._gather_buffer = buffer

    def _prefetch(self, unit: Unit) -> None:
        size = self._released(unit) if self._shard(unit) > 1 else 0
        self._line.add(size)
        self._line.spike(size * self._transfer_copies(unit))

    def _regather(self, unit: Unit, experts: Unit | None = None) -> None:
        """Take in a unit that is on its way, and then the experts that go with it."""
        self._line.spike(self._released(unit))
        self._line.add(0 if self._shard(unit) > 1 else self._released(unit))
        if experts:
            self._prefetch(experts)
            self._regather(experts)

    def _backward(self, part: ModelPart) -> float:
        """Run a part backward, and return the bytes of its gradients that wait to be reduced."""
        # In fp32 a whole gradient that stays is added to as it comes; in 16 bits, once its unit is done.
        adds_at_once = self._keeps_all and not self._is_first and self._memory.item_bytes == 4
        self._line.run(span := self._memory.activations.span(part, True, not adds_at_once))
        return 0 if adds_at_once else span.gradients

    def _reduce(self, unit: Unit, finished: float) -> None:
        memory, line, size = self._memory, self._line, self._memory.size(unit)
        buffer, shard = 4 * size.trainable, self._shard(unit)
        if self._keeps_all and memory.micro_batches > 1:
            line.spike(4 * size.largest_trainable if self._is_first and memory.item_bytes < 4 else 0)
            line.add((buffer if self._is_first else 0) - finished)
            if not self._is_last:
                return
            finished = buffer
        line.add(-memory.gathered_bytes(unit) if self._regathers or self._is_last else 0)
        if not buffer:
            return
        line.add(-self._reduce_buffer)
        line.add(buffer)
        line.add(-finished)
        # FSDP's reduction holds on to the unit's last whole gradient until it ends.
        last = next(entry for entry in reversed(unit.entries) if entry.is_trainable)
        lingering = last.rows * last.row_elements * finished / size.trainable if shard > 1 else 0
        line.spike(buffer / shard + buffer * self._transfer_copies(unit) + lingering)
        if self._is_first or self._keeps_all:
            line.add(self._gradient_item_bytes * size.trainable / shard)
        if self._is_last and memory.shard < memory.choice.layout.devices and memory.trained_bytes < 4:
            # Until the backward pass ends, a gradient that other groups share is held in both types.
            line.add((2 if self._gradient_item_bytes == 4 else 4) * size.trainable / shard)
        self._reduce_buffer = buffer
