"""The start-up check of the scan and convolution kernels in recurrent layers, such as a hybrid model's Mamba layers.

Each kernel is compared with plain PyTorch on a packed sequence of several documents.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch

from launcher.errors import Refusal
from launcher.hardware.devices import DTYPES, Device
from launcher.kernels.comparing import OTHER_SETUP, kernel_problem, worst_distance
from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.kernels.recurrent.recurrence import Recurrence
from launcher.kernels.recurrent.stream import TokenStream
from launcher.model.traits import Traits
from launcher.parallel.collectives import gather_from_ranks
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.plans import PLAIN, KernelChoice, Precision
from launcher.parallel.sequence_shards import contiguous_shards

log = logging.getLogger(__name__)

# The lengths of the test documents. No length is a multiple of a kernel's chunk size, and the first document spans
# several chunks.
_LENGTHS = (300, 1, 83)


def choose_recurrent_kernel(
    device: Device, choice: KernelChoice, traits: Traits, precision: Precision, beat: Callable[[], None]
) -> str:
    """Test the kernel in `choice`, such as a Mamba scan or convolution, and return the name of the kernel to use.

    If the kernel fails on any rank, fall back to plain PyTorch. If `choice.candidates` does not include that fallback,
    raise a `Refusal` instead. Every rank must call this, and all ranks get the same outcome.
    """
    if choice.name == PLAIN:
        return PLAIN
    dtype = DTYPES[precision]
    for site in traits.recurrent_sites:
        if site.operation.title != choice.operation:
            continue
        beat()
        measure = partial(recurrent_error, site, dtype, device.torch_device())
        problems = gather_from_ranks(kernel_problem(f"{choice.name} {choice.operation}", measure, device, dtype))
        problem = next(filter(None, problems), None)
        if problem and PLAIN not in choice.candidates:
            raise Refusal("devices", f"{problem}\n  Try train.scan_kernels=auto, {OTHER_SETUP}")
        if problem:
            log.warning("%s\n  Plain PyTorch is used in its place, which is slower.", problem)
            return PLAIN
    return choice.name


def recurrent_error(site: RecurrentSite, dtype: torch.dtype, device: torch.device) -> float:
    """Return the worst relative error of a scan or convolution kernel and its gradients, against plain fp32 code."""
    operation = site.operation
    stream = TokenStream(_LENGTHS, contiguous_shards(_LENGTHS, 1), ContextGroup(), device)
    values = operation.example(site, sum(_LENGTHS), dtype)
    inputs = [value.to(device, copy=True).requires_grad_() for value in values]
    reference_inputs = [value.to(device, torch.float32, copy=True).requires_grad_() for value in values]
    actual = Recurrence(stream, fused=[operation.title])(site, inputs)
    expected = Recurrence(stream)(site, reference_inputs)
    out_grad = torch.randn(expected.shape).to(device, dtype)
    actuals = [actual, *torch.autograd.grad(actual, inputs, out_grad)]
    references = [expected, *torch.autograd.grad(expected, reference_inputs, out_grad.float())]
    return worst_distance(actuals, [tensor.cpu() for tensor in references])
