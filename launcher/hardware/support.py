"""Cards and platforms that torch, or shardfit, cannot use."""

import re
from pathlib import Path

import torch

from launcher.errors import Refusal

# From 2.11 on, the torch on PyPI is built for CUDA 13, which has dropped the generations before this.
_OLDEST_IN_PYPI_TORCH = (7, 5)
_OTHER_BUILD = "Install a build of torch for CUDA 12.6, as its site describes."


def check_platform() -> None:
    if torch.version.hip:
        raise Refusal(
            "devices",
            f"torch {torch.__version__} is a ROCm build, and shardfit's kernels and memory figures are for NVIDIA "
            "GPUs.\n  To use the CPU, add --cpu-ranks 2.",
        )


def other_accelerator() -> str:
    """Give a clause about an accelerator here that is not NVIDIA's, if there is one."""
    return "; this machine's AMD GPU would need ROCm, which is not supported" if Path("/dev/kfd").exists() else ""


def check_kernels_exist(name: str, capability: tuple[int, int]) -> None:
    """Refuse a card here for which this build of torch has no code, as a binary or as PTX."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(found[1], (int(found[2]), int(found[3]))) for found in built if found]
    if targets and not any(at <= capability and (kind == "compute" or at[0] == capability[0]) for kind, at in targets):
        advice = _OTHER_BUILD if capability < _OLDEST_IN_PYPI_TORCH else "Install a build of torch for a newer CUDA."
        card = f"{name} (capability {capability[0]}.{capability[1]})"
        raise Refusal("devices", f"torch {torch.__version__} has no kernels for {card}.\n  {advice}")


def old_card_warnings(cards: list[tuple[str, tuple[int, int]]]) -> list[str]:
    """Warn of cards that need another build than PyPI's, where the torch that will drive them is not known."""
    old = dict.fromkeys(name for name, capability in cards if capability < _OLDEST_IN_PYPI_TORCH)
    return [f"Warning: from 2.11 on, PyPI's torch has no kernels for {name}. {_OTHER_BUILD}" for name in old]
