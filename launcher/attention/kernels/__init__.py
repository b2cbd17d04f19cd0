"""The attention kernels: which of them can do a given job, and how fast each is expected to be."""

from collections.abc import Collection
from dataclasses import dataclass

from launcher.attention.kernels.aten import CpuKernel, CudaEfficientKernel, CudaFlashKernel, CudnnKernel
from launcher.attention.kernels.base import Kernel
from launcher.attention.kernels.packages import PACKAGES
from launcher.attention.kernels.tiled import TiledKernel
from launcher.errors import Refusal

Capability = tuple[int, int]

# Assumed shares of a card's 16-bit peak, forward and backward, by its generation: up to Ada and on workstation cards,
# on Hopper, and on Blackwell. docs/planning.md gives their basis. Of two equal kernels, the earlier is preferred.
_SHARES_OF_PEAK = {
    "flash": (0.5, 0.35, 0.18),
    "flash3": (0.5, 0.62, 0.18),
    "flash4": (0.45, 0.6, 0.6),
    "torch-flash": (0.45, 0.33, 0.17),
    "cudnn": (0.45, 0.56, 0.55),
    "torch-efficient": (0.3, 0.18, 0.09),
    "flex": (0.28, 0.18, 0.09),
    "tiled": (0.05, 0.05, 0.02),
}
# Far slower than the others, so each is used only if every kernel before it fails.
RESERVES = ("torch-efficient", "flex", "tiled")
# Kernels that cap scores, and kernels with dropout.
_SOFTCAP = ("flash", "flash3", "flash4", "flex", "tiled")
_DROPOUT = ("flash", "torch-flash", "torch-efficient", "flex", "tiled")
# The major capabilities of the kernels that only some cards run.
_GENERATIONS = {"flash3": ((8, 9), "an Ampere, Ada or Hopper card"), "flash4": ((9, 10, 11), "a Hopper or B200 card")}


@dataclass(frozen=True)
class KernelNeeds:
    """What a job asks of a kernel. `capability` is the oldest card's, and None on the CPU."""

    capability: Capability | None
    is_16_bit: bool
    head_width: int
    softcap: bool
    dropout: bool


def share_of_peak(name: str, capability: Capability) -> float:
    return _SHARES_OF_PEAK[name][{9: 1, 10: 2, 11: 2}.get(capability[0], 0)]


def obstacle(name: str, needs: KernelNeeds) -> str | None:
    """Say why a kernel cannot do the job, in words that follow its name."""
    capability = needs.capability
    if name != "tiled" and (name == "torch-cpu") != (capability is None):
        return "needs a GPU" if capability is None else "runs on the CPU"
    if needs.softcap and name not in _SOFTCAP:
        return "cannot soft-cap scores"
    if needs.dropout and name not in _DROPOUT:
        return "has no dropout"
    if name == "flash" and needs.softcap and needs.dropout:
        return "cannot soft-cap scores with dropout"
    if capability is None or name in RESERVES:
        return None
    if capability < (8, 0) or not needs.is_16_bit:
        return "needs 16-bit precision on an Ampere card or later"
    if name in _GENERATIONS and capability[0] not in _GENERATIONS[name][0]:
        return f"needs {_GENERATIONS[name][1]}"
    return None if _takes_width(name, capability, needs) else f"cannot take heads {needs.head_width} wide"


def _takes_width(name: str, capability: Capability, needs: KernelNeeds) -> bool:
    width = needs.head_width
    if name in ("cudnn", "flash4"):
        return width <= (256 if capability == (9, 0) else 128)
    # Only the A100 and H100 have the shared memory for the widest heads' backward pass in every case.
    has_room = capability in ((8, 0), (9, 0)) or (width == 256 and not needs.dropout)
    return width <= (256 if has_room else 192)


def candidate_kernels(asked: str, needs: KernelNeeds, packaged: Collection[str]) -> list[str]:
    """List the kernels that `model.attention` allows, fastest first. `packaged` are those that can be imported."""
    capability = needs.capability
    if asked == "auto" and capability:
        names = sorted(_SHARES_OF_PEAK, key=lambda name: (name in RESERVES, -share_of_peak(name, capability)))
        return [name for name in names if (name in packaged or name not in PACKAGES) and not obstacle(name, needs)]
    if asked == "auto":
        return [name for name in ("torch-cpu", "tiled") if not obstacle(name, needs)]
    names = [asked] if asked != "torch" else ["torch-flash", "torch-efficient"] if capability else ["torch-cpu"]
    able = [name for name in names if not obstacle(name, needs)]
    if not able:
        raise Refusal("unsupported", f"model.attention={asked} {obstacle(names[-1], needs)}. Use model.attention=auto.")
    return able[:1]


def has_own_window(name: str) -> bool:
    """Whether the kernel slides a window by itself. Unlike `make_kernel`, this imports no package."""
    return _kernel_class(name).has_window


def tile_size(device_type: str) -> int:
    return 256 if device_type == "cpu" else 1024


def make_kernel(name: str, device_type: str) -> Kernel:
    return TiledKernel(tile_size(device_type)) if name == "tiled" else _kernel_class(name)()


def _kernel_class(name: str) -> type[Kernel]:
    if name == "flex":  # Importing it loads torch's compiler.
        from launcher.attention.kernels.flex import FlexKernel

        return FlexKernel
    built_in: dict[str, type[Kernel]] = {
        "cudnn": CudnnKernel,
        "torch-flash": CudaFlashKernel,
        "torch-efficient": CudaEfficientKernel,
        "torch-cpu": CpuKernel,
        "tiled": TiledKernel,
    }
    return PACKAGES[name].kernel if name in PACKAGES else built_in[name]
