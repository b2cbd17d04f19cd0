"""Estimating a step's time from the devices' peak speeds. The estimate ranks layouts well, but is otherwise rough.

Tracing the model's operators gives the FLOPs, memory traffic and kernel launches of each part of the model: the
embedding, each decoder layer and the head. A part's time on the device is its FLOPs divided by a fraction of peak
speed, plus its traffic divided by the memory bandwidth. The times of attention and of recurrent scans, such as Mamba's,
come from formulas in this module. The host launches kernels at the same time, and whichever of host and device is
slower sets the pace.

A transfer between devices takes its bytes divided by the link's bandwidth, plus a latency per message. If a transfer
overlaps with computation, the longer of the two counts in full, and a small fraction of the shorter is added. A
pipeline runs at the pace of its slowest stage, plus the time to fill and drain the pipeline. A step with many
micro-batches fills and drains it several times.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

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

# The assumed (bandwidth in bytes per second per device, latency in seconds) of each kind of link between devices.
LINKS = {"nvlink": (150e9, 2e-5), "pcie": (12e9, 3e-5), "network": (10e9, 5e-5), "cpu": (1e9, 3e-4)}
# Bytes per second between a GPU and host memory.
_HOST_LINK = 12e9
# The number of parameters that a CPU-offloaded optimizer updates per second, summed over all the ranks of one node.
_HOST_PARAMETERS_PER_SECOND = 2e9
# The host's time to launch one GPU kernel. It was measured on the test suite's simulated CUDA device, not on a GPU.
GPU_LAUNCH_SECONDS = 3.5e-5
# A CPU rank's time to dispatch one operator.
_CPU_LAUNCH_SECONDS = 1.2e-5
# The number of kernel launches in one forward call, and in one backward call, of fused attention.
_ATTENTION_FORWARD_LAUNCHES = 1
_ATTENTION_BACKWARD_LAUNCHES = 4
# The `tiled` backend computes the attention matrix tile by tile, in plain PyTorch. This is a ratio: the kernel launches
# for one tile, divided by the kernel launches for one call of fused attention.
_LAUNCHES_PER_TILE = 7
# The share of a device's peak FLOP/s that matmuls reach.
_SHARE_OF_PEAK = 0.65
_CPU_ATTENTION_SHARE_OF_PEAK = 0.5


@dataclass
class _Work:
    """The cost of running the embedding, one decoder layer or the head on one micro-batch, forward and backward."""

    device_seconds: float = 0
    # The part of `device_seconds` that attention takes.
    attention_seconds: float = 0
    launches: float = 0
    # The time of the all-to-alls that send tokens to their experts. It does not overlap with computation.
    all_to_all_seconds: float = 0


class StepTime:
    """Estimates the time of one step over `sequences` sequences, when the job is run with the settings in `choice`.

    With `without_gradients`, the estimate is for a forward pass over those sequences within a job that trains.
    """

    def __init__(
        self,
        profile: ModelProfile,
        hardware: Hardware,
        workload: Workload,
        sequences: int,
        choice: Choice,
        without_gradients: bool = False,
    ) -> None:
        layout = choice.layout
        self._profile = profile
        self._hardware = hardware
        self._workload = workload
        self._choice = choice
        self._sequences = sequences
        self._rules = rules_for(choice.strategy)
        self._is_forward_only = profile.is_forward_only or without_gradients
        # The number of backward passes per micro-batch: 1 in training, and 0 in an evaluation.
        self._backwards = 0 if self._is_forward_only else 1
        # Without a backward pass nothing is recomputed or offloaded, so memory optimizations cost almost no time.
        self._optimizations = [] if self._is_forward_only else optimizations_of(choice)
        self._item_bytes = self._rules.memory.weight_item_bytes(profile)
        # Times are estimated from a trace of the model's operators. Trace with memory optimizations off, because the
        # trace could otherwise miss work. For example, `train.tile` runs an MLP on one slice of the tokens at a time,
        # and only the first and last slices are traced. `_traced_work` adds each optimization's time cost later.
        self._variant = profile.variant(replace(choice, optimizations=()), self._item_bytes, workload.longest_document)
        self._micro_batches = layout.micro_batches(sequences, choice.micro_batch_size)
        # The mean number of tokens per micro-batch on the rank with the most sequences. That rank sets the step time.
        sequence_tokens = workload.mean_tokens_at(choice.micro_batch_size)
        self._tokens = math.ceil(sequences / layout.data) * sequence_tokens / self._micro_batches / layout.context
        self._works: dict[tuple[Speed, ModelPart, bool], _Work] = {}
        self._launch_seconds = GPU_LAUNCH_SECONDS if hardware.on_gpus else _CPU_LAUNCH_SECONDS
        # For each pipeline stage, the speed of the slowest device that runs it.
        self._speeds = [
            min((device.speed for device in hardware.devices[stage :: layout.pipeline]), key=lambda s: s.half_flops)
            for stage in range(layout.pipeline)
        ]

    def step_seconds(self) -> float:
        seconds = self._pass_seconds()
        if self._profile.objective.needs.examples.is_rated:  # KTO first runs each row's mismatch, for its baseline.
            forward = StepTime(
                self._profile, self._hardware, self._workload, self._sequences, self._choice, without_gradients=True
            )
            seconds += forward._pass_seconds()
        return seconds

    def _pass_seconds(self) -> float:
        """Return the time of one pass over the step's micro-batches, with the update if the pass has gradients."""
        choice = self._choice
        stages = choice.layout.pipeline
        stage_seconds = [self.stage_seconds(stage, choice.layers_of(stage)) for stage in range(stages)]
        slowest_stage = max(stage_seconds)
        rounds = math.ceil(self._micro_batches / (MICRO_BATCHES_PER_STAGE * stages))
        bubble = sum(stage_seconds) - slowest_stage
        seconds = self._micro_batches * self._micro_batch_seconds(slowest_stage) + rounds * bubble
        if self._is_forward_only:
            return seconds

        # The all-reduce among replicas overlaps with the last micro-batch's backward pass.
        gradient_bytes = (
            self._profile.trained_item_bytes * self._profile.counts.trainable / choice.layout.shard / stages
        )
        seconds += _overlapping(slowest_stage / 2, self._all_reduce_seconds(gradient_bytes)) - slowest_stage / 2
        if choice.offloads_optimizer:
            parameters_on_node = gradient_bytes / self._profile.trained_item_bytes * self._hardware.per_node
            return seconds + 2 * gradient_bytes / _HOST_LINK + parameters_on_node / _HOST_PARAMETERS_PER_SECOND
        return seconds + 8 * gradient_bytes / self._speeds[0].memory_bytes

    def stage_seconds(self, stage: int, layers: range) -> float:
        """Return the seconds that a pipeline stage with `layers` takes for one micro-batch, forward and backward."""
        return sum(
            _overlapping(work.device_seconds, work.launches * self._launch_seconds) + work.all_to_all_seconds
            for work in self._stage_works(stage, layers)
        )

    def launches(self) -> int:
        """Count the kernels that the busiest pipeline stage launches for a step's micro-batches."""
        by_stage = [
            sum(work.launches for work in self._stage_works(stage, self._choice.layers_of(stage)))
            for stage in range(self._choice.layout.pipeline)
        ]
        return round(self._micro_batches * max(by_stage))

    def flops_per_token(self) -> float:
        """Count the FLOPs of the layers' matmuls for one token, forward and backward, without recomputation."""
        profile = self._profile
        # Count the FLOPs with expert parallelism off. With it on, the planner assumes the worst case for memory: this
        # rank's experts receive more than an even share of the tokens. That assumption would overstate the FLOPs.
        variant = replace(self._variant, expert_parallel_size=1)
        forward = sum(
            profile.segment(variant, kind, is_backward=False, is_checkpointed=True).flops_per_token
            for kind in profile.counts.kinds
        )
        return forward * profile.matmul_passes

    def generating_pass_seconds(self, tokens: float, read_bytes: float, launches: float) -> float:
        """Return the time of a forward pass over `tokens` tokens, on a rank's whole copy of the model."""
        speed = min(self._speeds, key=lambda speed: speed.memory_bytes)
        flops = speed.single_flops if self._profile.precision == "fp32" else speed.half_flops
        matmuls = tokens * self._forward_flops_per_token / flops / _SHARE_OF_PEAK
        return _overlapping(matmuls + read_bytes / speed.memory_bytes, launches * self._launch_seconds)

    def gathering_seconds(self, size: float, tensors: int) -> float:
        """Return the time to give every rank a whole copy of `tensors` parameters, which have `size` bytes in all."""
        layout = self._choice.layout
        ranks = layout.shard * layout.pipeline
        # A broadcast from a pipeline stage sends the whole tensor. An all-gather sends the other ranks' shards.
        moved = size if layout.pipeline > 1 else size * (ranks - 1) / ranks
        seconds = self._transfer(moved, span=ranks, messages=tensors * min(ranks - 1, 16), is_pooled=True)
        if self._choice.offload == "all":
            seconds += size / ranks / _HOST_LINK
        return seconds + tensors * self._launch_seconds + size / self._speeds[0].memory_bytes

    @cached_property
    def _forward_flops_per_token(self) -> float:
        return self.flops_per_token() / self._profile.matmul_passes

    # The methods below estimate the time of computation.

    def _stage_works(self, stage: int, layers: range) -> list[_Work]:
        runs_embedding = stage == 0 or self._profile.traits.flow.feeds_layers
        is_last = stage == self._choice.layout.pipeline - 1
        works = [self._work(self._speeds[stage], part) for part in parts_of(layers, runs_embedding, is_last)]
        return [*works, self._tower_work(self._speeds[stage])] if self._profile.uses_images(layers) else works

    def _tower_work(self, speed: Speed) -> _Work:
        """Return the cost of encoding the images that touch one rank's part of a micro-batch."""
        images = self._profile.images
        assert images and self._profile.tower
        context = self._choice.layout.context
        tokens = self._tokens * images.mean_share
        if context > 1:
            # If an image's tokens are split between ranks, each of those ranks encodes the whole image. `runs` counts a
            # rank's contiguous slices of tokens: two per document with ring attention, and one in all with Ulysses.
            runs = (
                1 if self._choice.uses_ulysses else 2 * max(1, self._tokens * context / self._workload.document_tokens)
            )
            tokens = min(tokens * context, tokens + runs * images.mean_tokens * images.mean_share)
        launches = self._profile.tower.launches_per_image * tokens / images.mean_tokens
        return _Work(device_seconds=tokens * self._tower_seconds_per_token(speed), launches=launches)

    def _tower_seconds_per_token(self, speed: Speed) -> float:
        tower = self._profile.tower
        images = self._profile.images
        assert tower and images
        # The tower was traced on the largest image. Attention costs less per token in an image of the typical size.
        saved = tower.whole_image_flops_per_token * (1 - images.typical_tokens / images.largest_tokens)
        flops = speed.single_flops if self._profile.precision == "fp32" else speed.half_flops
        return (tower.flops_per_token - saved) / flops / _SHARE_OF_PEAK + tower.traffic_per_token / speed.memory_bytes

    def image_token_cost(self) -> float:
        """Return the vision tower's time for one image token, divided by the first stage's time for any one token.

        The stage's time leaves out attention, which `SequenceSet.cost` adds for each sequence according to its length.
        """
        if not self._profile.tower:
            return 0
        speed = self._speeds[0]
        works = [self._work(speed, layer) for layer in self._choice.layers_of(0)]
        layers_seconds = sum(work.device_seconds - work.attention_seconds for work in works)
        return self._tower_seconds_per_token(speed) * self._tokens / layers_seconds

    def _work(self, speed: Speed, part: ModelPart) -> _Work:
        is_checkpointed = False
        if isinstance(part, int):
            is_checkpointed = part < self._choice.recompute and not self._is_forward_only
            # Layers with the same structure cost the same, so use the index of the first such layer.
            part = self._profile.counts.kinds[part]
        key = (speed, part, is_checkpointed)
        if key not in self._works:
            self._works[key] = self._traced_work(*key)
        return self._works[key]

    def _traced_work(self, speed: Speed, part: ModelPart, is_checkpointed: bool) -> _Work:
        profile = self._profile
        flops = speed.single_flops if profile.precision == "fp32" else speed.half_flops
        slowdowns = []
        if isinstance(part, int):
            slowdowns = [optimization.slowdown(is_checkpointed) for optimization in self._optimizations]
        logit_chunks = math.ceil(self._tokens / profile.chunk_rows(math.ceil(self._tokens)))

        work = _Work()
        for is_backward in (False,) if self._is_forward_only else (False, True):
            segment = profile.segment(self._variant, part, is_backward, is_checkpointed)
            traffic = segment.fixed_traffic + segment.traffic_per_token * self._tokens
            traffic += segment.chunk_traffic * logit_chunks
            seconds = segment.flops_per_token * self._tokens / flops / _SHARE_OF_PEAK + traffic / speed.memory_bytes
            launches: float = segment.launches + segment.chunk_launches * logit_chunks
            for slowdown in slowdowns:
                seconds *= 1 if is_backward else slowdown.forward_work
                launches *= slowdown.backward_launches if is_backward else slowdown.forward_launches
            work.device_seconds += seconds
            work.launches += launches
            if segment.all_to_alls:
                ranks = self._choice.layout.expert
                size = segment.all_to_all_bytes * self._tokens * (ranks - 1) / ranks
                work.all_to_all_seconds += self._transfer(size, ranks, segment.all_to_alls * min(ranks - 1, 16))
        if not isinstance(part, int):
            return work

        # Add the costs that tracing a layer does not record: mixed-precision casts, attention and recurrent scans.
        if self._item_bytes < profile.trained_item_bytes:
            # The engine launches a kernel to cast each trainable weight, and another to cast its gradient.
            trainable_tensors = sum(parameter.is_trainable for parameter in profile.counts.layers[part].parameters)
            work.launches += (1 + self._backwards) * trainable_tensors
        forwards = 1 + sum(slowdown.attention_forwards for slowdown in slowdowns)
        for site in profile.traits.layers[part].attention:
            work.attention_seconds += self._attention_seconds(part, site, forwards, flops)
            work.launches += self._attention_launches(part, site, forwards)
        work.device_seconds += work.attention_seconds
        for scan in self._scans(part):
            self._add_scan(work, scan, forwards=2 if is_checkpointed else 1, speed=speed)
        return work

    def _scans(self, layer: int) -> list[RecurrentSite]:
        return [site for site in self._profile.traits.layers[layer].recurrent if isinstance(site.operation, Scan)]

    def _add_scan(self, work: _Work, site: RecurrentSite, forwards: int, speed: Speed) -> None:
        """Add a recurrent scan's time and kernel launches to `work`. Its forward pass is counted `forwards` times."""
        is_fused = site.operation.title in fused_operations(self._profile.kernels)
        passes = scan_passes(site, is_fused, DTYPES[self._profile.precision])
        for count, cost in zip((forwards, self._backwards), passes, strict=True):
            seconds = cost.fp32_flops / speed.single_flops / _SHARE_OF_PEAK + cost.traffic_bytes / speed.memory_bytes
            work.device_seconds += count * self._tokens * seconds
            # Under context parallelism, each rank runs the recurrent scan for some of the heads, but over the whole
            # sequence. So the number of kernel launches depends on the whole sequence's length, not on a rank's slice.
            launches = cost.launches * self._tokens * self._choice.layout.context + cost.launches_per_call
            work.launches += count * launches

    def _attention_launches(self, layer: int, site: AttentionSite, forwards: float) -> float:
        """Count the kernel launches of one layer's attention.

        Some backends are called once per document. The `tiled` backend also launches kernels for each tile of the
        attention matrix.
        """
        kernel = self._attention_kernel(layer, site)
        length = self._workload.document_tokens
        calls = 1.0
        if kernel in ("cudnn", "torch-efficient", "tiled"):
            calls = max(1, self._tokens * self._choice.layout.context / length)
        if kernel == "tiled":
            tiles = math.ceil(length / tile_size(self._hardware.devices[0].type))
            calls *= _LAUNCHES_PER_TILE * tiles * (tiles + 1) / 2
        return calls * (_ATTENTION_FORWARD_LAUNCHES * forwards + _ATTENTION_BACKWARD_LAUNCHES * self._backwards)

    def _attention_seconds(self, layer: int, site: AttentionSite, forwards: float, flops: float) -> float:
        """Return the time of one layer's attention, run forward `forwards` times and then backward."""
        keys_per_query = min(self._workload.document_tokens / 2, site.window or math.inf)
        capability = self._hardware.oldest_capability
        kernel = self._attention_kernel(layer, site)
        share = share_of_peak(kernel, capability) if capability else _CPU_ATTENTION_SHARE_OF_PEAK
        forward_flops = 4 * self._tokens * keys_per_query * site.heads * site.head_dim
        return forward_flops * (forwards + 2.5 * self._backwards) / flops / share

    def _attention_kernel(self, layer: int, site: AttentionSite) -> str:
        """Return the name of the kernel that does most of a layer's attention.

        The cuDNN backend falls back to torch's flash attention for sliding windows, and for the query and key lengths
        that `cudnn_part` rejects.
        """
        kernel = attention_kernel_of(self._profile.kernels, layer)
        ranks = self._choice.layout.context
        length = round(self._workload.document_tokens)
        block = length if ranks == 1 or self._choice.uses_ulysses else length // (2 * ranks)
        is_left_to_flash = (site.window or length) < length or not cudnn_part(block, block)
        return "torch-flash" if kernel == "cudnn" and is_left_to_flash else kernel

    # The methods below estimate the time of communication.

    def _micro_batch_seconds(self, computing: float) -> float:
        """Return the mean seconds per micro-batch, communication included. `computing` is the seconds without it."""
        stages = self._choice.layout.pipeline
        hidden_bytes = self._tokens * self._profile.hidden_bytes(self._item_bytes)
        seconds = self._with_weight_transfers(computing) + self._context_parallel_seconds()
        if stages > 1:
            seconds += (1 + self._backwards) * self._transfer(hidden_bytes, stages, messages=1)
        checkpointed = range(self._choice.recompute)
        offloaded_layers = sum(len(optimization.offloaded_layers(checkpointed)) for optimization in self._optimizations)
        return _overlapping(seconds, 2 * hidden_bytes * offloaded_layers / stages / _HOST_LINK)

    def _transfer(self, size: float, span: int, messages: int, is_pooled: bool = False) -> float:
        """Return the seconds to send `size` bytes within a process group.

        The group's members lie within a block of `span` consecutive ranks, so `span` decides whether it crosses nodes.

        Each device is assumed to have its own network link. Set `is_pooled` if all of a node's devices take part in the
        collective. The bandwidth between nodes is then the sum of those devices' links.
        """
        speed, latency = LINKS[self._hardware.link]
        if self._hardware.nodes > 1 and self._hardware.per_node % span:
            network_speed, network_latency = LINKS["network"]
            speed = min(speed, network_speed * (self._hardware.per_node if is_pooled else 1))
            latency = max(latency, network_latency)
        return size / speed + messages * latency

    def _all_reduce_seconds(self, gradient_bytes: float) -> float:
        """Return a step's time for all-reducing a rank's gradients with the replicas that hold the same weights."""
        layout = self._choice.layout
        replicas = layout.data * layout.context // layout.shard
        seconds = self._transfer(
            2 * gradient_bytes * (replicas - 1) / replicas,
            span=layout.devices,
            messages=2 * (replicas - 1),
            is_pooled=replicas == layout.devices,
        )
        return seconds * self._rules.all_reduces_per_step(self._choice, self._micro_batches)

    def _with_weight_transfers(self, computing: float) -> float:
        """Return the mean seconds per micro-batch, including the all-gathers and reduce-scatters of sharded weights.

        `computing` is the seconds of computation, with which these collectives overlap.
        """

        def seconds(is_first: bool, is_last: bool) -> float:
            all_gathers, reduce_scatters = self._rules.weight_transfers(self._choice, is_first, is_last)
            if self._is_forward_only:
                all_gathers = min(all_gathers, 1)
                reduce_scatters = 0
            return _overlapping(computing, self._sharding_seconds(all_gathers, reduce_scatters))

        if self._choice.keep_gathered == "none" or self._micro_batches == 1:
            return seconds(is_first=True, is_last=True)
        first = seconds(is_first=True, is_last=False)
        middle = seconds(is_first=False, is_last=False)
        last = seconds(is_first=False, is_last=True)
        return (first + (self._micro_batches - 2) * middle + last) / self._micro_batches

    def _sharding_seconds(self, all_gathers: int, reduce_scatters: int) -> float:
        """Return the seconds spent all-gathering the sharded weights and reduce-scattering their gradients.

        The arguments say how many times each collective is run over the whole model.
        """
        layout = self._choice.layout
        total = 0.0
        for whole_unit, count in self._profile.counts.distinct.items():
            for unit in whole_unit.split_off_experts(layout.expert):
                shard_size = layout.shard // unit.expert_parallel_size
                size = unit.size(self._rules.memory.row_multiple(layout) // unit.expert_parallel_size)
                moved = all_gathers * size.bytes(self._item_bytes) + reduce_scatters * 4 * size.trainable
                seconds = self._transfer(
                    moved * (shard_size - 1) / shard_size,
                    span=layout.shard,
                    messages=(all_gathers + reduce_scatters) * min(shard_size - 1, 16),
                    # Under expert parallelism, an expert's all-gather involves only the ranks that hold a shard of that
                    # expert. So the all-gather cannot use the network links of a node's other ranks.
                    is_pooled=unit.expert_parallel_size == 1,
                )
                if self._choice.offload == "all":
                    seconds += moved / shard_size / _HOST_LINK
                total += count * seconds
        return total

    def _context_parallel_seconds(self) -> float:
        """Return the time that context parallelism's communication adds to a micro-batch."""
        choice = self._choice
        ranks = choice.layout.context
        if ranks == 1:
            return 0.0
        item_bytes = self._profile.item_bytes
        # With `train.keep_attention`, activation checkpointing saves attention's output instead of recomputing it. Ring
        # attention then does not communicate when a layer is recomputed, but Ulysses still repeats its all-to-alls.
        recomputing_communicates = choice.uses_ulysses or not choice.keep_attention
        seconds = 0.0
        for layer, traits in enumerate(self._profile.traits.layers):
            is_recomputed = layer < choice.recompute and not self._is_forward_only
            for scan in self._scans(layer):
                size = self._tokens * all_to_all_elements(scan, ranks) * item_bytes * (ranks - 1) / ranks
                messages = (scan.operation.token_inputs + 1) * (ranks - 1)
                passes = (2 if is_recomputed else 1) + self._backwards
                seconds += passes * self._transfer(size, ranks, messages)
            forwards = 2 if is_recomputed and recomputing_communicates else 1
            for site in traits.attention:
                if choice.uses_ulysses:
                    seconds += self._ulysses_seconds(site, forwards)
                else:
                    seconds += self._ring_seconds(layer, site, forwards)
        return seconds

    def _ulysses_seconds(self, site: AttentionSite, forwards: int) -> float:
        """Return the seconds of one layer's Ulysses all-to-alls, which exchange queries, keys, values and outputs."""
        ranks = self._choice.layout.context
        bytes_per_head = self._tokens * site.head_dim * self._profile.item_bytes
        size = 2 * bytes_per_head * (site.heads + max(site.num_kv_heads, ranks)) * (ranks - 1) / ranks
        return (forwards + self._backwards) * self._transfer(size, ranks, messages=2 * (ranks - 1))

    def _ring_seconds(self, layer: int, site: AttentionSite, forwards: int) -> float:
        """Return the seconds that ring attention adds to one layer, beyond the attention computation itself.

        Each rank sends keys and values to the next rank, and merges partial attention outputs. The sending and the
        merging partly overlap with the attention computation.
        """
        ranks = self._choice.layout.context
        item_bytes = self._profile.item_bytes
        bytes_per_head = self._tokens * site.head_dim * item_bytes
        passes = forwards + self._backwards
        # Keys and values are sent round the ring of ranks in every forward and backward pass. The backward pass also
        # sends their gradients, in fp32.
        size = 2 * bytes_per_head * site.num_kv_heads * (ranks - 1) * (passes + self._backwards * 4 / item_bytes)
        sending = self._transfer(size, ranks, messages=(passes + self._backwards) * ranks)
        attending = self._attention_seconds(layer, site, forwards, self._speeds[0].half_flops)
        merging = 30 * passes * ranks * self._launch_seconds
        return _overlapping(attending, sending + merging) - attending


def _overlapping(first: float, second: float) -> float:
    """Return the total time of two overlapping activities: the longer time, plus a small fraction of the shorter."""
    return max(first, second) + 0.15 * min(first, second)
