"""Planning for DeepSpeed's ZeRO-3.

A rank holds a flat partition of every parameter and of its gradient, and one bucket in which new gradients wait to be
reduce-scattered. `zero3_prefetch.py` simulates DeepSpeed's prefetching to find which weights are gathered at each
moment. The memory in use at that moment includes those weights, the activations (measured by tracing the model on fake
tensors), and the buffers of any reduce-scatter in progress. The peak is the highest such total.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from typing import ClassVar

from launcher.engines.optim.optimizers import grouped_names
from launcher.engines.zero3_config import BUCKET_ELEMENTS, asked_offload, deepspeed_config, read_user_config
from launcher.errors import BadInput, Refusal
from launcher.hardware.allocator import pinning_waste
from launcher.hardware.devices import Hardware
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Choice, Plan
from launcher.planning.costs.parameter_counts import ParameterCounts, Unit
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import ModelPart, Timeline
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE
from launcher.planning.engines.memory import EngineMemory
from launcher.planning.engines.rules import OFFLOADS, EngineRules
from launcher.planning.engines.zero3_prefetch import Gathered, Parameter, replay_gathers
from launcher.recipe.schema import Recipe, StrategySection


class Zero3Memory(EngineMemory):
    @classmethod
    def weight_item_bytes(cls, profile: ModelProfile) -> int:
        uses_bf16_mode = profile.precision == "bf16" and profile.trains_all
        return profile.item_bytes if uses_bf16_mode else profile.trained_item_bytes

    def resident(self) -> dict[str, float]:
        resident = super().resident()
        # In DeepSpeed's bf16 mode, the fp32 master weights count as optimizer state.
        resident["weights"] -= self.trainable * (self.trained_item_bytes - self.item_bytes)
        if self.choice.offload == "all":
            # The host keeps its own copies of the trainable weights and their gradients, as under offload=optimizer.
            resident["optimizer"] += 2 * self.trained_item_bytes * self.trainable
        elif self.choice.offload != "optimizer" and self.item_bytes < self.trained_item_bytes:
            resident["optimizer"] += self.trained_item_bytes * self.trainable
        return resident

    def offloaded(self) -> list[str]:
        return ["optimizer", "gradients"] if self.choice.offload == "optimizer" else super().offloaded()

    def host_extras(self, gradient_bytes: float) -> float:
        waste = _pinning_waste(self.profile, self.choice.offload, self.shard_size, self.optimizer)
        # DeepSpeed briefly holds two copies of its flat gradient buffer while pinning it. That happens before the
        # optimizer state is allocated, so the second copy can use the memory that is budgeted for that state. Add only
        # the part of the copy that does not fit there.
        return waste + max(0, gradient_bytes - self.optimizer_memory.state_bytes * self.trainable)

    def loading_peak(self) -> float:
        return max(super().loading_peak(), self.counts.largest_bytes)

    @property
    def _bucket_bytes(self) -> int:
        return 4 * min(self.counts.largest_layer, BUCKET_ELEMENTS, self.counts.trainable)

    def kept_between_steps(self, gradient_bytes: float) -> float:
        return gradient_bytes + self._bucket_bytes

    def training_peak(self, gradient_bytes: float) -> float:
        bucket = self._bucket_bytes
        is_sharded = self.shard_size > 1
        units = _units(self.counts)
        passes = [(part, False) for part in units] + [(part, True) for part in reversed(units)]
        gathers = _gathers(self.counts, self.item_bytes, prefetches=is_sharded and self.profile.on_gpus)
        # Reduce-scattering N bytes of gradients allocates `reducing * N` bytes: N for the input, N / shard_size for
        # this rank's output, and with gloo another N for a temporary copy.
        reducing = 1 + (1 / self.shard_size + self.transfer_copies)

        timeline = Timeline(gradient_bytes + bucket)
        # The size in bytes of a gradient that is too large for DeepSpeed's reduction bucket. Such a gradient stays in
        # memory until the next gradient is computed.
        oversized = 0.0
        for (part, is_backward), gathered in zip(passes, gathers, strict=True):
            span = self.activations.span(part, is_backward, keeps_gradients=False)
            is_layer = isinstance(part, int)
            if is_sharded:
                timeline.spike(oversized + gathered.arriving)
            timeline.add(gathered.running)
            timeline.spike(oversized * reducing)
            fills_bucket = is_backward and is_layer and 2 * 4 * self.size(units[part]).trainable > bucket
            timeline.spike(span.peak + (bucket * reducing if fills_bucket else 0))
            timeline.live += span.end - gathered.running
            oversized = span.gradients if not is_layer and span.gradients > bucket else 0
        timeline.spike(max(oversized, bucket) * reducing)
        return timeline.peak

    def forward_peak(self) -> float:
        is_sharded = self.shard_size > 1
        gathers = _gathers(self.counts, self.item_bytes, prefetches=is_sharded and self.profile.on_gpus)
        timeline = Timeline()
        # `gathers` has one entry for each model part's forward pass, and then one for each part's backward pass. `zip`
        # stops after the forward entries.
        for (part, unit), gathered in zip(_units(self.counts).items(), gathers, strict=False):
            span = self.activations.span(part)
            # gloo makes a temporary copy of all-gathered weights, and frees it on another thread. So the copy may still
            # exist while this part of the model runs, and is counted in both `spike` calls below.
            gloo_copy = self.transfer_copies * self.gathered_bytes(unit)
            if is_sharded:
                timeline.spike(gathered.arriving + gloo_copy)
            timeline.spike(gathered.running + gloo_copy + span.peak)
            timeline.live += span.end
        return timeline.peak

    def update_peak(self, gradient_bytes: float) -> float:
        """Return the peak bytes of DeepSpeed's optimizer step, which updates one sub-group of parameters at a time.

        DeepSpeed makes a flat copy of the sub-group's gradients. If the optimizer is offloaded, that copy is on the
        host and is not counted here.
        """
        sub_group_elements = min(self.trainable, BUCKET_ELEMENTS + self.largest_trainable) if gradient_bytes else 0
        flat_copies = 0 if self.choice.offloads_optimizer else 1
        step_copies = 0 if self.profile.on_gpus else self.optimizer_memory.step_copies
        sub_group_bytes = self.trained_item_bytes * sub_group_elements
        return gradient_bytes + self._bucket_bytes + sub_group_bytes * (flat_copies + step_copies)


class Zero3Rules(EngineRules):
    memory = Zero3Memory
    offloads = OFFLOADS
    refused_optimizations: ClassVar[dict[str, str]] = {
        "pair_layers": "runs layers in an order that DeepSpeed cannot gather"
    }

    def shard_sizes(self, settings: StrategySection, hardware: Hardware) -> list[int]:
        return [len(hardware.devices)]

    def weight_transfers(self, choice: Choice, is_first: bool, is_last: bool) -> tuple[int, int]:
        return 2, 1

    def complete(self, plan: Plan, recipe: Recipe, spec: ModelSpec, counts: ParameterCounts) -> Plan:
        return replace(plan, deepspeed=deepspeed_config(recipe, plan, read_user_config(recipe), counts.largest_layer))

    def check(self, recipe: Recipe, hardware: Hardware) -> None:
        if hardware.is_real and find_spec("deepspeed") is None:
            raise BadInput("strategy=zero3 needs DeepSpeed: pip install deepspeed")
        stage = read_user_config(recipe).get("zero_optimization.stage", 3)
        if stage != 3:
            consequence = "which keeps a whole copy of the weights on each device"
            raise Refusal("replicates", f"{recipe.strategy.config} sets ZeRO stage {stage}, {consequence}.")

    def check_precision(self, recipe: Recipe) -> None:
        offload = asked_offload(read_user_config(recipe)) or recipe.strategy.offload
        if recipe.train.precision == "bf16-pure" and (recipe.method.name != "full" or offload in ("optimizer", "all")):
            message = "DeepSpeed trains in bf16-pure only with method=full and its optimizer on the device."
            raise Refusal("unsupported", message)

    def automatic_offloads(self, recipe: Recipe, has_room_on_host: bool) -> tuple[str, ...]:
        if asked := asked_offload(read_user_config(recipe)):
            return (asked,)
        offloads = super().automatic_offloads(recipe, has_room_on_host)
        if recipe.train.precision == "bf16-pure":  # In pure bf16, DeepSpeed cannot offload the optimizer.
            return tuple(offload for offload in offloads if offload in ("none", "activations"))
        return offloads


def _units(counts: ParameterCounts) -> dict[ModelPart, Unit]:
    """Map each part of the model, in forward order, to the parameters that DeepSpeed gathers for it."""
    embedding = counts.tied if counts.is_tied else counts.embedding
    head = counts.tied if counts.is_tied else counts.head
    return {BEFORE: embedding, **dict(enumerate(counts.layers)), AFTER: head}


@lru_cache(maxsize=8)
def _gathers(counts: ParameterCounts, trained_item_bytes: int, prefetches: bool) -> list[Gathered]:
    """Return the bytes of all-gathered weights that a rank holds as each part of the model runs.

    The parts are the embedding, each layer and the head. The list has one entry per part for the forward pass, and then
    one per part, in reverse order, for the backward pass.
    """
    units = _units(counts)
    forward = []
    for part, unit in units.items():
        owner = "tied" if counts.is_tied and isinstance(part, str) else part
        module = []
        for index, parameter in enumerate(unit.parameters):
            item_bytes = trained_item_bytes if parameter.is_trainable else parameter.item_bytes
            module.append(Parameter((owner, index), parameter.elements, parameter.elements * item_bytes))
        forward.append(module)
    backward = forward[::-1]
    if prefetches and not units[BEFORE].size().trainable:
        # A frozen embedding has no backward pass, so DeepSpeed does not prefetch its weights for one.
        backward[-1] = []
    return replay_gathers(
        forward + backward,
        prefetch_elements=counts.largest_layer if prefetches else 0,
        live_elements=2 * counts.largest_layer,
    )


@lru_cache(maxsize=8)
def _pinning_waste(profile: ModelProfile, offload: str, shard_size: int, optimizer: str) -> int:
    return pinning_waste(pinned_buffers(profile, offload, shard_size, optimizer))


def pinned_buffers(profile: ModelProfile, offload: str, shard_size: int, optimizer: str) -> Iterator[int]:
    """Yield the size in bytes of each buffer that DeepSpeed pins on a rank."""
    counts = profile.counts
    item_bytes = profile.trained_item_bytes
    # For each optimizer parameter group, the number of elements in this rank's partition of each parameter.
    groups = [
        [-(-counts.trained_tensors[name].numel() // shard_size) for name in names]
        for names in grouped_names(counts.trained_tensors, optimizer, counts.layers_name).values()
    ]
    yield item_bytes * sum(map(sum, groups))  # The buffer in which all gradients accumulate.
    for partitions in groups:
        for elements in _sub_groups(partitions):
            # The host's copy of the weights of one sub-group: a set of parameters that the optimizer updates together.
            yield item_bytes * elements
            # A copy of those parameters' gradients, in addition to the buffer in which all gradients accumulate.
            yield item_bytes * elements
    if offload == "all":
        for partitions in groups:
            yield Zero3Memory.weight_item_bytes(profile) * sum(partitions)
        for unit in counts.whole:
            for parameter in unit.parameters:
                if not parameter.is_trainable:
                    yield -(-parameter.elements // shard_size) * parameter.item_bytes


def _sub_groups(partitions: list[int]) -> Iterator[int]:
    """Yield the number of elements in each sub-group, which is a run of parameters that DeepSpeed updates together.

    A sub-group ends with the parameter that brings its size to `BUCKET_ELEMENTS` or more.
    """
    elements = 0
    for size in partitions:
        elements += size
        if elements >= BUCKET_ELEMENTS:
            yield elements
            elements = 0
    if elements:
        yield elements
