"""What a report of a fault needs: the versions, the devices and the links between them."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from launcher.hardware import nvml
from launcher.hardware.devices import Hardware

_PACKAGES = ("shardfit", "torch", "transformers", "peft", "accelerate", "bitsandbytes", "deepspeed")
_FLASH_PACKAGES = ("flash-attn", "flash-attn-3", "flash-attn-4")


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in (*_PACKAGES, *_FLASH_PACKAGES):
        found[package] = None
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
    """List the cards that this one copies to directly."""
    others = [other for other in range(len(hardware.devices)) if other != index and hardware.on_gpus]
    return [other for other in others if torch.cuda.can_device_access_peer(index, other)]
