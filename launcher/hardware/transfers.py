"""Non-blocking copies between the host and a device, through pinned memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _needs_pinning(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without waiting for the work that is already queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if _needs_pinning(device) else tensor.to(device)


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a CPU tensor that is pinned if `device` is a GPU, for non-blocking copies to and from that device."""
    return torch.empty(shape, dtype=dtype, pin_memory=_needs_pinning(device))
