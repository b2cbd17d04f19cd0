"""Maps the names of the fused kernels that the planner chose to the functions that the model calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from launcher.kernels import DEQUANTIZATION, GATE, GROUPED_MATMUL, GROUPED_MM, OFFSET_NORM, ROTARY
from launcher.kernels.gates import liger_gate, liger_packed_gate
from launcher.kernels.grouped import GROUPED_MATMULS, GroupedMatmul
from launcher.kernels.norms import torch_norm, triton_offset_norm
from launcher.kernels.rotary import fused_rotary
from launcher.parallel.plans import KernelChoice, fused_operations

Norm = Callable[[Tensor, Tensor, float, float], Tensor]


@dataclass(frozen=True)
class FusedKernels:
    """The function that the model calls for each operation that can be fused.

    The defaults need only PyTorch. If a field is None, the model runs its own code for that operation.
    """

    norm: Norm = torch_norm
    offset_norm: Norm = torch_norm
    gate: Callable[[str, Tensor, Tensor], Tensor] | None = None
    packed_gate: Callable[[Tensor], Tensor] | None = None
    rotary: Callable[[Tensor, Tensor, Tensor, int], Tensor] | None = None
    grouped_matmul: GroupedMatmul = GROUPED_MATMULS[GROUPED_MM]
    dequantizes_in_one_pass: bool = False

    @classmethod
    def of(cls, choices: Sequence[KernelChoice]) -> "FusedKernels":
        names = {choice.operation: choice.name for choice in choices}
        fused = fused_operations(choices)
        return cls(
            offset_norm=triton_offset_norm if OFFSET_NORM in fused else torch_norm,
            gate=liger_gate if GATE in fused else None,
            packed_gate=liger_packed_gate if GATE in fused else None,
            rotary=fused_rotary if ROTARY in fused else None,
            grouped_matmul=GROUPED_MATMULS[names.get(GROUPED_MATMUL, GROUPED_MM)],
            dequantizes_in_one_pass=DEQUANTIZATION in fused,
        )
