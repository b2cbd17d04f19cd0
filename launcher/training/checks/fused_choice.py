"""The start-up check of the fused kernels. One that cannot be built, or is wrong on any rank, gives way to the next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from launcher import kernels
from launcher.errors import Refusal
from launcher.hardware.devices import DTYPES, Device
from launcher.kernels.comparing import OTHER_SETUP, function_error, kernel_problem, worst, worst_distance
from launcher.kernels.gates import ACTIVATIONS, liger_gate, liger_packed_gate, plain_gate, plain_packed_gate
from launcher.kernels.grouped import GROUPED_MATMULS, Grouping
from launcher.kernels.norms import triton_offset_norm
from launcher.kernels.triton_check import TRITON_NEEDS, rotary_error, triton_problem
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.parallel.collectives import gather_from_ranks
from launcher.parallel.plans import PLAIN, KernelChoice
from launcher.training.checks.kernel_checks import (
    KernelsInUse,
    arbitrary_weight,
    loss_error,
    norm_error,
    optimizer_error,
)

log = logging.getLogger(__name__)

# Each expert's rows. One has none, one has several tiles, and none ends with a tile.
_EXPERT_ROWS = (5, 0, 139, 1)


def choose_fused_kernels(
    own: Device, choices: Sequence[KernelChoice], used: KernelsInUse, beat: Callable[[], None]
) -> dict[str, str]:
    """Map each fused operation to its first kernel that works. Every rank gets the same answer or refusal."""
    chosen, replaced, problems = {}, [], []
    for choice in (one for one in choices if one.operation in kernels.FUSED_OPERATIONS):
        for name in choice.candidates:
            beat()
            if not (problem := _problem_on_any_rank(own, choice.operation, name, used)):
                chosen[choice.operation] = name
                break
            problems.append(problem)
        else:
            other = f"train.{name}=auto, " if name in (kernels.LIGER, kernels.TRITON) else ""
            raise Refusal("devices", f"{problems[-1]}\n  Try {other}{OTHER_SETUP}")
        if name != choice.candidates[0]:
            replaced.append(f"{choice.operation} by {name}")
    if replaced:
        if common := triton_problem(own, DTYPES[used.precision]):  # They then all fail for that one reason.
            problems = [common, TRITON_NEEDS]
        log.warning("%s\n  Slower kernels are used instead: %s.", "\n  ".join(problems), ", ".join(replaced))
    return chosen


def _problem_on_any_rank(own: Device, operation: str, name: str, used: KernelsInUse) -> str | None:
    if name == PLAIN and operation != kernels.GROUPED_MATMUL:  # The model's own code, or checked with every job.
        return None
    measure = partial(fused_error, operation, name, used, own.torch_device())
    found = gather_from_ranks(kernel_problem(f"{name} {operation}", measure, own, DTYPES[used.precision]))
    return next(filter(None, found), None)


def fused_error(operation: str, name: str, used: KernelsInUse, device: torch.device) -> float:
    """Measure the worst relative error of a kernel's outputs and gradients, against plain arithmetic."""
    dtype = DTYPES[used.precision]
    measures: dict[str, Callable[[torch.dtype, torch.device], float]] = {
        kernels.OFFSET_NORM: partial(norm_error, triton_offset_norm, 1.0),
        kernels.GATE: _gate_error,
        kernels.ROTARY: rotary_error,
        kernels.CROSS_ENTROPY: partial(loss_error, used, is_fused=True),
        kernels.GROUPED_MATMUL: partial(_grouped_errors, name),
        kernels.DEQUANTIZATION: partial(_dequantization_error, used),
        kernels.KAHAN_UPDATE: partial(optimizer_error, used, fused=[operation]),
    }
    return measures[operation](dtype, device)


def _gate_error(dtype: torch.dtype, device: torch.device) -> float:
    rows = (1, 9, 200)
    errors = [function_error(liger_packed_gate, plain_packed_gate, dtype, device, rows)]
    for name in ACTIVATIONS:
        errors.append(function_error(partial(liger_gate, name), partial(plain_gate, name), dtype, device, rows, rows))
    return worst(errors)


def _grouped_errors(name: str, dtype: torch.dtype, device: torch.device) -> float:
    """Measure matrices that take several of the largest tiles, and LoRA's narrow ones, which take the smallest."""
    return worst([_grouped_error(name, *shape, dtype, device) for shape in ((144, 208), (8, 80))])


def _grouped_error(name: str, height: int, width: int, dtype: torch.dtype, device: torch.device) -> float:
    """Measure the matmuls of both passes. An expert with no rows must get a gradient of zeros, whatever memory held."""
    matmul, counts = GROUPED_MATMULS[name], torch.tensor(_EXPERT_ROWS)
    experts, ends = torch.arange(len(counts)).repeat_interleave(counts), counts.cumsum(0, dtype=torch.int32)
    grouping = Grouping(experts.to(device), ends.to(device))
    grouping.bounds = [0, *ends.tolist()]
    shapes = (len(experts), width), (len(counts), height, width), (len(experts), height)
    rows, matrices, grad = on_host = [torch.randn(shape).to(dtype).double() for shape in shapes]
    outputs = torch.einsum("ri,roi->ro", rows, matrices[experts])
    rows_grad = torch.einsum("ro,roi->ri", grad, matrices[experts])
    matrices_grad = torch.zeros_like(matrices).index_add_(0, experts, torch.einsum("ro,ri->roi", grad, rows))

    def in_dirty_memory(multiply: Callable[..., Tensor], left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        torch.full(like.shape, torch.nan, dtype=dtype, device=device)  # The allocator hands this block out next.
        return multiply(left, right, grouping)

    rows, matrices, grad = (tensor.to(device, dtype) for tensor in on_host)
    found = [
        in_dirty_memory(matmul.outer, grad, rows, matrices),
        in_dirty_memory(matmul.multiply, rows, matrices.mT, grad),
        in_dirty_memory(matmul.multiply, grad, matrices, rows),
    ]
    return worst_distance(found, [matrices_grad, outputs, rows_grad])


def _dequantization_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    """Measure the last two of three experts, against the plain code on the host."""
    assert used.make_format
    whole = used.make_format(torch.Size([3, 192, 200]), dtype)
    joined, by_expert = arbitrary_weight(whole), ByExpert(whole, 3)
    expected = replace(whole, dtype=torch.float32).dequantize(joined)[1:]
    found = by_expert.matrices(by_expert.regrouped(joined).view(3, -1).to(device)[1:], in_one_pass=True)
    return worst_distance([found], [expected])
