"""Fake kernels that the planner runs in place of other libraries' fused kernels while it traces memory use.

Each fake kernel allocates, saves for backward and reads the same tensors as the real kernel, but computes nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.grouped import Grouping, TritonMatmul
from launcher.kernels.norms import torch_norm
from launcher.kernels.operators import foreign_kernel
from launcher.kernels.selection import FusedKernels
from launcher.parallel.plans import KernelChoice


def footprints_of(choices: Sequence[KernelChoice], on_gpus: bool) -> FusedKernels:
    """Return the fused kernels to use while the planner traces a model on fake tensors.

    Other libraries' kernels are replaced by stand-ins, which allocate the same tensors but compute nothing. shardfit's
    own Triton kernels are kept, because they are registered as torch operators that accept fake tensors.
    """
    kernels = FusedKernels.of(choices)
    if on_gpus:
        # A GPU runs PyTorch's RMS norm as one kernel, but the trace runs on the CPU, where the norm is several
        # operators. So use a stand-in that allocates what the GPU kernel does.
        offset_norm = _torch_norm if kernels.offset_norm is torch_norm else kernels.offset_norm
        kernels = replace(kernels, norm=_torch_norm, offset_norm=offset_norm)
    if kernels.gate:
        kernels = replace(kernels, gate=lambda _, gate, up: _Gate.apply(1, gate, up), packed_gate=_packed_gate)
    return kernels


def _torch_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    weight = weight.to(hidden.dtype)
    normalized = _Norm.apply(hidden, weight.detach() if offset else weight)
    return torch.addcmul(normalized, normalized, weight) if offset else normalized


def _packed_gate(gate_and_up: Tensor) -> Tensor:
    return _Gate.apply(2, gate_and_up)


class _Norm(torch.autograd.Function):
    """A fake RMS norm that the planner runs in place of the fused kernel while it traces memory use.

    Like the real kernel, it saves its input and one fp32 statistic per token for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        ctx.save_for_backward(hidden, weight, hidden.new_empty(hidden.shape[:-1], dtype=torch.float32))
        out = torch.empty_like(hidden)
        foreign_kernel(out, [hidden])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, _ = ctx.saved_tensors
        grad = grad.contiguous()
        hidden_grad = torch.empty_like(grad)
        weight_grad = None
        foreign_kernel(hidden_grad, [grad, hidden])
        if ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight)
            foreign_kernel(weight_grad, [grad, hidden])
        return hidden_grad, weight_grad


class _Gate(torch.autograd.Function):
    """A fake gated activation that the planner runs in place of Liger's kernel while it traces memory use.

    Like the real kernel, it saves its inputs, and its backward pass reuses their memory for the gradients. `halves` is
    2 if the gate and up projections come packed in one tensor, and 1 if they are separate.
    """

    @staticmethod
    def forward(ctx: Any, halves: int, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        out = inputs[0].new_empty(*inputs[0].shape[:-1], inputs[0].shape[-1] // halves)
        foreign_kernel(out, list(inputs))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        foreign_kernel(grad.contiguous(), [*inputs, *inputs])
        return None, *inputs


class LoopFootprint(TritonMatmul):
    """A grouped matmul that the planner runs in place of a loop over the experts while it traces a model.

    The real loop, `LoopedMatmul`, runs one matmul per expert. This class runs a single grouped matmul, and records the
    extra kernel launches that the loop would make.
    """

    def __init__(self, note_launches: Callable[[int], None]) -> None:
        self._note_launches = note_launches

    def multiply_into(self, out: Tensor, rows: Tensor, matrices: Tensor, grouping: Grouping, first: int) -> None:
        super().multiply_into(out, rows, matrices, grouping, first)
        self._note_launches(len(matrices) - 1)

    def outer(self, left: Tensor, right: Tensor, grouping: Grouping) -> Tensor:
        self._note_launches(len(grouping.ends))
        return super().outer(left, right, grouping)
