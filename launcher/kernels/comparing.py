"""Comparing a kernel with a plain PyTorch reference on a small input, forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from launcher.errors import first_line
from launcher.hardware.devices import Device

# The last words of the error message for a kernel that fails its start-up test. The message reads, for example, "Try
# model.attention=auto, another driver or torch, or another card."
OTHER_SETUP = "another driver or torch, or another card."


def kernel_problem(name: str, measure_error: Callable[[], float], device: Device, dtype: torch.dtype) -> str | None:
    """Check a kernel by calling `measure_error`, which returns the kernel's relative error.

    Return a message if the call raises, or if the error is too large to be rounding error. Otherwise return None.
    """
    torch.manual_seed(0)
    try:
        error = measure_error()
    except Exception as failure:  # Triton and the compilers that it calls raise many types of exception.
        return f"the {name} kernel does not run on {device.label} ({device.name}): {first_line(failure)}"
    if not is_rounding(error, dtype):
        return f"the {name} kernel is off by {error:.1%} from plain arithmetic on {device.label} ({device.name})."
    return None


def is_rounding(error: float, dtype: torch.dtype) -> bool:
    return error < error_limit(dtype)


def error_limit(dtype: torch.dtype) -> float:
    """Return the largest relative error that is accepted as rounding error. The fp32 limit allows for TF32 matmuls."""
    return max(4 * torch.finfo(dtype).eps, 4e-3)


def worst(errors: list[float]) -> float:
    # Use torch's `max`, which returns NaN if any error is NaN. Python's `max` could hide a NaN.
    return float(torch.tensor(errors).max())


def relative_error(actual: Tensor, inputs: list[Tensor], expected: Tensor, reference_inputs: list[Tensor]) -> float:
    """Return the worst relative error of a kernel's output and of its input gradients, for a random output gradient.

    `actual` is the kernel's output for `inputs`. `expected` is the reference output, computed from `reference_inputs`
    on the CPU in fp64.
    """
    out_grad = torch.randn(expected.shape).to(actual.dtype)
    actuals = [actual, *torch.autograd.grad(actual, inputs, out_grad.to(actual.device))]
    references = [expected, *torch.autograd.grad(expected, reference_inputs, out_grad.double())]
    return worst_distance(actuals, references)


def worst_distance(actuals: list[Tensor], references: list[Tensor]) -> float:
    """Return the largest relative L2 distance between a tensor in `actuals` and its counterpart in `references`.

    The references must be on the CPU.
    """
    errors = [
        (actual.detach().cpu() - reference.detach()).norm() / reference.detach().norm()
        for actual, reference in zip(actuals, references, strict=True)
    ]
    return float(torch.stack(errors).max())


def random_inputs(
    shapes: list[tuple[int, ...]], dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Draw inputs for a kernel on `device`, and return them with fp64 copies on the CPU for the reference."""
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    inputs = [value.to(device, copy=True).requires_grad_() for value in values]
    reference_inputs = [value.double().requires_grad_() for value in values]
    return inputs, reference_inputs


def function_error(
    function: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    dtype: torch.dtype,
    device: torch.device,
    *shapes: tuple[int, ...],
) -> float:
    """Return the worst relative error of `function` against `plain`, on random inputs of the given shapes."""
    inputs, reference_inputs = random_inputs(list(shapes), dtype, device)
    # Pass clones, because a fused kernel may overwrite its inputs with their gradients.
    actual = function(*(tensor.clone() for tensor in inputs))
    return relative_error(actual, inputs, plain(*reference_inputs), reference_inputs)
