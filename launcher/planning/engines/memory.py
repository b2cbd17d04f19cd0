"""The part of the memory model that all engines share: the peak of live tensors on one device.

A rank always holds its resident tensors: its share of the weights and of the optimizer state. On top of them comes the
highest of four phases: loading the weights, running micro-batches, the optimizer's step, and saving a checkpoint. Each
engine, such as FSDP, has a subclass that predicts the peak while micro-batches run. The subclass replays a trace: the
allocations and frees recorded while the model ran on fake tensors. It adds the buffers that the engine gathers, sends
and reduces. On a GPU, allowances for CUDA, NCCL and fragmentation are added last.

A forward-only job (an evaluation) has no gradients or optimizer state, and only two phases: loading and forward passes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from launcher.data.images.prefetching import IMAGES_AHEAD
from launcher.engines.optim.kinds import OPTIMIZERS
from launcher.hardware.allocator import pinned_bytes
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice
from launcher.planning.costs.parameter_counts import Unit, UnitSize
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import StageActivations, StageLoad, Timeline, parts_of
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE

# The predicted peak is multiplied by this margin, to cover small tensors and kernel workspaces. The prediction misses
# those, because it comes from running the model on fake tensors.
_MARGIN = 1.01
# Allowances for GPU memory that holds no tensors: the CUDA context, NCCL's buffers and fragmentation. shardfit does not
# measure these figures. docs/planning.md gives their sources.
CONTEXT_BYTES = 2**29
NCCL_GROUP_BYTES = 700 * 2**20
# NCCL's buffer memory for each NVLink peer in an all-to-all group: 32 channels of 12 MiB each.
NCCL_PEER_BYTES = 384 * 2**20
FRAGMENTATION = 0.12
# `FRAGMENTATION` adds 12% to the predicted peak, but fragmentation on the main CUDA stream takes only about 4%. The
# spare 8% can hold blocks that the allocator caches for other streams, so it is subtracted from `MemoryNeed.cached`.
_SPARE_FRAGMENTATION = 0.08


@dataclass(frozen=True)
class MemoryNeed:
    """A rank's predicted memory in bytes. `host` is host memory, and all other fields are device memory."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    overhead: int
    host: int
    # Extra bytes that the CUDA allocator caches for side streams if the GPU has room. A job still runs without that
    # room, but more slowly, because the allocator has to synchronize and free cached blocks again and again.
    cached: int = 0

    @property
    def total(self) -> int:
        return self.peak + self.overhead

    @property
    def activations(self) -> int:
        """The peak bytes besides weights, gradients and optimizer state: activations, gathered weights and the like."""
        return max(0, self.peak - self.weights - self.gradients - self.optimizer)


