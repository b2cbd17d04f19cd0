"""How long a step takes: an estimate from peak speeds, good for comparing layouts and rough beyond that."""

import math
from dataclasses import replace

from launcher.attention.kernels import share_of_peak
from launcher.attention.kernels.aten import suits_cudnn
from launcher.costs.profile import ModelProfile
from launcher.costs.stage import ModelPart, parts_of
from launcher.costs.tracing.scans import scan_passes
from launcher.engines import engine_for
from launcher.engines.pipeline import MICRO_BATCHES_PER_STAGE
from launcher.hardware.devices import DTYPES, Hardware, Speed
from launcher.model.savings import savings_of
from launcher.model.traits import AttentionSite
from launcher.planning.workload import Workload
from launcher.plans import Choice, attention_kernel_of, fused_operations
from launcher.recurrent.operations import RecurrentSite, Scan
from launcher.recurrent.recurrence import traded_elements

# Assumed: the bytes per second that a device gets from each kind of link, and the seconds to start a transfer.
LINKS = {"nvlink": (150e9, 2e-5), "pcie": (12e9, 3e-5), "network": (10e9, 5e-5), "cpu": (1e9, 3e-4)}
_HOST_LINK = 12e9
_HOST_PARAMETERS_PER_SECOND = 2e9  # Of a node's optimizer.
_LAUNCH_SECONDS = 1.2e-5
_SHARE_OF_PEAK = 0.65
_CPU_ATTENTION_SHARE_OF_PEAK = 0.5


