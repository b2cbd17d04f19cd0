"""How long a step takes: an estimate from peak speeds, good for comparing layouts and rough beyond that."""

import math
from dataclasses import dataclass, replace

from launcher.engines.pipeline import MICRO_BATCHES_PER_STAGE
from launcher.hardware.devices import DTYPES, Hardware, Speed
from launcher.kernels.attention.backends import share_of_peak, tile_size
from launcher.kernels.attention.backends.aten import cudnn_part
from launcher.kernels.recurrent.operations import RecurrentSite, Scan
from launcher.kernels.recurrent.recurrence import all_to_all_elements
from launcher.model.memory import optimizations_of
from launcher.model.traits import AttentionSite
from launcher.parallel.plans import Choice, attention_kernel_of, fused_operations
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.stage import ModelPart, parts_of
from launcher.planning.costs.tracing.scans import scan_passes
from launcher.planning.engines import rules_for
from launcher.planning.workload import Workload

# Assumed: the bytes per second that a device gets from each kind of link, and the seconds to start a transfer.
LINKS = {"nvlink": (150e9, 2e-5), "pcie": (12e9, 3e-5), "network": (10e9, 5e-5), "cpu": (1e9, 3e-4)}
_HOST_LINK = 12e9
_HOST_PARAMETERS_PER_SECOND = 2e9  # Of a node's optimizer.
# The host's time for each launch: to a GPU, as measured on the stand-in CUDA, and for a CPU rank's own operators.
GPU_LAUNCH_SECONDS, _CPU_LAUNCH_SECONDS = 3.5e-5, 1.2e-5
# Of one call of a fused attention kernel, forward and backward, and how many times that a plain tile takes.
_ATTENTION_LAUNCHES, _LAUNCHES_PER_TILE = (1, 4), 7
_SHARE_OF_PEAK = 0.65
_CPU_ATTENTION_SHARE_OF_PEAK = 0.5


@dataclass
class _Work:
    """A part of the model, forward and backward, for one micro-batch. The host launches while the device computes."""

    device_seconds: float = 0
    launches: float = 0
    # Of sending tokens to their experts, which nothing hides.
    trade_seconds: float = 0


