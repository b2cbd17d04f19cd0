"""Checking that Triton works on a device at all, by building and running one small kernel."""

from functools import partial

import torch

from launcher.hardware.devices import Device
from launcher.kernels.comparing import function_error, kernel_problem
from launcher.kernels.rotary import fused_rotary, plain_rotary

TRITON_NEEDS = "Triton builds its kernels with a C compiler and Python's headers, such as gcc and python3-dev."


def triton_problem(device: Device, dtype: torch.dtype) -> str | None:
    """Return why Triton cannot build and run the rotary kernel on this device, or None if it can."""
    with torch.random.fork_rng(devices=[]):
        return kernel_problem("Triton", partial(rotary_error, dtype, device.torch_device()), device, dtype)


def rotary_error(dtype: torch.dtype, device: torch.device) -> float:
    """Measure the fused RoPE kernel's relative error against plain PyTorch, rotating 24 of a head's 40 channels."""
    cos, sin = torch.randn(2, 1, 9, 24).to(dtype)
    fused = partial(fused_rotary, cos=cos.to(device), sin=sin.to(device), rotary_dim=24)
    plain = partial(plain_rotary, cos=cos.double(), sin=sin.double(), rotary_dim=24)
    return function_error(fused, plain, dtype, device, (2, 3, 9, 40))
