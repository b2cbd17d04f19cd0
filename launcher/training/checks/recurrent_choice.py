"""The start-up check of a hybrid's kernels, against transformers' plain code on packed documents."""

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

# Documents end within the kernels' chunks, and the first spans several.
_LENGTHS = (300, 1, 83)


def choose_recurrent_kernel(
    own: Device, choice: KernelChoice, traits: Traits, precision: Precision, beat: Callable[[], None]
) -> str:
    """Keep a kernel if it works on every rank. Every rank calls this, and all get the same answer or refusal."""
    dtype = DTYPES[precision]
    for site in traits.recurrent_sites if choice.name != PLAIN else []:
        if site.operation.title != choice.operation:
            continue
        beat()
        measure = partial(recurrent_error, site, dtype, own.torch_device())
        found = gather_from_ranks(kernel_problem(f"{choice.name} {choice.operation}", measure, own, dtype))
        if (problem := next(filter(None, found), None)) and PLAIN not in choice.candidates:
            raise Refusal("devices", f"{problem}\n  Try train.scan_kernels=auto, {OTHER_SETUP}")
        if problem:
            log.warning("%s\n  Plain PyTorch is used in its place, which is slower.", problem)
            return PLAIN
    return choice.name


def recurrent_error(site: RecurrentSite, dtype: torch.dtype, device: torch.device) -> float:
    """Measure the worst error of a kernel's output and gradients, against the plain code in fp32."""
    operation = site.operation
    stream = TokenStream(_LENGTHS, contiguous_shards(_LENGTHS, 1), ContextGroup(), device)
    values = operation.example(site, sum(_LENGTHS), dtype)
    inputs = [value.to(device, copy=True).requires_grad_() for value in values]
    exact = [value.to(device, torch.float32, copy=True).requires_grad_() for value in values]
    found, expected = Recurrence(stream, [operation.title])(site, inputs), Recurrence(stream)(site, exact)
    push = torch.randn(expected.shape).to(device, dtype)
    founds = [found, *torch.autograd.grad(found, inputs, push)]
    expecteds = [expected, *torch.autograd.grad(expected, exact, push.float())]
    return worst_distance(founds, [tensor.cpu() for tensor in expecteds])
