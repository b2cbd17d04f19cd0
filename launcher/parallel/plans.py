"""What the planner decided for a job, and what it predicts. Every rank receives the same plan and follows it."""

import bisect
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from launcher.parallel.mesh import Layout
from launcher.parallel.sampling_plan import SamplingPlan

Precision = Literal["bf16", "fp16", "fp32", "bf16-pure"]
# The values of the recipe's `strategy` that use context parallelism. Both run on the "fsdp" training engine. Every
# other strategy runs on the engine of the same name.
CONTEXT_STRATEGIES = ("ring", "ulysses")
# The value of `KernelChoice.operation` for attention kernels.
ATTENTION = "attention"
# The kernel name of an operation that runs in plain PyTorch.
PLAIN = "torch"


def engine_of(strategy: str) -> str:
    """Return the name of the training engine that implements a strategy, such as "fsdp" for the "ring" strategy."""
    return "fsdp" if strategy in CONTEXT_STRATEGIES else strategy


@dataclass(frozen=True)
class Choice:
    """One candidate way to run a job, of the many that the planner compares.

    Checkpoints store these fields by name, so renaming a field would break existing checkpoints.
    """

    strategy: str
    layout: Layout
    offload: str
    micro_batch_size: int
    # The number of layers that use activation checkpointing. The model's first layers are the ones checkpointed,
    # because their activations would stay in memory longest.
    recompute: int
    # The index of each pipeline stage's first layer, followed by the model's total number of layers.
    stage_boundaries: tuple[int, ...]
    # The sorted names of the enabled memory optimizations, such as ("pair_layers", "tile"). Each name is a key of the
    # recipe's `train` section.
    optimizations: tuple[str, ...] = ()
    # What FSDP keeps unsharded through a step: "none", "weights", or "all" for weights and gradients.
    keep_gathered: str = "none"

    @property
    def engine(self) -> str:
        return engine_of(self.strategy)

    @property
    def keep_attention(self) -> bool:
        return "keep_attention" in self.optimizations

    @property
    def tile(self) -> bool:
        return "tile" in self.optimizations

    @property
    def pair_layers(self) -> bool:
        return "pair_layers" in self.optimizations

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


# The fields of `Choice` that a checkpoint stores under other names.
_STORED_NAMES = {"stage_boundaries": "cuts", "optimizations": "savings"}


