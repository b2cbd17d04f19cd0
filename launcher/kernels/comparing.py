"""Comparing a kernel with plain arithmetic on a small input, forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from launcher.errors import first_line
from launcher.hardware.devices import Device

OTHER_SETUP = "another driver or torch, or another card."


def kernel_problem(name: str, measure_error: Callable[[], float], own: Device, dtype: torch.dtype) -> str | None:
    """Say how a kernel fails, if it does not run or its relative error is more than rounding."""
    torch.manual_seed(0)
    try:
        error = measure_error()
    except Exception as failure:  # Triton and the compilers behind it raise kinds of their own.
        return f"the {name} kernel does not run on {own.label} ({own.name}): {first_line(failure)}"
    if not is_rounding(error, dtype):
        return f"the {name} kernel is off by {error:.1%} from plain arithmetic on {own.label} ({own.name})."
    return None


def is_rounding(error: float, dtype: torch.dtype) -> bool:
    return error < error_limit(dtype)


def error_limit(dtype: torch.dtype) -> float:
    """Give the error allowed for rounding. fp32 has room for the TF32 products that some kernels use."""
    return max(4 * torch.finfo(dtype).eps, 4e-3)


def worst(errors: list[float]) -> float:
    return float(torch.tensor(errors).max())  # Unlike Python's, this maximum keeps a NaN.


def relative_error(found: Tensor, inputs: list[Tensor], expected: Tensor, exact: list[Tensor]) -> float:
    """Measure the worst error of the output and of each gradient. `expected` is on the CPU, in fp64."""
    push = torch.randn(expected.shape).to(found.dtype)
    founds = [found, *torch.autograd.grad(found, inputs, push.to(found.device))]
    expecteds = [expected, *torch.autograd.grad(expected, exact, push.double())]
    return worst_distance(founds, expecteds)


def worst_distance(founds: list[Tensor], expecteds: list[Tensor]) -> float:
    errors = [
        (one.detach().cpu() - right.detach()).norm() / right.detach().norm()
        for one, right in zip(founds, expecteds, strict=True)
    ]
    return float(torch.stack(errors).max())


def twins(shapes: list[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    return [v.to(device, copy=True).requires_grad_() for v in values], [v.double().requires_grad_() for v in values]


def function_error(
    function: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    dtype: torch.dtype,
    device: torch.device,
    *shapes: tuple[int, ...],
) -> float:
    inputs, exact = twins(list(shapes), dtype, device)
    # Copies, because a fused kernel may write its gradients over its inputs.
    return relative_error(function(*(tensor.clone() for tensor in inputs)), inputs, plain(*exact), exact)
