"""Testing the fused kernels at start-up.

The plan lists candidate kernels for each operation, such as cross-entropy, in order of preference. If a kernel fails
its test on any rank, the next one in the list is tried.
"""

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

# The number of rows (tokens) for each expert in the test input of the grouped matmul. The values cover the edge cases:
# an expert with no rows, an expert that spans several kernel tiles, and counts that are not a multiple of the tile
# size.
_EXPERT_ROWS = (5, 0, 139, 1)


def choose_fused_kernels(
    device: Device, choices: Sequence[KernelChoice], used: KernelsInUse, beat: Callable[[], None]
) -> dict[str, str]:
    """Map each fused operation to the first of its candidate kernels that works on every rank.

    All ranks return the same mapping, or raise the same `Refusal` if an operation has no working kernel.
    """
    chosen = {}
    replaced = []
    problems = []
    for choice in choices:
        if choice.operation not in kernels.FUSED_OPERATIONS:
            continue
        for name in choice.candidates:
            beat()
            problem = _problem_on_any_rank(device, choice.operation, name, used)
            if not problem:
                chosen[choice.operation] = name
                break
            problems.append(problem)
        else:
            other = f"train.{name}=auto, " if name in (kernels.LIGER, kernels.TRITON) else ""
            raise Refusal("devices", f"{problems[-1]}\n  Try {other}{OTHER_SETUP}")
        if name != choice.candidates[0]:
            replaced.append(f"{choice.operation} by {name}")
    if replaced:
        # If Triton cannot run at all, report that single cause instead of each kernel's failure.
        if common := triton_problem(device, DTYPES[used.precision]):
            problems = [common, TRITON_NEEDS]
        log.warning("%s\n  Slower kernels are used instead: %s.", "\n  ".join(problems), ", ".join(replaced))
    return chosen


def _problem_on_any_rank(device: Device, operation: str, name: str, used: KernelsInUse) -> str | None:
    # Skip the test for an unfused (`PLAIN`) implementation, because it is either the model's own code or is tested by
    # `check_kernels`. The exception is the unfused grouped matmul: it is shardfit's code, and no other check covers it.
    if name == PLAIN and operation != kernels.GROUPED_MATMUL:
        return None
    measure = partial(fused_error, operation, name, used, device.torch_device())
    problems = gather_from_ranks(kernel_problem(f"{name} {operation}", measure, device, DTYPES[used.precision]))
    return next(filter(None, problems), None)


def fused_error(operation: str, name: str, used: KernelsInUse, device: torch.device) -> float:
    """Return the worst relative error of a fused kernel's outputs and gradients, against plain PyTorch."""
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
    """Return a grouped matmul kernel's worst relative error on two shapes of matrix.

    One shape spans several of the kernel's large tiles, and the other is narrow, like a LoRA matrix.
    """
    return worst([_grouped_error(name, *shape, dtype, device) for shape in ((144, 208), (8, 80))])


def _grouped_error(name: str, height: int, width: int, dtype: torch.dtype, device: torch.device) -> float:
    """Return the worst relative error of a grouped matmul kernel's forward and backward matmuls.

    One expert in the test input gets no tokens, so its weight gradient must be zero. This catches a kernel that leaves
    that gradient uninitialised.
    """
    matmul = GROUPED_MATMULS[name]
    counts = torch.tensor(_EXPERT_ROWS)
    experts = torch.arange(len(counts)).repeat_interleave(counts)
    ends = counts.cumsum(0, dtype=torch.int32)
    grouping = Grouping(experts.to(device), ends.to(device))
    grouping.bounds = [0, *ends.tolist()]
    shapes = (len(experts), width), (len(counts), height, width), (len(experts), height)
    rows, matrices, grad = on_host = [torch.randn(shape).to(dtype).double() for shape in shapes]
    outputs = torch.einsum("ri,roi->ro", rows, matrices[experts])
    rows_grad = torch.einsum("ro,roi->ri", grad, matrices[experts])
    matrices_grad = torch.zeros_like(matrices).index_add_(0, experts, torch.einsum("ro,ri->roi", grad, rows))

    def in_dirty_memory(multiply: Callable[..., Tensor], left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        # Allocate a tensor of NaN and free it at once, so that the allocator reuses its memory for the matmul's output.
        # Any element that the kernel fails to write then shows as NaN.
        torch.full(like.shape, torch.nan, dtype=dtype, device=device)
        return multiply(left, right, grouping)

    rows, matrices, grad = (tensor.to(device, dtype) for tensor in on_host)
    actuals = [
        in_dirty_memory(matmul.outer, grad, rows, matrices),
        in_dirty_memory(matmul.multiply, rows, matrices.mT, grad),
        in_dirty_memory(matmul.multiply, grad, matrices, rows),
    ]
    return worst_distance(actuals, [matrices_grad, outputs, rows_grad])


def _dequantization_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    """Return the fused dequantization kernel's relative error against plain PyTorch on the CPU.

    The test weight has three experts, of which the kernel dequantizes the last two.
    """
    assert used.make_format
    weight_format = used.make_format(torch.Size([3, 192, 200]), dtype)
    joined = arbitrary_weight(weight_format)
    by_expert = ByExpert(weight_format, 3)
    expected = replace(weight_format, dtype=torch.float32).dequantize(joined)[1:]
    actual = by_expert.matrices(by_expert.regrouped(joined).view(3, -1).to(device)[1:], in_one_pass=True)
    return worst_distance([actual], [expected])
