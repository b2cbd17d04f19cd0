"""Attention kernels from the optional FlashAttention 2, 3 and 4 packages.

Ring attention merges the outputs of several forward calls, each over some of the keys. It must then pass that merged
output to the kernel's backward pass, which the packages' public functions do not allow. So each package's private
forward and backward functions are called here, and nowhere else.
"""

from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor

from launcher.kernels.attention.backends.base import Gradients, Kernel, Result, Scoring, Sequences


class PackagedKernel(Kernel):
    """An attention kernel from an optional package. The package is imported when the kernel is constructed."""

    has_window = True
    # The package's Python module, and the names of its forward and backward functions.
    module: ClassVar[str]
    functions: ClassVar[tuple[str, str]]

    def __init__(self) -> None:
        self._forward, self._backward = (getattr(import_module(self.module), name) for name in self.functions)


class FlashAttention2(PackagedKernel):
    module = "flash_attn.flash_attn_interface"
    functions = ("_flash_attn_varlen_forward", "_flash_attn_varlen_backward")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        out, lse, _, rng_state = self._forward(
            q, k, v, **_options(sequences, scoring), causal=sequences.causal, dropout_p=scoring.dropout
        )
        return out, lse.T, rng_state

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        out, lse, rng_state = result
        gradients = _empty_gradients(q, k, v)
        options = _backward_options(sequences, scoring) | {"dropout_p": scoring.dropout, "rng_state": rng_state}
        tensors = grad, q, k, v, out, lse.T.contiguous(), *gradients
        self._backward(*tensors, **options, causal=sequences.causal, alibi_slopes=None)
        return gradients


class FlashAttention3(PackagedKernel):
    module = "flash_attn_interface"
    functions = ("_flash_attn_forward", "_flash_attn_backward")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        out, lse, *_ = self._forward(q, k, v, **_options(sequences, scoring), causal=sequences.causal)
        return out, lse.T, None

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        out, lse, _ = result
        dq, dk, dv = _empty_gradients(q, k, v)
        tensors = (grad, q, k, v, out, lse.T.contiguous())
        options = _backward_options(sequences, scoring)
        self._backward(*tensors, **options, dq=dq, dk=dk, dv=dv, is_causal=sequences.causal)
        return dq, dk, dv


class FlashAttention4(PackagedKernel):
    module = "flash_attn.cute.interface"
    functions = ("_flash_attn_fwd", "_flash_attn_bwd")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        tensors = (q.detach(), k.detach(), v.detach())
        options = _options(sequences, scoring, no_limit=None)
        out, lse, *_ = self._forward(*tensors, **options, causal=sequences.causal, return_lse=True)
        return out, lse.T, None

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        out, lse, _ = result
        tensors = [tensor.detach() for tensor in (q, k, v, out, grad, lse.T.contiguous())]
        dq, dk, dv = self._backward(*tensors, **_backward_options(sequences, scoring, None), causal=sequences.causal)
        return dq, dk, dv


def _options(sequences: Sequences, scoring: Scoring, no_limit: int | None = -1) -> dict[str, Any]:
    """Return the keyword arguments that all three FlashAttention packages take."""
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    options = dict(zip(names, sequences.varlen, strict=True)) | sequences.window_sides(no_limit)
    return options | {"softmax_scale": scoring.scale, "softcap": scoring.softcap or 0.0}


def _backward_options(sequences: Sequences, scoring: Scoring, no_limit: int | None = -1) -> dict[str, Any]:
    return _options(sequences, scoring, no_limit) | {"deterministic": torch.are_deterministic_algorithms_enabled()}


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
