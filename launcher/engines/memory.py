"""The peak of live tensors on one device: the part that all engines share. Each engine's file has the rest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from launcher.hardware.allocator import pinned_bytes
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice
from launcher.planning.costs.parameter_counts import Size, Unit
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import StageActivations, StageLoad, Timeline, parts_of
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE

# Bytes of state per trainable parameter, and the temporary fp32 copies of one tensor that a step makes on the CPU.
_OPTIMIZERS: dict[str, tuple[float, float]] = {"adamw": (8, 0), "adamw8bit": (2.03, 5), "lion": (4, 3), "sgd": (0, 0)}
# The same in bf16, with each weight's compensation.
_COMPENSATED: dict[str, tuple[float, float]] = {"adamw": (6, 0.5), "lion": (4, 0.5), "sgd": (2, 0)}
# For the small tensors and kernel workspaces that a trace cannot see.
_MARGIN = 1.01
# Allowances for what is not a tensor. None is measured here; docs/planning.md gives their sources.
CONTEXT_BYTES = 2**29
NCCL_GROUP_BYTES = 700 * 2**20
# Over NVLink, NCCL connects all 32 channels to each peer of an all-to-all, at 12 MiB each.
NCCL_PEER_BYTES = 384 * 2**20
FRAGMENTATION = 0.12
# The part of that allowance which the main stream's cache leaves for the others.
_SPARE_FRAGMENTATION = 0.08


@dataclass(frozen=True)
class MemoryNeed:
    """Bytes on one device, and what that rank keeps in host memory."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    overhead: int
    host: int
    # What the allocator's cache takes beyond `overhead` while there is room. Without room, it has to wait for the
    # device and give some back, again and again.
    cached: int = 0

    @property
    def total(self) -> int:
        return self.peak + self.overhead

    @property
    def activations(self) -> int:
        """The rest of the peak: activations, gathered weights and every other short-lived tensor."""
        return max(0, self.peak - self.weights - self.gradients - self.optimizer)


