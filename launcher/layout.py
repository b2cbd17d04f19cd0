"""What was decided for a job. Ranks carry a plan out and decide nothing."""

import bisect
from dataclasses import asdict, dataclass
from typing import Any, Literal

Precision = Literal["bf16", "fp16", "fp32", "bf16-pure"]
Engine = Literal["ddp", "fsdp", "zero3", "pipeline"]


def engine_of(strategy: str) -> Engine:
    """What holds the weights."""
    engines: dict[str, Engine] = {"ddp": "ddp", "zero3": "zero3", "pipeline": "pipeline"}
    return engines.get(strategy, "fsdp")


@dataclass(frozen=True)
class Layout:
    """The degrees of parallelism. Neighbouring ranks share a row, so that its traffic stays on the fastest links."""

    data: int = 1
    context: int = 1
    pipeline: int = 1
    shard: int = 1

    @property
    def devices(self) -> int:
        return self.data * self.context * self.pipeline

    def data_index(self, rank: int) -> int:
        """Which share of a step's rows `rank` works on."""
        return rank // (self.context * self.pipeline)

    def stage(self, rank: int) -> int:
        return rank % self.pipeline

    def passes(self, rows: int, micro_batch_size: int) -> int:
        """How many micro-batches each rank makes of a step's rows. 1F1B needs one for every stage."""
        return max(-(-rows // (self.data * micro_batch_size)), self.pipeline)


@dataclass(frozen=True)
class Choice:
    """One way to run a job."""

    strategy: str
    layout: Layout
    offload: str
    micro_batch_size: int
    recompute: int
    cuts: tuple[int, ...]
    keep_attention: bool = False
    tile: bool = False
    # What stays whole on each device through a step: none, weights, or all, which adds their gradients.
    keep_gathered: str = "none"
    pair_layers: bool = False

    @property
    def engine(self) -> Engine:
        return engine_of(self.strategy)

    def layers_of(self, stage: int) -> range:
        return range(self.cuts[stage], self.cuts[stage + 1])


@dataclass(frozen=True)
class DevicePlan:
    """`peak_bytes` is the peak of live tensors; `overhead_bytes` comes on top."""

    rank: int
    name: str
    capacity_bytes: int
    peak_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    overhead_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.overhead_bytes


@dataclass(frozen=True)
class Alternative:
    """A layout that was not chosen."""

    overrides: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class DiskUse:
    what: str
    path: str
    bytes: int


@dataclass(frozen=True)
class Plan:
    strategy: str
    layout: Layout
    device_type: str
    precision: Precision
    attention: str
    recompute: int
    keep_attention: bool
    tile: bool
    pair_layers: bool
    keep_gathered: str
    liger: bool
    compile: bool
    offload: str
    batch_size: int
    micro_batch_size: int
    # The passes that each rank makes in a full step.
    micro_batches: int
    longest_row: int
    parameters: int
    trainable_parameters: int
    # The first layer of each pipeline stage, then the number of layers.
    cuts: tuple[int, ...]
    devices: tuple[DevicePlan, ...]
    # Per node.
    host_bytes: int
    host_capacity_bytes: int | None
    step_seconds: float
    steps: int | None = None
    max_context: int = 0
    device_map: dict[str, int] | None = None
    deepspeed: dict[str, Any] | None = None
    disk: tuple[DiskUse, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    notes: tuple[str, ...] = ()
    # The kernels that the start-up check chooses among. Until it has, `attention` is the first.
    attention_candidates: tuple[str, ...] = ()
    # The most that one rank holds of a micro-batch.
    micro_batch_tokens: int = 0

    @property
    def total_seconds(self) -> float | None:
        return self.steps and self.steps * self.step_seconds

    @property
    def disk_bytes(self) -> int:
        return sum(use.bytes for use in self.disk)

    @property
    def tightest(self) -> DevicePlan:
        return max(self.devices, key=lambda device: device.needed_bytes / max(1, device.capacity_bytes))

    @property
    def engine(self) -> Engine:
        return engine_of(self.strategy)

    @property
    def choice(self) -> Choice:
        return Choice(
            self.strategy,
            self.layout,
            self.offload,
            self.micro_batch_size,
            self.recompute,
            self.cuts,
            self.keep_attention,
            self.tile,
            self.keep_gathered,
            self.pair_layers,
        )

    @property
    def offloads_activations(self) -> bool:
        return self.offload in ("activations", "all")

    def layers_of(self, stage: int) -> range:
        return range(self.cuts[stage], self.cuts[stage + 1])

    def stage_of(self, layer: int) -> int:
        return bisect.bisect_right(self.cuts, layer) - 1

    def as_json(self) -> dict[str, Any]:
        totals = {"total_seconds": self.total_seconds, "disk_bytes": self.disk_bytes}
        return {"version": 1, "ok": True, **asdict(self), **totals, "refusal": None}
