"""Checks that raise an error, or warn, if torch or shardfit cannot use a GPU or a platform."""

import re
from pathlib import Path

import torch

from launcher.errors import Refusal

# From 2.11 on, PyPI's torch is built for CUDA 13, which does not support GPUs below this compute capability.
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
    """Return a clause to add to the "no GPU" message if this machine has an AMD GPU, and otherwise an empty string."""
    return "; this machine's AMD GPU would need ROCm, which is not supported" if Path("/dev/kfd").exists() else ""


def check_kernels_exist(name: str, capability: tuple[int, int]) -> None:
    """Raise an error if this build of torch has neither compiled kernels nor PTX for the GPU."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(match[1], (int(match[2]), int(match[3]))) for match in built if match]
    if targets and not any(
        target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets
    ):
        advice = _OTHER_BUILD if capability < _OLDEST_IN_PYPI_TORCH else "Install a build of torch for a newer CUDA."
        card = f"{name} (capability {capability[0]}.{capability[1]})"
        raise Refusal("devices", f"torch {torch.__version__} has no kernels for {card}.\n  {advice}")


def old_card_warnings(cards: list[tuple[str, tuple[int, int]]]) -> list[str]:
    """Return a warning for each kind of GPU that is too old for the torch build on PyPI.

    This is for when the torch build that will run the job cannot be checked, so PyPI's build is assumed. For example,
    `--gpus` may describe the GPUs of another machine.
    """
    old = dict.fromkeys(name for name, capability in cards if capability < _OLDEST_IN_PYPI_TORCH)
    return [f"Warning: from 2.11 on, PyPI's torch has no kernels for {name}. {_OTHER_BUILD}" for name in old]