def with_stored_names(values: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of `values` from `Choice`'s field names to the names that a checkpoint stores.

    For example, "stage_boundaries" becomes "cuts".
    """
    return {_STORED_NAMES.get(name, name): value for name, value in values.items()}


def with_field_names(stored: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of `stored` from the names that a checkpoint stores to `Choice`'s field names.

    For example, "cuts" becomes "stage_boundaries".
    """
    field_names = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
    return {field_names.get(name, name): value for name, value in stored.items()}


@dataclass(frozen=True)
class KernelChoice:
    """The kernel chosen for one operation, such as attention, a Mamba layer's scan or RMS norm.

    `layers` has the indices of the decoder layers that use this kernel.
    """

    operation: str
    layers: tuple[int, ...]
    # The name of the kernel in use. It is `candidates[0]` until the ranks have tested the candidates at start-up and
    # picked one.
    name: str
    candidates: tuple[str, ...]


def fused_operations(kernels: Iterable[KernelChoice]) -> frozenset[str]:
    """Return the operations, other than attention, that run on a fused kernel and not in plain PyTorch."""
    return frozenset(kernel.operation for kernel in kernels if kernel.operation != ATTENTION and kernel.name != PLAIN)


def attention_kernel_of(kernels: Iterable[KernelChoice], layer: int) -> str:
    return next(kernel.name for kernel in kernels if kernel.operation == ATTENTION and layer in kernel.layers)


def main_attention(kernels: Iterable[KernelChoice]) -> KernelChoice:
    """Return the `KernelChoice` of the attention kernel that the most layers use.

    If the model keeps its own attention code, the result is a placeholder whose name is "stock".
    """
    attention_kernels = (kernel for kernel in kernels if kernel.operation == ATTENTION)
    stock = KernelChoice(ATTENTION, layers=(), name="stock", candidates=("stock",))
    return max(attention_kernels, key=lambda kernel: len(kernel.layers), default=stock)


@dataclass(frozen=True)
class DevicePlan:
    """One device's predicted memory use.

    `peak_bytes` is the peak size of the live tensors. The device also needs `overhead_bytes`, for the CUDA context,
    NCCL's buffers and fragmentation.
    """

    rank: int
    name: str
    capacity_bytes: int
    peak_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    overhead_bytes: int
    # Bytes of freed memory that the CUDA allocator keeps cached for reuse, on top of `needed_bytes`. The job does not
    # depend on this cache: if the device has no memory to spare for it, the job only runs a little slower.
    cached_bytes: int = 0

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.overhead_bytes


@dataclass(frozen=True)
class Alternative:
    """A parallel layout that the planner rejected.

    `reason` says why. `overrides` are the command-line settings that ask for this layout, such as "strategy=fsdp".
    """

    overrides: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class LargerBatch:
    """The speed that the job would reach with a larger `train.batch_size`, and the strategy that would reach it."""

    batch_size: int
    tokens_per_second: float
    strategy: str


@dataclass(frozen=True)
class DiskUse:
    what: str
    path: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class ImagePlan:
    """The images that a job is planned for, and the vision tower that encodes them."""

    # The largest and the mean number of tokens per image, and the fraction of all tokens that are image tokens.
    largest_tokens: int
    mean_tokens: float
    token_share: float
    # The recipe's `method.vision`.
    vision: str
    tower_parameters: int
    tower_trainable_parameters: int
    # The bytes of the tower's weights, and the further bytes that it needs for the largest image.
    tower_weights_bytes: int
    tower_activations_bytes: int


@dataclass(frozen=True, kw_only=True)
class TeacherPlan:
    """The teacher's pass, which runs before the student of a distillation job is loaded."""

    name: str
    # How the teacher runs. None if all of its states are stored already, so that it does not run.
    plan: "Plan | None"
    # The folder for the teacher's hidden states, and the size of the state of one target token.
    store: str
    state_bytes: int
    # The number of states that are still to be stored, or None if the size of the data is unknown.
    targets: int | None
    # The time to load the teacher, run it and write its states. It is 0 if the size of the data is unknown.
    seconds: float

    @property
    def store_bytes(self) -> int | None:
        return None if self.targets is None else self.targets * self.state_bytes

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"plan": self.plan and self.plan.as_json(), "store_bytes": self.store_bytes}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job will run, and the memory and time it is predicted to need. docs/planning.md explains its JSON form."""

    # The fields in this section tell the ranks how to run the job.

    choice: Choice
    device_type: str
    precision: Precision
    kernels: tuple[KernelChoice, ...]
    compile: bool
    batch_size: int
    # The maximum number of tokens in a micro-batch on one rank. Under context parallelism, only that rank's part of the
    # micro-batch counts.
    micro_batch_tokens: int
    # True if the plan is for an evaluation. No memory is then reserved for a backward pass, and no optimizer is built.
    is_forward_only: bool = False
    # The vision tower's work for one image token, relative to the language model's work for any one token. The ranks
    # use it to share out a step's sequences evenly. It is 0 if the data has no images.
    image_token_cost: float = 0
    # The config for DeepSpeed, under `strategy=zero3`.
    deepspeed: dict[str, Any] | None = None
    # How the ranks generate replies between steps, if the job has task metrics.
    sampling: SamplingPlan | None = None
    teacher: TeacherPlan | None = None

    # The fields in this section are the figures and predictions that are reported to the user.

    objective: str
    # For GRPO, the replies to each prompt. `batch_size` then counts prompts, and `micro_batch_size` counts replies.
    group_size: int | None = None
    steps: int | None
    # How many micro-batches each rank runs in one optimizer step, if the step has all `batch_size` sequences.
    micro_batches: int
    # The number of tokens in the longest sequence.
    longest_row: int
    # The length, in tokens, of the longest sequence that would fit in memory. None if the planner was not asked to
    # search for that length.
    max_context: int | None = None
    # The longest sequence, in tokens, that the model was trained or scaled for. None if its config does not say.
    trained_length: int | None = None
    parameters: int
    trainable_parameters: int
    # The fraction of the base model's parameters that training affects. These are the trainable parameters, and all the
    # elements of each frozen weight matrix that has a LoRA adapter.
    reached_share: float
    images: ImagePlan | None = None
    # The pipeline stage of each module, written as an Accelerate `device_map`.
    device_map: dict[str, int] | None = None
    devices: tuple[DevicePlan, ...]
    # The bytes of host memory that each node needs (`host_bytes`) and that each node has (`host_capacity_bytes`).
    host_bytes: int
    host_capacity_bytes: int | None
    disk: tuple[DiskUse, ...] = ()
    step_seconds: float
    # The mean number of tokens in a step, over all devices.
    tokens_per_step: float
    # The seconds to read the weights, and to write every checkpoint and the result.
    loading_seconds: float = 0
    saving_seconds: float = 0
    # The seconds needed to compute the reference model's log-probabilities for all preference pairs. This is done once,
    # before the first step.
    reference_seconds: float
    # The number of kernel launches per step on the busiest rank, excluding the optimizer and communication.
    launches: int
    # The FLOPs per token of the layers' matmuls, forward and backward, excluding attention scores and recomputation.
    flops_per_token: float
    alternatives: tuple[Alternative, ...]
    # Batch sizes that would train much faster than the default one. Only `shardfit plan` looks for them.
    larger_batches: tuple[LargerBatch, ...] = ()
    notes: tuple[str, ...]

    # The properties in this section are shortcuts to the attributes of `self.choice`.

    @property
    def strategy(self) -> str:
        return self.choice.strategy

    @property
    def engine(self) -> str:
        return self.choice.engine

    @property
    def layout(self) -> Layout:
        return self.choice.layout

    @property
    def offload(self) -> str:
        return self.choice.offload

    @property
    def offloads_activations(self) -> bool:
        return self.choice.offloads_activations

    @property
    def micro_batch_size(self) -> int:
        return self.choice.micro_batch_size

    @property
    def recompute(self) -> int:
        return self.choice.recompute

    @property
    def stage_boundaries(self) -> tuple[int, ...]:
        return self.choice.stage_boundaries

    @property
    def optimizations(self) -> tuple[str, ...]:
        return self.choice.optimizations

    @property
    def keep_attention(self) -> bool:
        return self.choice.keep_attention

    @property
    def tile(self) -> bool:
        return self.choice.tile

    @property
    def pair_layers(self) -> bool:
        return self.choice.pair_layers

    @property
    def keep_gathered(self) -> str:
        return self.choice.keep_gathered

    def layers_of(self, stage: int) -> range:
        return self.choice.layers_of(stage)

    def stage_of(self, layer: int) -> int:
        return bisect.bisect_right(self.stage_boundaries, layer) - 1

    # The properties in this section summarise the plan's kernels and devices.

    @property
    def attention(self) -> str:
        """The attention kernel that most layers use."""
        return main_attention(self.kernels).name

    @property
    def attention_candidates(self) -> tuple[str, ...]:
        """The attention kernels that the ranks test at start-up before they pick one.

        If layers have different lists of candidates, this is the list that the most layers have.
        """
        return main_attention(self.kernels).candidates

    @property
    def liger(self) -> bool:
        """Whether any operation uses a Liger kernel."""
        return any(kernel.name == "liger" for kernel in self.kernels)

    @property
    def total_seconds(self) -> float | None:
        """The time of the whole job, with loading and saving, or None if the number of steps is unknown."""
        if not self.steps:
            return None
        outside_steps = self.loading_seconds + self.reference_seconds + self.saving_seconds
        outside_steps += self.teacher.seconds if self.teacher else 0
        return self.steps * self.step_seconds + outside_steps + (self.sampling.total_seconds if self.sampling else 0)

    @property
    def tokens_per_second(self) -> float:
        """The speed of all devices together while they run steps."""
        return self.tokens_per_step / self.step_seconds

    @property
    def gpu_hours(self) -> float | None:
        """The total time in hours, multiplied by the number of devices."""
        return self.total_seconds and self.total_seconds / 3600 * len(self.devices)

    @property
    def fits(self) -> bool:
        """Whether the devices and the host have enough memory. If not, the plan is a refusal's, or was forced."""
        fits_host = self.host_capacity_bytes is None or self.host_bytes <= self.host_capacity_bytes
        fits_teacher = not (self.teacher and self.teacher.plan) or self.teacher.plan.fits
        return fits_host and fits_teacher and self.tightest.needed_bytes <= self.tightest.capacity_bytes

    @property
    def disk_bytes(self) -> int:
        return sum(use.bytes for use in self.disk)

    @property
    def tightest(self) -> DevicePlan:
        """The `DevicePlan` of the device that needs the largest fraction of its memory."""
        return max(self.devices, key=lambda device: device.needed_bytes / max(1, device.capacity_bytes))

    def as_json(self) -> dict[str, Any]:
        """Return the plan as the JSON object that `plan --json` prints and that a run saves in plan.json."""
        return {
            "version": 1,
            "ok": True,
            "strategy": self.strategy,
            "layout": asdict(self.layout),
            "device_type": self.device_type,
            "precision": self.precision,
            "attention": self.attention,
            "recompute": self.recompute,
            # The JSON always has the keys "keep_attention", "tile" and "pair_layers". Any other memory optimization
            # gets a key only if it is enabled.
            "keep_attention": self.keep_attention,
            "tile": self.tile,
            "pair_layers": self.pair_layers,
            **dict.fromkeys(self.optimizations, True),
            "keep_gathered": self.keep_gathered,
            "liger": self.liger,
            "compile": self.compile,
            "offload": self.offload,
            "batch_size": self.batch_size,
            **({"group_size": self.group_size} if self.group_size else {}),
            "micro_batch_size": self.micro_batch_size,
            "micro_batches": self.micro_batches,
            "longest_row": self.longest_row,
            "parameters": self.parameters,
            "trainable_parameters": self.trainable_parameters,
            "cuts": self.stage_boundaries,
            "devices": tuple(map(asdict, self.devices)),
            "host_bytes": self.host_bytes,
            "host_capacity_bytes": self.host_capacity_bytes,
            "step_seconds": self.step_seconds,
            "steps": self.steps,
            "max_context": self.max_context,
            "device_map": deepcopy(self.device_map),
            "deepspeed": deepcopy(self.deepspeed),
            "disk": tuple(map(asdict, self.disk)),
            "alternatives": tuple(map(asdict, self.alternatives)),
            "notes": self.notes,
            "attention_candidates": self.attention_candidates,
            "micro_batch_tokens": self.micro_batch_tokens,
            "kernels": tuple(map(asdict, self.kernels)),
            "objective": self.objective,
            "reference_seconds": self.reference_seconds,
            "reached_share": self.reached_share,
            "images": self.images and asdict(self.images) | {"token_cost": self.image_token_cost},
            "sampling": self.sampling and asdict(self.sampling),
            "teacher": self.teacher and self.teacher.as_json(),
            "launches": self.launches,
            "flops_per_token": self.flops_per_token,
            "total_seconds": self.total_seconds,
            "loading_seconds": self.loading_seconds,
            "saving_seconds": self.saving_seconds,
            "tokens_per_step": self.tokens_per_step,
            "tokens_per_second": self.tokens_per_second,
            "gpu_hours": self.gpu_hours,
            "larger_batches": tuple(map(asdict, self.larger_batches)),
            "trained_length": self.trained_length,
            "fits": self.fits,
            "disk_bytes": self.disk_bytes,
            "refusal": None,
        }
