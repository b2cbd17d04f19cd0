"""What was decided for a job. Ranks carry a plan out, unless their checks pick other kernels."""

import bisect
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from launcher.parallel.mesh import Layout

Precision = Literal["bf16", "fp16", "fp32", "bf16-pure"]
# The strategies that are FSDP with context parallelism. Every other one is named after its engine.
CONTEXT_STRATEGIES = ("ring", "ulysses")
ATTENTION = "attention"
# The kernel of an operation that runs in plain PyTorch.
PLAIN = "torch"


def engine_of(strategy: str) -> str:
    """Name the engine that holds the weights under a strategy."""
    return "fsdp" if strategy in CONTEXT_STRATEGIES else strategy


@dataclass(frozen=True)
class Choice:
    """One way to run a job. Checkpoints store it, so its fields keep their names."""

    strategy: str
    layout: Layout
    offload: str
    micro_batch_size: int
    # How many layers have activation checkpointing: the first ones, since what they save is held longest.
    recompute: int
    # The first layer of each pipeline stage, then the number of layers.
    stage_boundaries: tuple[int, ...]
    # The keys of `train` whose memory savings are on, sorted.
    optimizations: tuple[str, ...] = ()
    # What stays whole on each device through a step: none, weights, or all, which adds their gradients.
    keep_gathered: str = "none"

    engine = property(lambda self: engine_of(self.strategy))
    keep_attention = property(lambda self: "keep_attention" in self.optimizations)
    tile = property(lambda self: "tile" in self.optimizations)
    pair_layers = property(lambda self: "pair_layers" in self.optimizations)

    @property
    def uses_ulysses(self) -> bool:
        return self.strategy == "ulysses" and self.layout.context > 1

    @property
    def offloads_activations(self) -> bool:
        return self.offload in ("activations", "all")

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all")

    def layers_of(self, stage: int) -> range:
        return range(self.stage_boundaries[stage], self.stage_boundaries[stage + 1])

    def with_optimizations(self, *keys: str) -> "Choice":
        return replace(self, optimizations=tuple(sorted({*self.optimizations, *keys})))

    def as_fields(self) -> dict[str, Any]:
        """Return the fields, and the three flags that plans and checkpoints have even when those savings are off."""
        return vars(self) | {"keep_attention": self.keep_attention, "tile": self.tile, "pair_layers": self.pair_layers}


# Checkpoints and a plan's JSON have these fields under other names.
_STORED_NAMES = {"stage_boundaries": "cuts", "optimizations": "savings"}


def with_stored_names(values: dict[str, Any]) -> dict[str, Any]:
    return {_STORED_NAMES.get(name, name): value for name, value in values.items()}


def with_field_names(stored: dict[str, Any]) -> dict[str, Any]:
    field_names = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
    return {field_names.get(name, name): value for name, value in stored.items()}


def with_savings_as_flags(values: dict[str, Any]) -> dict[str, Any]:
    """Put a choice's or a plan's fields as JSON has them, where each saving is a field of its own."""
    stored = with_stored_names(values)
    flags = dict.fromkeys(stored.pop("savings"), True)
    return stored | flags


@dataclass(frozen=True)
class KernelChoice:
    """The kernel on which some layers run an operation: attention, a hybrid's scan, or a fused operation."""

    operation: str
    layers: tuple[int, ...]
    # Until the start-up check has chosen, this is the first of the candidates.
    name: str
    candidates: tuple[str, ...]


def fused_operations(kernels: Iterable[KernelChoice]) -> frozenset[str]:
    """Name the operations, other than attention, that run on a kernel and not in plain PyTorch."""
    return frozenset(one.operation for one in kernels if one.operation != ATTENTION and one.name != PLAIN)


def attention_kernel_of(kernels: Iterable[KernelChoice], layer: int) -> str:
    return next(one.name for one in kernels if one.operation == ATTENTION and layer in one.layers)


def main_attention(kernels: Iterable[KernelChoice]) -> KernelChoice:
    """Pick the attention kernel of most layers. A model that takes none of ours has `stock`."""
    choices = (one for one in kernels if one.operation == ATTENTION)
    return max(choices, key=lambda one: len(one.layers), default=KernelChoice(ATTENTION, (), "stock", ("stock",)))


@dataclass(frozen=True)
class DevicePlan:
    """One device's predicted memory. `peak_bytes` is the peak of live tensors; `overhead_bytes` comes on top."""

    rank: int
    name: str
    capacity_bytes: int
    peak_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    overhead_bytes: int
    # What the allocator's cache also takes if there is room. The job fits without it, and is then a little slower.
    cached_bytes: int = 0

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
    """A job's choice, with what it is predicted to take. docs/planning.md explains the fields."""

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
    # How many each rank runs in a full step.
    micro_batches: int
    longest_row: int
    parameters: int
    trainable_parameters: int
    stage_boundaries: tuple[int, ...]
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
    optimizations: tuple[str, ...] = ()
    # Every layer's. `attention` and `attention_candidates` are those of most.
    kernels: tuple[KernelChoice, ...] = ()
    objective: str = "sft"
    # Of scoring the pairs with the reference model, once, unless that has been done.
    reference_seconds: float = 0
    # Of the stock model's weights, those that are trained themselves or through an adapter.
    reached_share: float = 1
    # The kernels that the busiest rank launches in a step, outside its optimizer and its transfers.
    launches: int = 0
    # Of the layers' matmuls, forward and backward, without attention's scores and without recomputation.
    flops_per_token: float = 0

    @property
    def total_seconds(self) -> float | None:
        return self.steps and self.steps * self.step_seconds + self.reference_seconds

    @property
    def disk_bytes(self) -> int:
        return sum(use.bytes for use in self.disk)

    @property
    def tightest(self) -> DevicePlan:
        return max(self.devices, key=lambda device: device.needed_bytes / max(1, device.capacity_bytes))

    @property
    def engine(self) -> str:
        return engine_of(self.strategy)

    @property
    def choice(self) -> Choice:
        return Choice(**{field.name: getattr(self, field.name) for field in fields(Choice)})

    def layers_of(self, stage: int) -> range:
        return self.choice.layers_of(stage)

    def stage_of(self, layer: int) -> int:
        return bisect.bisect_right(self.stage_boundaries, layer) - 1

    @property
    def offloads_activations(self) -> bool:
        return self.choice.offloads_activations

    def as_json(self) -> dict[str, Any]:
        totals = {"total_seconds": self.total_seconds, "disk_bytes": self.disk_bytes}
        return {"version": 1, "ok": True, **with_savings_as_flags(asdict(self)), **totals, "refusal": None}