class StepTime:
    """Estimates the time of a step of so many sequences, under one choice."""

    def __init__(
        self, profile: ModelProfile, hardware: Hardware, workload: Workload, sequences: int, choice: Choice
    ) -> None:
        self._profile, self._hardware, self._workload, self._choice = profile, hardware, workload, choice
        layout, self._engine, self._savings = choice.layout, rules_for(choice.strategy), optimizations_of(choice)
        self._item_bytes = self._engine.memory.weight_item_bytes(profile)
        # Savings state their own slowdown, since a trace of one may skip work.
        self._variant = profile.variant(replace(choice, optimizations=()), self._item_bytes, workload.longest_document)
        self._micro_batches = layout.micro_batches(sequences, choice.micro_batch_size)
        # On the rank with the most sequences, which the others wait for.
        self._tokens = math.ceil(sequences / layout.data) * workload.mean_tokens / self._micro_batches / layout.context
        self._works: dict[tuple[object, ...], _Work] = {}
        self._launch_seconds = GPU_LAUNCH_SECONDS if hardware.on_gpus else _CPU_LAUNCH_SECONDS
        speeds, stages = [device.speed for device in hardware.devices], layout.pipeline
        self._speeds = [min(speeds[stage::stages], key=lambda speed: speed.half_flops) for stage in range(stages)]

    def stage_seconds(self, stage: int, layers: range) -> float:
        """Give a stage's time of computing for one micro-batch, forward and backward."""
        works = [self._work(stage, part) for part in self._parts(stage, layers)]
        return sum(
            _overlapping(work.device_seconds, work.launches * self._launch_seconds) + work.trade_seconds
            for work in works
        )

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
        summing *= self._engine.all_reduces_per_step(choice, self._micro_batches)
        step += _overlapping(computing / 2, summing) - computing / 2
        if choice.offloads_optimizer:
            on_node = gradients / self._profile.trained_item_bytes * self._hardware.per_node
            return step + 2 * gradients / _HOST_LINK + on_node / _HOST_PARAMETERS_PER_SECOND
        return step + 8 * gradients / self._speeds[0].memory_bytes

    def launches(self) -> int:
        """Count the kernels that the busiest stage launches for a step's micro-batches."""
        stages = range(self._choice.layout.pipeline)
        by_stage = [
            [self._work(stage, part) for part in self._parts(stage, self._choice.layers_of(stage))] for stage in stages
        ]
        return round(self._micro_batches * max(sum(work.launches for work in parts) for parts in by_stage))

    def flops_per_token(self) -> float:
        """Count the arithmetic of the layers' matmuls for one token, forward and backward, with no recomputation."""
        profile, variant = self._profile, replace(self._variant, owners=1)  # Spread experts are traced unevenly loaded.
        forward = sum(profile.segment(variant, kind, False, True).flops_per_token for kind in profile.counts.kinds)
        return forward * (3 if profile.trains_all else 2)  # A frozen weight has no gradient of its own.

    def _parts(self, stage: int, layers: range) -> list[ModelPart]:
        return parts_of(layers, stage == 0 or self._profile.traits.flow.feeds_layers, stage == len(self._speeds) - 1)

    def _work(self, stage: int, part: ModelPart) -> _Work:
        speed, is_checkpointed = self._speeds[stage], isinstance(part, int) and part < self._choice.recompute
        key = (speed, self._profile.counts.kinds[part] if isinstance(part, int) else part, is_checkpointed)
        if key not in self._works:
            self._works[key] = self._traced_work(*key)
        return self._works[key]

    def _traced_work(self, speed: Speed, part: ModelPart, is_checkpointed: bool) -> _Work:
        profile, work = self._profile, _Work()
        flops = speed.single_flops if profile.precision == "fp32" else speed.half_flops
        slowdowns = [saving.slowdown(is_checkpointed) for saving in self._savings if isinstance(part, int)]
        chunks = math.ceil(self._tokens / profile.chunk_rows(math.ceil(self._tokens)))
        for is_backward in (False, True):
            segment = profile.segment(self._variant, part, is_backward, is_checkpointed)
            traffic = segment.traffic[0] + segment.traffic[1] * self._tokens + segment.chunk_traffic * chunks
            seconds = segment.flops_per_token * self._tokens / flops / _SHARE_OF_PEAK + traffic / speed.memory_bytes
            launches: float = segment.launches + segment.chunk_launches * chunks
            for slowdown in slowdowns:
                seconds *= 1 if is_backward else slowdown.forward_work
                launches *= slowdown.backward_launches if is_backward else slowdown.forward_launches
            work.device_seconds += seconds
            work.launches += launches
            if segment.trades:
                owners = self._choice.layout.expert
                traded = segment.traded_bytes * self._tokens * (owners - 1) / owners
                work.trade_seconds += self._transfer(traded, owners, segment.trades * min(owners - 1, 16))
        if isinstance(part, int):
            # An engine that hands the layer 16-bit weights casts each one and its gradient, which the trace leaves out.
            if self._item_bytes < profile.trained_item_bytes:
                work.launches += 2 * sum(entry.is_trainable for entry in profile.counts.layers[part].parameters)
            forwards = 1 + sum(one.attention_forwards for one in slowdowns)
            for site in profile.traits.layers[part].attention:
                work.device_seconds += self._attention_seconds(part, site, forwards, flops)
                work.launches += self._attention_launches(part, site, forwards)
            for scan in self._scans(part):
                self._add_scan(work, scan, 2 if is_checkpointed else 1, speed)
        return work

    def _scans(self, layer: int) -> list[RecurrentSite]:
        return [site for site in self._profile.traits.layers[layer].recurrent if isinstance(site.operation, Scan)]

    def _add_scan(self, work: _Work, site: RecurrentSite, forwards: int, speed: Speed) -> None:
        """More ranks share a scan's work, but in plain PyTorch each still launches for every token."""
        is_fused = site.operation.title in fused_operations(self._profile.kernels)
        passes = scan_passes(site, is_fused, DTYPES[self._profile.precision])
        for count, one in zip((forwards, 1), passes, strict=True):
            seconds = one.fp32_flops / speed.single_flops / _SHARE_OF_PEAK + one.traffic_bytes / speed.memory_bytes
            work.device_seconds += count * self._tokens * seconds
            work.launches += count * (one.launches * self._tokens * self._choice.layout.context + one.launches_per_call)

    def _attention_launches(self, layer: int, site: AttentionSite, forwards: float) -> float:
        """Count one layer's launches for attention. Some kernels are called for each document, or for each tile."""
        kernel, length, calls = self._attention_kernel(layer, site), self._workload.document_tokens, 1.0
        if kernel in ("cudnn", "torch-efficient", "tiled"):
            calls = max(1, self._tokens * self._choice.layout.context / length)
        if kernel == "tiled":
            tiles = math.ceil(length / tile_size(self._hardware.devices[0].type))
            calls *= _LAUNCHES_PER_TILE * tiles * (tiles + 1) / 2
        return calls * (_ATTENTION_LAUNCHES[0] * forwards + _ATTENTION_LAUNCHES[1])

    def _attention_seconds(self, layer: int, site: AttentionSite, forwards: float, flops: float) -> float:
        """Give the time of one layer's attention on its kernel, run forward so often and backward once."""
        seen = min(self._workload.document_tokens / 2, site.window or math.inf)
        capability, kernel = self._hardware.oldest_capability, self._attention_kernel(layer, site)
        share = share_of_peak(kernel, capability) if capability else _CPU_ATTENTION_SHARE_OF_PEAK
        return 4 * self._tokens * seen * site.heads * site.head_dim * (forwards + 2.5) / flops / share

    def _attention_kernel(self, layer: int, site: AttentionSite) -> str:
        """Name the kernel that does most of a layer's work. cuDNN leaves some blocks to flash."""
        kernel = attention_kernel_of(self._profile.kernels, layer)
        ranks, length = self._choice.layout.context, round(self._workload.document_tokens)
        block = length if ranks == 1 or self._choice.uses_ulysses else length // (2 * ranks)
        is_left_to_flash = (site.window or length) < length or not cudnn_part(block, block)
        return "torch-flash" if kernel == "cudnn" and is_left_to_flash else kernel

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
            transfers = self._engine.weight_transfers(self._choice, is_first, is_last)
            return _overlapping(computing, self._sharding_seconds(*transfers))

        if self._choice.keep_gathered == "none" or self._micro_batches == 1:
            return one(True, True)
        return (
            one(True, False) + (self._micro_batches - 2) * one(False, False) + one(False, True)
        ) / self._micro_batches

    def _sharding_seconds(self, gathers: int, reductions: int) -> float:
        layout, seconds = self._choice.layout, 0.0
        for unit, count in self._profile.counts.distinct.items():
            for part in unit.split_off_experts(layout.expert):
                shard = layout.shard // part.expert_parallel_size
                size = part.size(self._engine.memory.row_multiple(layout) // part.expert_parallel_size)
                moved = gathers * size.bytes(self._item_bytes) + reductions * 4 * size.trainable
                messages = (gathers + reductions) * min(shard - 1, 16)
                # Where each owner's experts are sharded apart, their transfers share a node's links.
                each = self._transfer(
                    moved * (shard - 1) / shard, layout.shard, messages, part.expert_parallel_size == 1
                )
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
                traded = self._tokens * all_to_all_elements(scan, ranks) * profile.item_bytes * (ranks - 1) / ranks
                messages = (scan.operation.token_inputs + 1) * (ranks - 1)
                seconds += (3 if layer < choice.recompute else 2) * self._transfer(traded, ranks, messages)
            for site in traits.attention:
                per_head = self._tokens * site.head_dim * profile.item_bytes
                if choice.uses_ulysses:
                    traded = 2 * per_head * (site.heads + max(site.num_kv_heads, ranks)) * (ranks - 1) / ranks
                    seconds += (forwards + 1) * self._transfer(traded, ranks, 2 * (ranks - 1))
                    continue
                # Keys and values in each direction, and their fp32 gradients. Attention hides most of that.
                passed = 2 * per_head * site.num_kv_heads * (ranks - 1) * (forwards + 1 + 4 / profile.item_bytes)
                sending = self._transfer(passed, ranks, (forwards + 2) * ranks)
                attending = self._attention_seconds(layer, site, forwards, self._speeds[0].half_flops)
                merging = 30 * (forwards + 1) * ranks * self._launch_seconds
                seconds += _overlapping(attending, sending + merging) - attending
        return seconds


def _overlapping(one: float, other: float) -> float:
    """Give the time of two things at once, which never hide each other completely."""
    return max(one, other) + 0.15 * min(one, other)