class EngineMemory(ABC):
    """Predicts the memory of one rank, which holds `layers` as pipeline stage number `stage`.

    An engine without pipeline parallelism is treated as a single stage that holds all layers.
    """

    # How many process groups the engine makes, besides the groups for the layout's parallel dimensions.
    extra_groups = 0

    def __init__(
        self, profile: ModelProfile, choice: Choice, optimizer: str, stage: int, layers: range, load: StageLoad
    ) -> None:
        self.profile = profile
        self.counts = profile.counts
        self.choice = choice
        self.optimizer = optimizer
        self.optimizer_memory = OPTIMIZERS[optimizer].memory_in(profile.precision)
        self.stage = stage
        self.layers = layers
        self.micro_batches = load.micro_batches
        self._image_tokens_per_step = (
            load.micro_batches * load.tokens * (profile.images.most_share if profile.images else 0)
        )
        self._nvlink_ranks = load.nvlink_ranks
        self.is_first = stage == 0
        self.is_last = stage == choice.layout.pipeline - 1
        self.shard_size = choice.layout.shard
        # A teacher's output head is neither sharded nor offloaded.
        other_head = profile.objective.other_head
        self._other_head_bytes = other_head.nbytes if other_head and self.is_last else 0
        # Bytes per element of the trainable weights. `trained_item_bytes` is for the dtype in which they are stored,
        # and `item_bytes` is for the dtype in which the engine passes them to a layer.
        self.trained_item_bytes = profile.trained_item_bytes
        self.item_bytes = self.weight_item_bytes(profile)
        self.activations = StageActivations(profile, choice, layers, load, self.item_bytes)
        # The number of temporary copies that a collective makes of its data: one with gloo, and none with NCCL.
        self.transfer_copies = 1 if self.shard_size > 1 and not profile.on_gpus else 0
        self._unit_sizes = [self.size(unit) for unit in self.counts.on_stage(layers, self.is_first, self.is_last)]
        # The number of trainable elements on this rank: in total, and in this rank's shard of the largest parameter.
        self.trainable = sum(size.trainable for size in self._unit_sizes) / self.shard_size
        self.largest_trainable = max(size.largest_trainable for size in self._unit_sizes) / self.shard_size

    @classmethod
    def weight_item_bytes(cls, profile: ModelProfile) -> int:
        """Return the bytes per element of a trainable weight, in the dtype in which the engine hands it to a layer."""
        return profile.trained_item_bytes

    @classmethod
    def row_multiple(cls, layout: Layout) -> int:
        """Return N, where the engine pads each parameter's first dimension to a multiple of N."""
        return 1

    def size(self, unit: Unit) -> UnitSize:
        return unit.size(self.row_multiple(self.choice.layout) // unit.expert_parallel_size)

    def gathered_bytes(self, unit: Unit) -> int:
        """Return the bytes allocated by all-gathering `unit`, a group of parameters such as one decoder layer's."""
        return self.size(unit).bytes(self.item_bytes)

    @abstractmethod
    def training_peak(self, gradient_bytes: float) -> float:
        """Return the peak bytes while micro-batches run, including gradients but not weights or optimizer state."""

    def forward_peak(self) -> float:
        """Return the peak bytes of forward passes under `no_grad`, not counting the weights."""
        timeline = Timeline()
        self._run_forward(timeline)
        return timeline.peak

    def update_peak(self, gradient_bytes: float) -> float:
        """Return the peak bytes of the optimizer's step, including gradients but not weights or optimizer state."""
        if self.profile.on_gpus:
            return gradient_bytes
        # On the CPU, computing the norm of a bf16 gradient makes a temporary fp32 copy of the gradient.
        norm_copies = 1 if self.trained_item_bytes < 4 else 0
        copies = max(self.optimizer_memory.step_copies, norm_copies)
        return gradient_bytes + copies * 4 * self.largest_trainable

    def loading_peak(self) -> float:
        """Return the peak temporary bytes while the weights are loaded, not counting the loaded weights.

        Quantizing a weight needs a copy of it in the compute dtype. In a job without GPUs, the copy that was read from
        disk counts too.
        """
        copies = 1 if self.profile.on_gpus else 2
        return self.counts.largest_quantized * (copies * self.profile.item_bytes + 1)

    def resident(self) -> dict[str, float]:
        """Return the bytes of the rank's "weights", "gradients" and "optimizer" state, whether offloaded or not."""
        weights = sum(size.bytes(self.trained_item_bytes) for size in self._unit_sizes) / self.shard_size
        state_bytes = self.optimizer_memory.state_bytes
        state = state_bytes * self.trainable
        if self.optimizer == "adamw8bit":  # Parameters outside the decoder layers keep fp32 state.
            in_layers = sum(self.size(self.counts.layers[layer]).trainable for layer in self.layers)
            state += (8 - state_bytes) * (self.trainable - in_layers / self.shard_size)
        if self.choice.offload == "optimizer":  # The host keeps copies of the trainable weights and their gradients.
            state += 2 * self.trained_item_bytes * self.trainable
        return {"weights": weights, "gradients": self.trained_item_bytes * self.trainable, "optimizer": state}

    def resident_bytes(self) -> float:
        """Return the bytes of the weights, gradients and optimizer state that stay on the device.

        This is a lower bound on the peak, and can be computed without tracing the model.
        """
        offloaded = self.offloaded() if self.profile.on_gpus else []
        on_device = sum(size for kind, size in self._resident_in_this_job().items() if kind not in offloaded)
        return on_device + sum(self._resident_for_tower().values()) + self._other_head_bytes

    def _resident_for_tower(self) -> dict[str, float]:
        """Return the bytes of the vision tower's "weights", "gradients" and "optimizer" state on this rank.

        The weights and gradients are replicated. Only the optimizer state is sharded over the ranks.
        """
        tower = self.profile.tower
        trains = tower and tower.trainable and not self.profile.is_forward_only
        if not tower or not (trains or self.profile.uses_images(self.layers)):
            return {"weights": 0, "gradients": 0, "optimizer": 0}
        if not trains:
            return {"weights": tower.weight_bytes, "gradients": 0, "optimizer": 0}
        state_bytes = 8 if self.optimizer == "adamw8bit" else self.optimizer_memory.state_bytes
        owned = max(tower.trainable / self.choice.layout.devices, tower.largest_trainable)
        gradients = self.trained_item_bytes * tower.trainable
        return {"weights": tower.weight_bytes, "gradients": gradients, "optimizer": state_bytes * owned}

    def _decoded_image_bytes(self) -> float:
        """Return the host memory of the decoded images that wait for the vision tower's forward or backward pass."""
        tower = self.profile.tower
        images = self.profile.images
        if not (tower and images and self.profile.uses_images(self.layers)):
            return 0
        tokens = min(IMAGES_AHEAD * images.mean_tokens, self._image_tokens_per_step)
        if tower.backward_peak:
            in_flight = min(self.choice.layout.pipeline - self.stage, self.micro_batches)
            tokens = min(tokens + in_flight * self.activations.image_tokens, self._image_tokens_per_step)
        return tokens * tower.input_bytes / images.largest_tokens

    def _resident_in_this_job(self) -> dict[str, float]:
        resident = self.resident()
        return resident | {"gradients": 0, "optimizer": 0} if self.profile.is_forward_only else resident

    def offloaded(self) -> list[str]:
        """List the keys of `resident()` whose tensors are in host memory."""
        if self.choice.offload == "all":
            return ["weights", "gradients", "optimizer"]
        return ["optimizer"] if self.choice.offload == "optimizer" else []

    def host_extras(self, gradient_bytes: float) -> float:
        """Return the host memory overhead of optimizer offloading in bytes, such as the padding of pinned buffers."""
        return 0

    def cached_on_side_streams(self, gradient_bytes: float) -> float:
        """Return the bytes that the CUDA allocator caches for side streams. Activations cannot reuse that memory."""
        return 0

    def kept_between_steps(self, gradient_bytes: float) -> float:
        """Return the bytes that stay allocated after `Engine.free_buffers`, besides weights and optimizer state."""
        return gradient_bytes

    @property
    def holds_whole_weights(self) -> bool:
        """Whether the weights of this rank's layers are unsharded, and on its device."""
        return self.shard_size == 1 and not (self.profile.on_gpus and "weights" in self.offloaded())

    def peak_between_steps(self, extra_bytes: float) -> int:
        """Return the peak of live tensors if `extra_bytes` are allocated between two steps, as for generating."""
        resident = self.resident()
        if self.profile.on_gpus:
            resident |= dict.fromkeys(self.offloaded(), 0)
        held = resident["weights"] + resident["optimizer"] + self.kept_between_steps(resident["gradients"])
        held += self.counts.buffer_bytes + sum(self._resident_for_tower().values()) + self._other_head_bytes
        return int(_MARGIN * (held + extra_bytes))

    def with_overhead(self, peak: int) -> int:
        return peak + (self._overhead(peak) if self.profile.on_gpus else 0)

    def room_between_steps(self, capacity: float) -> float:
        """Return the most bytes that can be allocated between two steps, on a device with `capacity` bytes."""
        growth = _MARGIN * (1 + FRAGMENTATION if self.profile.on_gpus else 1)
        return (capacity - self.with_overhead(self.peak_between_steps(0))) / growth

    def need_with(self, need: MemoryNeed, extra_bytes: float) -> MemoryNeed:
        """Return the training's `need`, raised if allocating `extra_bytes` between two steps has a higher peak."""
        peak = self.peak_between_steps(extra_bytes)
        if peak <= need.peak:
            return need
        total = self.with_overhead(peak)
        # The allocator's cache is emptied before such a phase, so it adds only to the training's peak.
        return replace(need, peak=peak, overhead=total - peak, cached=max(0, need.total + need.cached - total))

    def need(self) -> MemoryNeed:
        """Predict the rank's memory, on its device and on the host."""
        profile = self.profile
        resident = self._resident_in_this_job()
        offloaded = self.offloaded()
        hidden_bytes = self.activations.hidden_bytes
        in_flight = min(self.choice.layout.pipeline - self.stage, self.micro_batches)
        offloaded_inputs = in_flight * len(self.activations.offloaded)

        host = sum(resident[kind] for kind in offloaded) + offloaded_inputs * pinned_bytes(hidden_bytes)
        if self.choice.offloads_optimizer:
            host += self.host_extras(resident["gradients"])
        if profile.on_gpus:
            resident |= dict.fromkeys(offloaded, 0)

        resident["weights"] += self._other_head_bytes
        gradient_bytes = resident["gradients"]
        running = resident["optimizer"] + self._running_peak(gradient_bytes)
        if not profile.has_host_apart:
            running += offloaded_inputs * hidden_bytes
        if profile.has_host_apart:
            host += self._decoded_image_bytes()
        else:
            running += self._decoded_image_bytes()
        for_tower = self._resident_for_tower()
        always = resident["weights"] + self.counts.buffer_bytes + sum(for_tower.values())
        peak = _MARGIN * (always + max(running, self.loading_peak()))
        resident = {kind: size + for_tower[kind] for kind, size in resident.items()}

        side_streams = self.cached_on_side_streams(gradient_bytes) if profile.on_gpus else 0
        return MemoryNeed(
            peak=int(peak),
            weights=int(resident["weights"]),
            gradients=int(resident["gradients"]),
            optimizer=int(resident["optimizer"]),
            overhead=self._overhead(peak) if profile.on_gpus else 0,
            host=int(host) if profile.on_gpus else 0,
            cached=int(max(0, side_streams - _SPARE_FRAGMENTATION * peak)),
        )

    def _running_peak(self, gradient_bytes: float) -> float:
        """Return the peak bytes once the base model is loaded, not counting weights or optimizer state.

        For training, this is the highest of three peaks: micro-batches, the optimizer's step and saving a checkpoint.
        """
        if self.profile.is_forward_only:
            # Evaluating a checkpoint reads its trained tensors one at a time, each whole and in fp32. They are read
            # into host memory, so they add to the device's peak only in a job without GPUs.
            reading_peak = 0 if self.profile.on_gpus else 4 * self.largest_trainable * self.shard_size
            return max(self.forward_peak(), reading_peak)
        # Saving a sharded model gathers one tensor at a time, and gathering briefly holds two full copies of the
        # tensor.
        saving_peak = 2 * self.largest_trainable * self.shard_size * self.item_bytes if self.shard_size > 1 else 0
        return max(self.training_peak(gradient_bytes), self.update_peak(gradient_bytes), saving_peak)

    def _overhead(self, peak: float) -> int:
        """Return the GPU memory that holds no tensors: the CUDA context, NCCL's buffers and fragmentation."""
        layout = self.choice.layout
        # Count the NCCL process groups. The world group is counted even for a job with one GPU, so that the prediction
        # per GPU is the same for one GPU as for several that each hold a full copy of the model.
        groups = 1 + sum([layout.context > 1, 1 < layout.shard < layout.devices]) + self.extra_groups
        if layout.expert > 1:
            # Expert parallelism adds a process group for its all-to-alls. It adds one more if the experts are also
            # sharded, and one more if they are replicated.
            groups += 1 + sum([layout.expert < layout.shard, layout.shard < layout.devices])
        peers = self._all_to_all_peers()
        return int(CONTEXT_BYTES + NCCL_GROUP_BYTES * groups + NCCL_PEER_BYTES * peers + FRAGMENTATION * peak)

    def _all_to_all_peers(self) -> int:
        """Count this rank's NVLink peers in all of its all-to-all groups. NCCL keeps buffers for each peer."""
        layout = self.choice.layout
        exchanges_heads = self.choice.uses_ulysses or bool(self.profile.traits.recurrent)
        group_sizes = (layout.expert, layout.context if exchanges_heads else 1)
        return sum(min(size, self._nvlink_ranks) - 1 for size in group_sizes)

    def run_micro_batch(self, timeline: Timeline, keeps_gradients: bool) -> float:
        """Record on `timeline` what one micro-batch allocates and frees in its forward and backward passes.

        All-gathered weights are not included, so this suits only an engine that gathers none. Returns the bytes that
        the forward pass saves for the backward pass.
        """
        hidden_bytes = self.activations.hidden_bytes
        start = timeline.live
        self._run_forward(timeline)
        if not self.is_last:
            # The allocations and frees were recorded on a model with no pipeline stages, where the embedding's output
            # is freed while the head and the loss run. This stage runs neither, so subtract that output's bytes here.
            timeline.live -= hidden_bytes
        saved = timeline.live - start

        # Pipeline stages exchange tensors that are padded to one fixed shape. The gradient from the next stage is
        # copied out of such a tensor, so count that copy.
        if not self.is_last:
            timeline.add(hidden_bytes)
        for part in reversed(parts_of(self.layers, self._runs_embedding, self.is_last)):
            timeline.run(self.activations.span(part, is_backward=True, keeps_gradients=keeps_gradients))
            if part == AFTER and not self._runs_embedding and not keeps_gradients:
                # The allocations were recorded on a model with no pipeline stages. If its weights are tied, that model
                # holds the head's weight gradient until the embedding's backward pass. This stage runs the head but not
                # the embedding, so it frees that gradient straight away.
                timeline.live -= self.trained_item_bytes * self.size(self.counts.tied).trainable
        return saved

    @property
    def _runs_embedding(self) -> bool:
        return self.is_first or self.profile.traits.flow.feeds_layers

    def _run_forward(self, timeline: Timeline) -> None:
        if not self._runs_embedding:
            # A pipeline stage that does not run the embedding allocates zeros in place of the embedding's output. It
            # also allocates the layers' positional inputs, such as the rotary cosines and sines.
            hidden_bytes = self.activations.hidden_bytes
            timeline.add(max(hidden_bytes, self.activations.span(BEFORE).end - hidden_bytes))
        for part in parts_of(self.layers, self._runs_embedding, self.is_last):
            timeline.run(self.activations.span(part))
