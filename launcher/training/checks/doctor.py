"""What `shardfit doctor` prints for a bug report: package versions, the devices, and the links between them."""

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
    installed: dict[str, str | None] = {"python": platform.python_version()}
    for package in (*_PACKAGES, *_FLASH_PACKAGES):
        installed[package] = None
        with suppress(PackageNotFoundError):
            installed[package] = version(package)
    installed |= {"cuda": torch.version.cuda, "nccl": None, "driver": None}
    if torch.distributed.is_nccl_available():
        installed["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    with suppress(nvml.NoDriver):
        installed["driver"] = nvml.driver_version()
    return installed


def topology(hardware: Hardware) -> dict[str, Any]:
    devices = [
        {"index": device.index, "name": device.name, "uuid": device.uuid, "capability": device.capability}
        | {"usable_bytes": device.memory_bytes, "peers": _peers(device.index, hardware)}
        for device in hardware.devices
    ]
    return {"devices": devices, "link": hardware.link, "host_bytes": hardware.host_bytes, "notes": hardware.notes}


def _peers(index: int, hardware: Hardware) -> list[int]:
    """List the GPUs that GPU `index` has peer-to-peer access to."""
    others = [other for other in range(len(hardware.devices)) if other != index and hardware.on_gpus]
    return [other for other in others if torch.cuda.can_device_access_peer(index, other)]
