"""The start-up checks alone, with what a report of a fault needs."""

import platform
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from launcher.attention.kernels import KernelNeeds
from launcher.cluster.duties import Checkup
from launcher.cluster.local import launch_here
from launcher.hardware import nvml
from launcher.hardware.devices import Hardware, choose_precision
from launcher.model.loss import LogitRule
from launcher.model.traits import AttentionSite
from launcher.planning.kernels import usable_kernels
from launcher.recipe.compose import load_recipe
from launcher.training.attention_choice import AttentionTrial
from launcher.training.kernel_checks import Arithmetic

_PACKAGES = (
    "shardfit",
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
)
# Some kernels are compiled at their first use.
_KERNEL_SECONDS = 600


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), **dict.fromkeys(_PACKAGES)}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    found |= {"cuda": torch.version.cuda, "nccl": None, "driver": None}
    if torch.distributed.is_nccl_available():
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    with suppress(nvml.NoDriver):
        found["driver"] = nvml.driver_version()
    return found


def topology(hardware: Hardware) -> dict[str, Any]:
    devices = [
        {"index": device.index, "name": device.name, "uuid": device.uuid, "capability": device.capability}
        | {"usable_bytes": device.memory_bytes, "peers": _peers(device.index, hardware)}
        for device in hardware.devices
    ]
    return {"devices": devices, "link": hardware.link, "host_bytes": hardware.host_bytes, "notes": hardware.notes}


def _peers(index: int, hardware: Hardware) -> list[int]:
    """The cards that this one copies to directly."""
    others = [other for other in range(len(hardware.devices)) if other != index and hardware.on_gpus]
    return [other for other in others if torch.cuda.can_device_access_peer(index, other)]


def run_checks(hardware: Hardware) -> list[str]:
    """Returns the kernels checked: the one that most models get here, and the one for soft-capped scores."""
    precision = choose_precision("auto", hardware)
    has_liger = find_spec("liger_kernel") is not None and (hardware.oldest_capability or (0, 0)) >= (8, 0)
    optimizer = load_recipe(None, ["model.name=none"]).optimizer
    arithmetic, trials, notes = [], [], []
    for softcap in (False, True):
        logits = LogitRule(cap=30.0 if softcap else None)
        arithmetic.append(
            Arithmetic(precision, logits, optimizer, has_liger, offloads_activations=True, quantizes=True)
        )
        needs = KernelNeeds(hardware.oldest_capability, precision != "fp32", 128, softcap, False)
        kernels, broken = usable_kernels("auto", needs)
        site = AttentionSite(heads=32, key_heads=8, width=128, window=None, softcap=softcap, dropout=False)
        trials.append(AttentionTrial(tuple(kernels), precision, (site,), (8192,)))
        notes += broken
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
        report = Path(scratch) / "kernels"
        launch_here(Checkup(hardware, _KERNEL_SECONDS, arithmetic, trials, report), hardware.devices)
        attention = [f"{kernel} attention in {precision}" for kernel in dict.fromkeys(report.read_text().split())]
    return [*attention, *["Liger's"] * has_liger]
