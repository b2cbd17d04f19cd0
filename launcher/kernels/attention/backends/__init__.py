"""The attention kernels: which of them can do a given job, and how fast each is expected to be."""

from collections.abc import Collection
from dataclasses import dataclass

from launcher.errors import Refusal
from launcher.kernels.attention.backends.aten import CpuKernel, CudaEfficientKernel, CudaFlashKernel, CudnnKernel
from launcher.kernels.attention.backends.base import Kernel
from launcher.kernels.attention.backends.packages import PACKAGES
from launcher.kernels.attention.backends.tiled import TiledKernel

Capability = tuple[int, int]


@dataclass(frozen=True)
class KernelFacts:
    """The features that an attention kernel supports, and the speed that the planner assumes for the kernel.

    The source of the speed figures is given in docs/planning.md.
    """

    # The fraction of a GPU's 16-bit peak FLOP/s that the kernel reaches over the forward and backward passes. There is
    # one figure for each of three kinds of GPU: (any other GPU, Hopper, data-centre Blackwell).
    shares_of_peak: tuple[float, float, float]
    softcap: bool = False
    dropout: bool = False
    # Whether the kernel is only a fallback. A fallback is far slower than the other kernels, and is used only if every
    # faster kernel is unavailable or fails its trial run before training.
    is_reserve: bool = False
    # The major compute capabilities that can run the kernel, and a phrase that names those GPUs in error messages. None
    # means that any Ampere or later GPU can run the kernel.
    cards: tuple[tuple[int, ...], str] | None = None


# Of two equally fast kernels, the one listed first is preferred.
KERNELS = {
    "flash": KernelFacts((0.5, 0.35, 0.18), softcap=True, dropout=True),
    "flash3": KernelFacts((0.5, 0.62, 0.18), softcap=True, cards=((8, 9), "an Ampere, Ada or Hopper card")),
    "flash4": KernelFacts((0.45, 0.6, 0.6), softcap=True, cards=((9, 10, 11), "a Hopper or B200 card")),
    "torch-flash": KernelFacts((0.45, 0.33, 0.17), dropout=True),
    "cudnn": KernelFacts((0.45, 0.56, 0.55)),
    "torch-cpu": KernelFacts((0.5, 0.5, 0.5)),
    "torch-efficient": KernelFacts((0.3, 0.18, 0.09), dropout=True, is_reserve=True),
    "flex": KernelFacts((0.28, 0.18, 0.09), softcap=True, dropout=True, is_reserve=True),
    "tiled": KernelFacts((0.05, 0.05, 0.02), softcap=True, dropout=True, is_reserve=True),
}


@dataclass(frozen=True)
class KernelNeeds:
    """What a job needs from an attention kernel.

    `capability` is the compute capability of the job's oldest GPU, or None if the job runs on the CPU.
    """

    capability: Capability | None
    is_16_bit: bool
    head_dim: int
    softcap: bool
    dropout: bool


def share_of_peak(name: str, capability: Capability) -> float:
    """Return the fraction of a GPU's 16-bit peak FLOP/s that the named kernel is assumed to reach."""
    on_others, on_hopper, on_blackwell = KERNELS[name].shares_of_peak
    return {9: on_hopper, 10: on_blackwell, 11: on_blackwell}.get(capability[0], on_others)


def obstacle(name: str, needs: KernelNeeds) -> str | None:
    """Return why a kernel cannot run the job, as a phrase such as "has no dropout", or None if it can."""
    capability = needs.capability
    facts = KERNELS[name]
    if name != "tiled" and (name == "torch-cpu") != (capability is None):
        return "needs a GPU" if capability is None else "runs on the CPU"
    if needs.softcap and not facts.softcap:
        return "cannot soft-cap scores"
    if needs.dropout and not facts.dropout:
        return "has no dropout"
    if name == "flash" and needs.softcap and needs.dropout:
        return "cannot soft-cap scores with dropout"
    if capability is None or facts.is_reserve:
        return None
    if capability < (8, 0) or not needs.is_16_bit:
        return "needs 16-bit precision on an Ampere card or later"
    if facts.cards and capability[0] not in facts.cards[0]:
        return f"needs {facts.cards[1]}"
    return None if _supports_head_dim(name, capability, needs) else f"cannot take heads {needs.head_dim} wide"


def _supports_head_dim(name: str, capability: Capability, needs: KernelNeeds) -> bool:
    head_dim = needs.head_dim
    if name in ("cudnn", "flash4"):
        return head_dim <= (256 if capability == (9, 0) else 128)
    # With a head_dim above 192, FlashAttention's backward pass needs more shared memory than most GPUs have. The A100
    # and H100 have enough. Other GPUs have enough only in one special case: a head_dim of exactly 256 without dropout.
    has_room = capability in ((8, 0), (9, 0)) or (head_dim == 256 and not needs.dropout)
    return head_dim <= (256 if has_room else 192)


def candidate_kernels(asked: str, needs: KernelNeeds, packaged: Collection[str]) -> list[str]:
    """List the kernels that `model.attention=<asked>` allows, fastest first.

    Some kernels, such as "flash3", need an optional package. `packaged` names those whose package can be imported.
    """
    capability = needs.capability
    if asked == "auto":
        names = sorted(KERNELS, key=lambda name: (KERNELS[name].is_reserve, -share_of_peak(name, capability or (0, 0))))
        return [name for name in names if (name in packaged or name not in PACKAGES) and not obstacle(name, needs)]
    names = [asked]
    if asked == "torch":
        names = ["torch-flash", "torch-efficient"] if capability else ["torch-cpu"]
    usable = [name for name in names if not obstacle(name, needs)]
    if not usable:
        raise Refusal("unsupported", f"model.attention={asked} {obstacle(names[-1], needs)}. Use model.attention=auto.")
    return usable[:1]


def has_own_window(name: str) -> bool:
    """Say whether a kernel has built-in sliding windows. Unlike `make_kernel`, this imports no optional package."""
    return _kernel_class(name).has_window


def tile_size(device_type: str) -> int:
    return 256 if device_type == "cpu" else 1024


def make_kernel(name: str, device_type: str) -> Kernel:
    return TiledKernel(tile_size(device_type)) if name == "tiled" else _kernel_class(name)()


def _kernel_class(name: str) -> type[Kernel]:
    if name == "flex":  # The flex kernel is imported only when needed, because importing it loads torch's compiler.
        from launcher.kernels.attention.backends.flex import FlexKernel

        return FlexKernel
    built_in: dict[str, type[Kernel]] = {
        "cudnn": CudnnKernel,
        "torch-flash": CudaFlashKernel,
        "torch-efficient": CudaEfficientKernel,
        "torch-cpu": CpuKernel,
        "tiled": TiledKernel,
    }
    return PACKAGES[name].kernel if name in PACKAGES else built_in[name]
