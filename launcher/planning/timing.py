"""How long a step takes: an estimate from peak speeds, good for comparing layouts and rough beyond that."""

import math
from dataclasses import replace

from launcher.attention.kernels import share_of_peak
from launcher.attention.kernels.aten import suits_cudnn
from launcher.hardware.devices import Hardware
from launcher.layout import Choice
from launcher.model.tiling import TILES
from launcher.model.traits import AttentionSite
from launcher.planning.costs import Costs
from launcher.planning.tracing.tracer import AFTER, BEFORE
from launcher.planning.workload import Workload

# Assumed: the bytes per second that a device gets from each kind of link, and the seconds to start a transfer.
LINKS = {"nvlink": (150e9, 2e-5), "pcie": (12e9, 3e-5), "network": (10e9, 5e-5), "cpu": (1e9, 3e-4)}
_HOST_LINK = 12e9
_HOST_PARAMETERS_PER_SECOND = 2e9  # Of a node's optimizer.
_LAUNCH_SECONDS = 1.2e-5
_SHARE_OF_PEAK = 0.65
_TILED_SHARE = 0.75  # Of a layer's work outside attention itself.
_CPU_ATTENTION_SHARE_OF_PEAK = 0.5


class StepTime:
    def __init__(self, costs: Costs, hardware: Hardware, workload: Workload, rows: int, choice: Choice) -> None:
        self._costs, self._hardware, self._workload, self._choice = costs, hardware, workload, choice
        layout = choice.layout
        self._variant = replace(
            costs.variant(choice, workload.longest_document), tiles=False
        )  # A trace in tiles skips most of them.
        self._passes = layout.passes(rows, choice.micro_batch_size)
        # On the rank with the most rows, which the others wait for.
        self._tokens = math.ceil(rows / layout.data) * workload.mean_tokens / self._passes / layout.context
        self._seconds: dict[tuple[object, ...], float] = {}
        self._speeds = [
            min(
                (device.speed for device in hardware.devices[stage :: layout.pipeline]),
                key=lambda speed: speed.half_flops,
            )
            for stage in range(layout.pipeline)
        ]

    def stage_seconds(self, stage: int, layers: range) -> float:
        """Of computing, for one micro-batch forward and backward."""
        parts: list[int | str] = [*[BEFORE] * (stage == 0), *layers, *[AFTER] * (stage == len(self._speeds) - 1)]
        return sum(self._part_seconds(stage, part) for part in parts)

    def step_seconds(self) -> float:
        choice, layout, census = self._choice, self._choice.layout, self._costs.census
        stages = [self.stage_seconds(stage, choice.layers_of(stage)) for stage in range(layout.pipeline)]
        hidden = self._tokens * self._costs.hidden_bytes(choice.engine)
        computing = max(stages)
        one_pass = self._with_sharding(computing) + self._splitting_seconds()
        if layout.pipeline > 1:
            one_pass += 2 * self._transfer(hidden, layout.pipeline, 1)
        if choice.offload in ("activations", "all"):
            one_pass = _overlapping(one_pass, 2 * hidden * choice.recompute / layout.pipeline / _HOST_LINK)
        step = self._passes * one_pass + math.ceil(self._passes / (8 * layout.pipeline)) * (sum(stages) - computing)

        copies = layout.data * layout.context // layout.shard
        gradients = self._costs.trained_item_bytes * census.trainable / layout.shard / layout.pipeline
        summing = self._transfer(
            2 * gradients * (copies - 1) / copies, layout.devices, 2 * (copies - 1), copies == layout.devices
        )
        if choice.engine == "fsdp" and choice.offload == "all":  # Between its groups, after every pass.
            summing *= self._passes
        step += _overlapping(computing / 2, summing) - computing / 2
        if choice.offload in ("optimizer", "all"):
            on_node = gradients / self._costs.trained_item_bytes * self._hardware.per_node
            return step + 2 * gradients / _HOST_LINK + on_node / _HOST_PARAMETERS_PER_SECOND
        return step + 8 * gradients / self._speeds[0].memory_bytes

    def _part_seconds(self, stage: int, part: int | str) -> float:
        costs, speed = self._costs, self._speeds[stage]
        is_recomputed = isinstance(part, int) and part < self._choice.recompute
        kind = costs.census.kinds[part] if isinstance(part, int) else part
        key = (speed, kind, is_recomputed)
        if key not in self._seconds:
            flops = speed.single_flops if costs.precision == "fp32" else speed.half_flops
            seconds, replays = 0.0, is_recomputed * self._choice.pair_layers / 2
            for is_backward in (False, True):
                segment = costs.segment(self._variant, kind, is_backward, is_recomputed)
                working = segment.flops_per_token * self._tokens / flops / _SHARE_OF_PEAK
                working += (segment.traffic[0] + segment.traffic[1] * self._tokens) / speed.memory_bytes
                launching = segment.operations * _LAUNCH_SECONDS
                if not is_backward:
                    working, launching = working * (1 + replays), launching * (1 + replays)
                if self._choice.tile and isinstance(part, int):  # A tile runs forward once more.
                    working *= 1 + _TILED_SHARE * (not is_backward)
                    launching *= 1 + _TILED_SHARE * (TILES * (1 + (not is_backward)) - 1)
                seconds += _overlapping(working, launching)
            for site in costs.census.attention[kind] if isinstance(kind, int) else []:
                forwards = 1 + replays + (is_recomputed and not self._choice.keep_attention)
                seconds += self._attention_seconds(site, forwards, flops)
            self._seconds[key] = seconds
        return self._seconds[key]

    def _attention_seconds(self, site: AttentionSite, forwards: float, flops: float) -> float:
        """The time of one layer's attention on its kernel, run forward so often and backward once."""
        seen = min(self._workload.document_tokens / 2, site.window or math.inf)
        return 4 * self._tokens * seen * site.heads * site.width * (forwards + 2.5) / flops / self._share_of_peak(site)

    def _share_of_peak(self, site: AttentionSite) -> float:
        kernel, capability = self._costs.kernel, self._hardware.oldest_capability
        if capability is None:
            return _CPU_ATTENTION_SHARE_OF_PEAK
        if kernel == "cudnn":
            ranks, length = self._choice.layout.context, round(self._workload.document_tokens)
            block = length if ranks == 1 or self._choice.strategy == "ulysses" else length // (2 * ranks)
            if (site.window or length) < length or not suits_cudnn(block, block):
                kernel = "torch-flash"
        return share_of_peak(kernel, capability)

    def _transfer(self, size: float, span: int, messages: int, is_pooled: bool = False) -> float:
        """`span` is how many neighbouring ranks the transfer's group reaches over.

        A collective among all of a node's devices crosses the network once, and pools their links to it.
        """
        speed, latency = LINKS[self._hardware.link]
        if self._hardware.nodes > 1 and self._hardware.per_node % span:
            speed, latency = (
                min(speed, LINKS["network"][0] * (self._hardware.per_node if is_pooled else 1)),
                max(latency, LINKS["network"][1]),
            )
        return size / speed + messages * latency

    def _with_sharding(self, computing: float) -> float:
        """The mean of a step's passes. Each gathers the weights twice and reduces the gradients, unless those stay."""
        kept, passes = self._choice.keep_gathered, self._passes

        def one(is_first: bool, is_last: bool) -> float:
            sharding = self._sharding_seconds(2 if kept == "none" else is_first, kept != "all" or is_last)
            return _overlapping(computing, sharding)

        if kept == "none" or passes == 1:
            return one(True, True)
        return (one(True, False) + (passes - 2) * one(False, False) + one(False, True)) / passes

    def _sharding_seconds(self, gathers: int, reductions: int) -> float:
        choice, census, shard = self._choice, self._costs.census, self._choice.layout.shard
        item_bytes = self._costs.gathered_item_bytes(choice.engine)
        sizes = [unit.size(shard if choice.engine == "fsdp" else 1) for unit in census.whole]
        moved = sum(gathers * size.bytes(item_bytes) + reductions * 4 * size.trainable for size in sizes)
        messages = (gathers + reductions) * len(sizes) * min(shard - 1, 16)
        seconds = self._transfer(moved * (shard - 1) / shard, shard, messages, True)
        return seconds + (moved / shard / _HOST_LINK if choice.offload == "all" else 0)

    def _splitting_seconds(self) -> float:
        """Per pass: what a split row's transfers add to the time of its attention."""
        choice, costs, ranks = self._choice, self._costs, self._choice.layout.context
        seconds = 0.0
        for layer, sites in enumerate(costs.census.attention if ranks > 1 else []):
            forwards = 1 + (layer < choice.recompute and (choice.strategy == "ulysses" or not choice.keep_attention))
            for site in sites:
                per_head = self._tokens * site.width * costs.item_bytes
                if choice.strategy == "ulysses":
                    traded = 2 * per_head * (site.heads + max(site.key_heads, ranks)) * (ranks - 1) / ranks
                    seconds += (forwards + 1) * self._transfer(traded, ranks, 2 * (ranks - 1))
                    continue
                # Keys and values in each direction, and their fp32 gradients. Attention hides most of that.
                passed = 2 * per_head * site.key_heads * (ranks - 1) * (forwards + 1 + 4 / costs.item_bytes)
                sending = self._transfer(passed, ranks, (forwards + 2) * ranks)
                attending = self._attention_seconds(site, forwards, self._speeds[0].half_flops)
                merging = 30 * (forwards + 1) * ranks * _LAUNCH_SECONDS
                seconds += _overlapping(attending, sending + merging) - attending
        return seconds


def _overlapping(one: float, other: float) -> float:
    """Two things at once, which never hide each other completely."""
    return max(one, other) + 0.15 * min(one, other)