class EngineMemory(ABC):
    """Predicts the memory of a rank of pipeline stage `stage`, which holds `layers`."""

    # The process groups that the engine makes, beyond those of the layout's degrees.
    extra_groups = 0

    def __init__(
        self, profile: ModelProfile, choice: Choice, optimizer: str, stage: int, layers: range, load: StageLoad
    ) -> None:
        self.profile, self.counts, self.choice, self.optimizer = profile, profile.counts, choice, optimizer
        self._nvlink_ranks = load.nvlink_ranks
        self.stage, self.layers, self.micro_batches = stage, layers, load.micro_batches
        self.is_first, self.is_last = stage == 0, stage == choice.layout.pipeline - 1
        self.shard, self.trained_bytes = choice.layout.shard, profile.trained_item_bytes
        self.item_bytes = self.weight_item_bytes(profile)
        self.activations = StageActivations(profile, choice, layers, load, self.item_bytes)
        optimizers = _COMPENSATED if profile.precision == "bf16-pure" else _OPTIMIZERS
        self.state_bytes, self.step_copies = optimizers[optimizer]
        # How many copies are made of what is gathered or reduced: one by gloo, none by NCCL.
        self.transfer_copies = 1 if self.shard > 1 and not profile.on_gpus else 0
        self._sizes = [self.size(unit) for unit in self.counts.on_stage(layers, self.is_first, self.is_last)]
        self.trainable = sum(size.trainable for size in self._sizes) / self.shard
        self.largest_trainable = max(size.largest_trainable for size in self._sizes) / self.shard

    @classmethod
    def weight_item_bytes(cls, profile: ModelProfile) -> int:
        """Give the size of an element of a trainable weight, as the engine hands it to a layer."""
        return profile.trained_item_bytes

    @classmethod
    def row_multiple(cls, layout: Layout) -> int:
        """Give the number to whose multiples the engine pads each parameter's rows."""
        return 1

    def size(self, unit: Unit) -> Size:
        return unit.size(self.row_multiple(self.choice.layout) // unit.owners)

    def gathered_bytes(self, unit: Unit) -> int:
        return self.size(unit).bytes(self.item_bytes)

    @abstractmethod
    def training_peak(self, gradients: float) -> float:
        """Give the most that a step's micro-batches add to the weights and optimizer state, `gradients` included."""

    def update_peak(self, gradients: float) -> float:
        """Give the same for the optimizer's step. The CPU takes a bf16 gradient's norm from a copy in fp32."""
        copies = max(self.step_copies, 1 if self.trained_bytes < 4 else 0)
        return gradients + (0 if self.profile.on_gpus else copies * 4 * self.largest_trainable)

    def loading_peak(self) -> float:
        """Give the same for loading. Quantizing takes a tensor in the compute type, and on the CPU as it was read."""
        copies = 1 if self.profile.on_gpus else 2
        return self.counts.largest_quantized * (copies * self.profile.item_bytes + 1)

    def resident(self) -> dict[str, float]:
        """Give the bytes of weights, gradients and optimizer state that the rank holds, on the device or off it."""
        weights = sum(size.bytes(self.trained_bytes) for size in self._sizes) / self.shard
        state = self.state_bytes * self.trainable
        if self.optimizer == "adamw8bit":  # What lies outside the layers keeps fp32 state.
            in_layers = sum(self.size(self.counts.layers[layer]).trainable for layer in self.layers)
            state += (8 - self.state_bytes) * (self.trainable - in_layers / self.shard)
        if self.choice.offload == "optimizer":  # The host has its own copy of the weights and of their gradients.
            state += 2 * self.trained_bytes * self.trainable
        return {"weights": weights, "gradients": self.trained_bytes * self.trainable, "optimizer": state}

    def offloaded(self) -> list[str]:
        """List the kinds of `resident` that are in host memory."""
        return {"optimizer": ["optimizer"], "all": ["weights", "gradients", "optimizer"]}.get(self.choice.offload, [])

    def host_extras(self, gradients: float) -> float:
        """Give the host memory that offloading the optimizer takes beyond the tensors themselves."""
        return 0

    def cached_on_side_streams(self, gradients: float) -> float:
        """Give the free memory that other CUDA streams keep in their caches, where activations cannot use it."""
        return 0

    def need(self) -> MemoryNeed:
        profile, resident, offloaded = self.profile, self.resident(), self.offloaded()
        in_flight = min(self.choice.layout.pipeline - self.stage, self.micro_batches)
        buffers, hidden = in_flight * len(self.activations.offloaded), self.activations.hidden_bytes
        host = sum(resident[kind] for kind in offloaded) + buffers * pinned_bytes(hidden)
        if self.choice.offloads_optimizer:
            host += self.host_extras(resident["gradients"])
        if profile.on_gpus:
            resident |= dict.fromkeys(offloaded, 0)
        gradients = resident["gradients"]
        # Saving gathers one tensor at a time, which exists twice while it is put together.
        saving = 2 * self.largest_trainable * self.shard * self.item_bytes if self.shard > 1 else 0
        running = resident["optimizer"] + max(self.training_peak(gradients), self.update_peak(gradients), saving)
        if not profile.has_host_apart:
            running += buffers * hidden
        peak = _MARGIN * (resident["weights"] + self.counts.buffer_bytes + max(running, self.loading_peak()))
        kinds = {kind: int(size) for kind, size in resident.items()}
        overhead, host = (self._overhead(peak), host) if profile.on_gpus else (0, 0)
        side_streams = self.cached_on_side_streams(gradients) if profile.on_gpus else 0
        cached = max(0, side_streams - _SPARE_FRAGMENTATION * peak)
        return MemoryNeed(int(peak), **kinds, overhead=overhead, host=int(host), cached=int(cached))

    def _overhead(self, peak: float) -> int:
        layout = self.choice.layout
        # The first is counted for one device too, so that a copy's need is the same on any number of them.
        groups = 1 + sum([layout.context > 1, 1 < layout.shard < layout.devices]) + self.extra_groups
        if layout.expert > 1:  # One to trade tokens, and those that shard and repeat each rank's experts.
            groups += 1 + sum([layout.expert < layout.shard, layout.shard < layout.devices])
        peers = self._all_to_all_peers()
        return int(CONTEXT_BYTES + NCCL_GROUP_BYTES * groups + NCCL_PEER_BYTES * peers + FRAGMENTATION * peak)

    def _all_to_all_peers(self) -> int:
        """Count the peers over NVLink with which this rank has buffers of its own, in all its groups."""
        layout = self.choice.layout
        trades_heads = self.choice.uses_ulysses or bool(self.profile.traits.recurrent)
        sizes = layout.expert, layout.context if trades_heads else 1
        return sum(min(size, self._nvlink_ranks) - 1 for size in sizes)

    def run_micro_batch(self, line: Timeline, keeps_gradients: bool) -> float:
        """Put one micro-batch on `line`, with no weights gathered. Returns what it keeps for its backward pass."""
        embeds = self.is_first or self.profile.traits.flow.feeds_layers
        parts = parts_of(self.layers, embeds, self.is_last)
        hidden, start = self.activations.hidden_bytes, line.live
        if not embeds:  # It still makes positions, and zeros in place of the embeddings.
            line.add(max(hidden, self.activations.span(BEFORE).end - hidden))
        for part in parts:
            line.run(self.activations.span(part))
        if not self.is_last:  # The trace frees the embeddings after the layers.
            line.live -= hidden
        kept = line.live - start
        line.add(0 if self.is_last else hidden)  # The gradient that arrives is copied out of its padding.
        for part in reversed(parts):
            line.run(self.activations.span(part, True, keeps_gradients))
            if part == AFTER and not embeds and not keeps_gradients:
                # In the trace, a tied head's gradient waits for the embedding's.
                line.live -= self.trained_bytes * self.size(self.counts.tied).trainable
        return kept