class StepTime:
    """Estimates the time of a step of so many sequences, under one choice."""

    def __init__(
        self, profile: ModelProfile, hardware: Hardware, workload: Workload, sequences: int, choice: Choice
    ) -> None:
        self._profile, self._hardware, self._workload, self._choice = profile, hardware, workload, choice
        layout, self._engine, self._savings = choice.layout, engine_for(choice.strategy), savings_of(choice)
        self._item_bytes = self._engine.memory.weight_item_bytes(profile)
        # Savings state their own slowdown, since a trace of one may skip work.
        self._variant = profile.variant(replace(choice, savings=()), self._item_bytes, workload.longest_document)
        self._micro_batches = layout.micro_batches(sequences, choice.micro_batch_size)
        # On the rank with the most sequences, which the others wait for.
        self._tokens = math.ceil(sequences / layout.data) * workload.mean_tokens / self._micro_batches / layout.context
        self._seconds: dict[tuple[object, ...], float] = {}
        speeds, stages = [device.speed for device in hardware.devices], layout.pipeline
        self._speeds = [min(speeds[stage::stages], key=lambda speed: speed.half_flops) for stage in range(stages)]

    def stage_seconds(self, stage: int, layers: range) -> float:
        """Give a stage's time of computing for one micro-batch, forward and backward."""
        parts = parts_of(layers, stage == 0 or self._profile.traits.flow.feeds_layers, stage == len(self._speeds) - 1)
        return sum(self._part_seconds(stage, part) for part in parts)

    def step_seconds(self) -> float:
        choice, layout, counts = self._choice, self._choice.layout, self._profile.counts
        stages = [self.stage_seconds(stage, choice.layers_of(stage)) for stage in range(layout.pipeline)]
        hidden = self._tokens * self._profile.hidden_bytes(self._item_bytes)
        computing = max(stages)
        each = self._with_sharding(computing) + self._splitting_seconds()
        if layout.pipeline > 1:
            each += 2 * self._transfer(hidden, layout.pipeline, 1)
        offloaded = sum(len(saving.offloaded_layers(range(choice.recompute))) for saving in self._savings)
        each = _overlapping(each, 2 * hidden * offloaded / layout.pipeline / _HOST_LINK)
        step = self._micro_batches * each + math.ceil(
            self._micro_batches / (MICRO_BATCHES_PER_STAGE * layout.pipeline)
        ) * (sum(stages) - computing)

        copies = layout.data * layout.context // layout.shard
        gradients = self._profile.trained_item_bytes * counts.trainable / layout.shard / layout.pipeline
        summing = self._transfer(
            2 * gradients * (copies - 1) / copies, layout.devices, 2 * (copies - 1), copies == layout.devices
        )
        summing *= self._engine.rules.replica_sums(choice, self._micro_batches)
        step += _overlapping(computing / 2, summing) - computing / 2
        if choice.offloads_optimizer:
            on_node = gradients / self._profile.trained_item_bytes * self._hardware.per_node
            return step + 2 * gradients / _HOST_LINK + on_node / _HOST_PARAMETERS_PER_SECOND
        return step + 8 * gradients / self._speeds[0].memory_bytes

    def _part_seconds(self, stage: int, part: ModelPart) -> float:
        speed, is_checkpointed = self._speeds[stage], isinstance(part, int) and part < self._choice.recompute
        key = (speed, self._profile.counts.kinds[part] if isinstance(part, int) else part, is_checkpointed)
        if key not in self._seconds:
            self._seconds[key] = self._traced_seconds(*key)
        return self._seconds[key]

    def _traced_seconds(self, speed: Speed, part: ModelPart, is_checkpointed: bool) -> float:
        profile, seconds = self._profile, 0.0
        flops = speed.single_flops if profile.precision == "fp32" else speed.half_flops
        slowdowns = [saving.slowdown(is_checkpointed) for saving in self._savings if isinstance(part, int)]
        for is_backward in (False, True):
            segment = profile.segment(self._variant, part, is_backward, is_checkpointed)
            working = segment.flops_per_token * self._tokens / flops / _SHARE_OF_PEAK
            working += (segment.traffic[0] + segment.traffic[1] * self._tokens) / speed.memory_bytes
            launching = segment.operations * _LAUNCH_SECONDS
            for slowdown in reversed(slowdowns):
                working *= 1 if is_backward else slowdown.forward_work
                launching *= slowdown.backward_launches if is_backward else slowdown.forward_launches
            seconds += _overlapping(working, launching)
            if segment.trades:  # Nothing hides them.
                owners = self._choice.layout.expert
                traded = segment.traded_bytes * self._tokens * (owners - 1) / owners
                seconds += self._transfer(traded, owners, 2 * segment.trades * min(owners - 1, 16))
        for site in profile.traits.layers[part].attention if isinstance(part, int) else []:
            seconds += self._attention_seconds(
                int(part), site, 1 + sum(one.attention_forwards for one in slowdowns), flops
            )
        for scan in self._scans(part) if isinstance(part, int) else []:
            seconds += self._scan_seconds(scan, 2 if is_checkpointed else 1, speed)
        return seconds

    def _scans(self, layer: int) -> list[RecurrentSite]:
        return [site for site in self._profile.traits.layers[layer].recurrent if isinstance(site.operation, Scan)]

    def _scan_seconds(self, site: RecurrentSite, forwards: int, speed: Speed) -> float:
        """Give the time of a scan. More ranks share its work, but each still launches for every token."""
        is_fused = site.operation.title in fused_operations(self._profile.kernels)
        passes, seconds = scan_passes(site, is_fused, DTYPES[self._profile.precision]), 0.0
        for count, one in zip((forwards, 1), passes, strict=True):
            working = one.fp32_flops / speed.single_flops / _SHARE_OF_PEAK + one.traffic_bytes / speed.memory_bytes
            launching = one.launches * self._choice.layout.context * _LAUNCH_SECONDS
            seconds += count * self._tokens * _overlapping(working, launching)
        return seconds

    def _attention_seconds(self, layer: int, site: AttentionSite, forwards: float, flops: float) -> float:
        """Give the time of one layer's attention on its kernel, run forward so often and backward once."""
        seen = min(self._workload.document_tokens / 2, site.window or math.inf)
        share = self._share_of_peak(attention_kernel_of(self._profile.kernels, layer), site)
        return 4 * self._tokens * seen * site.heads * site.width * (forwards + 2.5) / flops / share

    def _share_of_peak(self, kernel: str, site: AttentionSite) -> float:
        capability = self._hardware.oldest_capability
        if capability is None:
            return _CPU_ATTENTION_SHARE_OF_PEAK
        if kernel == "cudnn":
            ranks, length = self._choice.layout.context, round(self._workload.document_tokens)
            block = length if ranks == 1 or self._choice.uses_ulysses else length // (2 * ranks)
            if (site.window or length) < length or not suits_cudnn(block, block):
                kernel = "torch-flash"
        return share_of_peak(kernel, capability)

    def _transfer(self, size: float, span: int, messages: int, is_pooled: bool = False) -> float:
        """Give the time of a transfer whose group reaches over `span` neighbouring ranks.

        A collective among all of a node's devices crosses the network once, and pools their links to it.
        """
        speed, latency = LINKS[self._hardware.link]
        if self._hardware.nodes > 1 and self._hardware.per_node % span:
            speed = min(speed, LINKS["network"][0] * (self._hardware.per_node if is_pooled else 1))
            latency = max(latency, LINKS["network"][1])
        return size / speed + messages * latency

    def _with_sharding(self, computing: float) -> float:
        """Give the mean time of a step's micro-batches, with the transfers of weights beside the computing."""

        def one(is_first: bool, is_last: bool) -> float:
            transfers = self._engine.rules.weight_transfers(self._choice, is_first, is_last)
            return _overlapping(computing, self._sharding_seconds(*transfers))

        if self._choice.keep_gathered == "none" or self._micro_batches == 1:
            return one(True, True)
        return (
            one(True, False) + (self._micro_batches - 2) * one(False, False) + one(False, True)
        ) / self._micro_batches

    def _sharding_seconds(self, gathers: int, reductions: int) -> float:
        layout, seconds = self._choice.layout, 0.0
        for unit, count in self._profile.counts.distinct.items():
            for part in unit.divided(layout.expert):
                shard = layout.shard // part.owners
                size = part.size(self._engine.memory.row_multiple(layout) // part.owners)
                moved = gathers * size.bytes(self._item_bytes) + reductions * 4 * size.trainable
                messages = (gathers + reductions) * min(shard - 1, 16)
                # Where each owner's experts are sharded apart, their transfers share a node's links.
                each = self._transfer(moved * (shard - 1) / shard, layout.shard, messages, part.owners == 1)
                seconds += count * (each + (moved / shard / _HOST_LINK if self._choice.offload == "all" else 0))
        return seconds

    def _splitting_seconds(self) -> float:
        """Give the time that context parallelism's transfers add to a micro-batch."""
        choice, profile, ranks = self._choice, self._profile, self._choice.layout.context
        seconds = 0.0
        sends_again = choice.uses_ulysses or not choice.keep_attention
        for layer, traits in enumerate(profile.traits.layers if ranks > 1 else []):
            forwards = 2 if layer < choice.recompute and sends_again else 1
            for scan in self._scans(layer):
                traded = self._tokens * traded_elements(scan, ranks) * profile.item_bytes * (ranks - 1) / ranks
                messages = (scan.operation.token_inputs + 1) * (ranks - 1)
                seconds += (3 if layer < choice.recompute else 2) * self._transfer(traded, ranks, messages)
            for site in traits.attention:
                per_head = self._tokens * site.width * profile.item_bytes
                if choice.uses_ulysses:
                    traded = 2 * per_head * (site.heads + max(site.key_heads, ranks)) * (ranks - 1) / ranks
                    seconds += (forwards + 1) * self._transfer(traded, ranks, 2 * (ranks - 1))
                    continue
                # Keys and values in each direction, and their fp32 gradients. Attention hides most of that.
                passed = 2 * per_head * site.key_heads * (ranks - 1) * (forwards + 1 + 4 / profile.item_bytes)
                sending = self._transfer(passed, ranks, (forwards + 2) * ranks)
                attending = self._attention_seconds(layer, site, forwards, self._speeds[0].half_flops)
                merging = 30 * (forwards + 1) * ranks * _LAUNCH_SECONDS
                seconds += _overlapping(attending, sending + merging) - attending
        return seconds


def _overlapping(one: float, other: float) -> float:
    """Give the time of two things at once, which never hide each other completely."""
    return max(one, other) + 0.15 * min(one, other)
