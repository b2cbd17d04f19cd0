"""What ZeRO-3 holds, gathers and reduces on one device, for the planner."""

from collections.abc import Iterator
from functools import lru_cache

from launcher.engines.memory import EngineMemory
from launcher.engines.optim.optimizers import grouped_names
from launcher.engines.zero3_config import BUCKET_ELEMENTS
from launcher.engines.zero3_prefetch import Gathered, Parameter, replay_gathers
from launcher.hardware.allocator import pinning_waste
from launcher.planning.costs.parameter_counts import ParameterCounts, Unit
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import ModelPart, Timeline
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE


class Zero3Memory(EngineMemory):
    @classmethod
    def weight_item_bytes(cls, profile: ModelProfile) -> int:
        return profile.item_bytes if profile.precision == "bf16" and profile.trains_all else profile.trained_item_bytes

    def resident(self) -> dict[str, float]:
        resident = super().resident()
        # In DeepSpeed's bf16 mode the fp32 weights are the optimizer's.
        resident["weights"] -= self.trainable * (self.trained_bytes - self.item_bytes)
        if self.choice.offload == "all":  # Here too the optimizer steps on copies.
            resident["optimizer"] += 2 * self.trained_bytes * self.trainable
        elif self.choice.offload != "optimizer" and self.item_bytes < self.trained_bytes:
            resident["optimizer"] += self.trained_bytes * self.trainable
        return resident

    def offloaded(self) -> list[str]:
        return ["optimizer", "gradients"] if self.choice.offload == "optimizer" else super().offloaded()

    def host_extras(self, gradients: float) -> float:
        waste = _pinning_waste(self.profile, self.choice.offload, self.shard, self.optimizer)
        # Its flat gradient exists twice while it is pinned, before any state does.
        return waste + max(0, gradients - self.state_bytes * self.trainable)

    def loading_peak(self) -> float:
        return max(super().loading_peak(), self.counts.largest_bytes)

    @property
    def _bucket_bytes(self) -> int:
        return 4 * min(self.counts.largest_layer, BUCKET_ELEMENTS, self.counts.trainable)

    def training_peak(self, gradients: float) -> float:
        counts, bucket, is_split = self.counts, self._bucket_bytes, self.shard > 1
        line, waiting = Timeline(gradients + bucket), 0.0
        units = _units(counts)
        order = [(part, False) for part in units] + [(part, True) for part in reversed(units)]
        moments = _gathers(counts, self.item_bytes, prefetches=is_split and self.profile.on_gpus)
        # Reducing takes the result, a share of the input, and on gloo a copy of it.
        reducing = 1 / self.shard + self.transfer_copies
        for (part, is_backward), gathered in zip(order, moments, strict=True):
            span = self.activations.span(part, is_backward, False)
            line.spike(waiting + gathered.arriving if is_split else 0)
            line.add(gathered.running)
            line.spike(waiting * (1 + reducing))
            fills_bucket = is_backward and isinstance(part, int) and 2 * 4 * self.size(units[part]).trainable > bucket
            line.spike(span.peak + (bucket * (1 + reducing) if fills_bucket else 0))
            line.live += span.end - gathered.running
            # A gradient too large for the bucket is kept until the next one comes.
            waiting = span.gradients if not isinstance(part, int) and span.gradients > bucket else 0
        line.spike(max(waiting, bucket) * (1 + reducing))
        return line.peak

    def update_peak(self, gradients: float) -> float:
        """Price DeepSpeed's step: a group at a time, on a flat copy of its gradients unless the host keeps that."""
        group = self.trained_bytes * min(self.trainable, BUCKET_ELEMENTS + self.largest_trainable) if gradients else 0
        copies = (0 if self.choice.offloads_optimizer else 1) + (0 if self.profile.on_gpus else self.step_copies)
        return gradients + self._bucket_bytes + group * copies


def _units(counts: ParameterCounts) -> dict[ModelPart, Unit]:
    embedding, head = (counts.tied, counts.tied) if counts.is_tied else (counts.embedding, counts.head)
    return {BEFORE: embedding, **dict(enumerate(counts.layers)), AFTER: head}


@lru_cache(maxsize=8)
def _gathers(counts: ParameterCounts, trained_item_bytes: int, prefetches: bool) -> list[Gathered]:
    """Give what is gathered for each part of the model, forward and then backward."""
    modules = []
    for part, unit in _units(counts).items():
        owner = "tied" if counts.is_tied and isinstance(part, str) else part
        item_bytes = [trained_item_bytes if entry.is_trainable else entry.item_bytes for entry in unit.entries]
        sizes = enumerate(zip(unit.elements, item_bytes, strict=True))
        modules.append([Parameter((owner, at), elements, elements * each) for at, (elements, each) in sizes])
    backward = modules[::-1]
    if prefetches and not _units(counts)[BEFORE].size().trainable:  # A frozen embedding has no backward pass.
        backward[-1] = []
    ahead = counts.largest_layer if prefetches else 0
    return replay_gathers(modules + backward, prefetch_elements=ahead, live_elements=2 * counts.largest_layer)


@lru_cache(maxsize=8)
def _pinning_waste(profile: ModelProfile, offload: str, shard: int, optimizer: str) -> int:
    return pinning_waste(pinned_buffers(profile, offload, shard, optimizer))


def pinned_buffers(profile: ModelProfile, offload: str, shard: int, optimizer: str) -> Iterator[int]:
    counts, item_bytes = profile.counts, profile.trained_item_bytes
    groups = [
        [-(-counts.trained_tensors[name].numel() // shard) for name in names]
        for names in grouped_names(counts.trained_tensors, optimizer, counts.layers_name).values()
    ]
    yield item_bytes * sum(map(sum, groups))  # All gradients, while they are summed.
    for partitions in groups:
        for elements in _sub_groups(partitions):  # The weights that the optimizer steps, and their gradients again.
            yield from (item_bytes * elements, item_bytes * elements)
    if offload == "all":
        yield from (Zero3Memory.weight_item_bytes(profile) * sum(partitions) for partitions in groups)
        frozen = [entry for unit in counts.whole for entry in unit.entries if not entry.is_trainable]
        yield from (-(-entry.rows * entry.row_elements // shard) * entry.item_bytes for entry in frozen)


def _sub_groups(partitions: list[int]) -> Iterator[int]:
    """Give the sizes of DeepSpeed's sub-groups, each of which ends with the parameter that fills it."""
    elements = 0
    for size in partitions:
        elements += size
        if elements >= BUCKET_ELEMENTS:
            yield elements
            elements = 0
    if elements:
        yield elements
