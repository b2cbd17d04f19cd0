"""Classes that describe a job's devices to the planner, and the dtypes that each `train.precision` uses."""

from dataclasses import dataclass
from functools import cached_property

import torch

from launcher.errors import Refusal
from launcher.parallel.plans import Precision

DTYPES: dict[Precision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "bf16-pure": torch.bfloat16,
}


def trainable_dtype(precision: Precision) -> torch.dtype:
    """Return the dtype of the trainable weights, their gradients and their optimizer state."""
    return torch.bfloat16 if precision == "bf16-pure" else torch.float32


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype that a matmul would cast `tensor` to: the autocast dtype under autocast, else `tensor.dtype`."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


@dataclass(frozen=True)
class Speed:
    """A device's peak FLOP/s in 16 bits and in 32 bits, and its memory bandwidth in bytes per second."""

    half_flops: float
    single_flops: float
    memory_bytes: float


@dataclass(frozen=True)
class Device:
    type: str
    index: int
    name: str
    host: str
    # The device memory that this job may use, which can be less than the device has.
    memory_bytes: int
    speed: Speed
    capability: tuple[int, int] | None = None
    uuid: str | None = None

    @property
    def label(self) -> str:
        return f"{self.host}/{self.type}:{self.index}"

    def torch_device(self) -> torch.device:
        return torch.device("cpu") if self.type == "cpu" else torch.device(self.type, self.index)


@dataclass(frozen=True)
class Hardware:
    """A job's devices, in rank order. `link` is the interconnect within a node: "nvlink", "pcie" or "cpu"."""

    devices: tuple[Device, ...]
    link: str
    # The host memory of each node, or None if it is unknown.
    host_bytes: int | None
    # True if these are the devices of the machine that this process runs on. False if they are only described by
    # command-line flags such as `--gpus`.
    is_real: bool
    notes: tuple[str, ...] = ()

    @property
    def on_gpus(self) -> bool:
        return self.devices[0].type != "cpu"

    @cached_property
    def nodes(self) -> int:
        return len({device.host for device in self.devices})

    @cached_property
    def per_node(self) -> int:
        return -(-len(self.devices) // self.nodes)

    @property
    def noun(self) -> str:
        return "GPU" if self.on_gpus else "CPU rank"

    @cached_property
    def oldest_capability(self) -> tuple[int, int] | None:
        return min((device.capability for device in self.devices if device.capability), default=None)

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether every device is an Ampere or later GPU.

        shardfit's Triton kernels need such a GPU, and so do the fused kernels of recurrent layers such as Mamba.
        """
        return (self.oldest_capability or (0, 0)) >= (8, 0)


def join_nodes(nodes: list[Hardware]) -> Hardware:
    """Combine several nodes into one job's hardware, with the slowest link and the smallest host memory among them."""
    host_bytes = min((node.host_bytes for node in nodes if node.host_bytes is not None), default=None)
    link = "pcie" if any(node.link == "pcie" for node in nodes) else nodes[0].link
    notes = tuple(dict.fromkeys(note for node in nodes for note in node.notes))
    return Hardware(tuple(device for node in nodes for device in node.devices), link, host_bytes, True, notes)


def choose_precision(asked: str, hardware: Hardware) -> Precision:
    """Turn the `train.precision` setting, which may be "auto", into a precision that the job's oldest GPU supports.

    Support for bf16 is judged by compute capability. torch's `is_bf16_supported` is not used, because it is also true
    where bf16 is only emulated.
    """
    oldest = hardware.oldest_capability
    has_bf16 = oldest is None or oldest >= (8, 0)
    if asked == "auto":
        if oldest is None:
            return "fp32"
        return "bf16" if has_bf16 else "fp16"
    if asked.startswith("bf16") and not has_bf16:
        card = next(device for device in hardware.devices if device.capability == oldest)
        raise Refusal("unsupported", f"{card.name} ({card.label}) has no bf16 arithmetic. Use train.precision=fp16.")
    return next(precision for precision in DTYPES if precision == asked)
