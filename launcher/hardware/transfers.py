"""Copies between the host and a device that do not make the host wait. They need pinned memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _needs_pinning(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the work already queued on the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if _needs_pinning(device) else tensor.to(device)


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate host memory that `device` can copy to and from while the host goes on."""
    return torch.empty(shape, dtype=dtype, pin_memory=_needs_pinning(device))
