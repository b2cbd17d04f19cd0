"""PyTorch's fused kernels. Only its private operators give the log-sum-exp; every use of them is in this file."""

import itertools
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from launcher.attention.kernels.base import (
    Gradients,
    Kernel,
    Result,
    Scoring,
    SequenceKernel,
    Sequences,
    join_gradients,
    join_results,
)

aten = torch.ops.aten


def _batched(tensor: Tensor) -> Tensor:
    """View (tokens, heads, ...) as (1, heads, tokens, ...)."""
    return tensor[None].transpose(1, 2)


def _unbatched(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


class CpuKernel(SequenceKernel):
    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_batched, (q, k, v)), scoring.dropout, causal, scale=scoring.scale
        )
        return _unbatched(out), _unbatched(lse), None

    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients:
        out, lse, _ = result
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_batched, (grad, q, k, v, out, lse)), scoring.dropout, causal, scale=scoring.scale
        )
        dq, dk, dv = map(_unbatched, grads)
        return dq, dk, dv


class CudaFlashKernel(Kernel):
    """PyTorch's copy of FlashAttention 2: Ampere and later, in 16 bits."""

    has_window = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        options = {"scale": scoring.scale, **sequences.window_sides(None)}
        out, lse, rng_state, unused, _ = aten._flash_attention_forward(
            q, k, v, *sequences.varlen, scoring.dropout, sequences.causal, False, **options
        )
        return out, lse.T, (rng_state, unused)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        out, lse, random_state = result
        tensors = (grad, q, k, v, out, lse.T.contiguous())
        options = {"scale": scoring.scale, **sequences.window_sides(None)}
        return aten._flash_attention_backward(
            *tensors, *sequences.varlen, scoring.dropout, sequences.causal, *random_state, **options
        )


def suits_cudnn(queries: int, keys: int) -> bool:
    """Say whether a block is worth the plan that cuDNN builds for each new shape: it will recur, or it is huge."""
    return min(queries, keys) >= (1024 if queries % 512 == keys % 512 == 0 else 16384)


class CudnnKernel(Kernel):
    """cuDNN for the blocks that suit it, and PyTorch's flash kernel for the others and for sliding windows."""

    has_window = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        parts = [kernel.forward(q[i], k[j], v[j], run, scoring) for kernel, run, i, j in _cudnn_runs(sequences)]
        return join_results(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        out, lse, states = result
        parts = [
            kernel.backward(grad[i], q[i], k[j], v[j], (out[i], lse[i], state), run, scoring)
            for (kernel, run, i, j), state in zip(_cudnn_runs(sequences), states, strict=True)
        ]
        return join_gradients(parts)


@lru_cache(maxsize=32)  # Every layer asks, and a run's offsets should go to the device once.
def _cudnn_runs(sequences: Sequences) -> list[tuple[Kernel, Sequences, slice, slice]]:
    """Group neighbouring blocks by their kernel. Each run comes with its queries and keys among all."""
    blocks = zip(sequences.query_lengths, sequences.key_lengths, strict=True)
    runs: list[tuple[Kernel, Sequences, slice, slice]] = []
    query = key = 0
    for is_suited, alike in itertools.groupby(blocks, lambda block: not sequences.window and suits_cudnn(*block)):
        queries, keys = zip(*alike, strict=True)
        run = replace(sequences, query_lengths=queries, key_lengths=keys)
        kernel = _CudnnBlocks() if is_suited else CudaFlashKernel()
        runs.append((kernel, run, slice(query, query + sum(queries)), slice(key, key + sum(keys))))
        query, key = query + sum(queries), key + sum(keys)
    return runs


class _CudnnBlocks(SequenceKernel):
    """cuDNN's kernel. Every tensor is made contiguous, because PyTorch reuses a plan whatever the strides."""

    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result:
        out, lse, *_, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *(_batched(tensor.contiguous()) for tensor in (q, k, v)), None, True, 0.0, causal, scale=scoring.scale
        )
        return _unbatched(out), lse.view(q.shape[1], len(q)).T, (seed, offset)

    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients:
        out, lse, random_state = result
        tensors = [_batched(tensor.contiguous()) for tensor in (grad, q, k, v, out)]
        no_bias_or_offsets = (None, None, None)
        tensors += [lse.T.contiguous()[None, ..., None], *random_state]
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, *no_bias_or_offsets, len(q), len(k), 0.0, causal, scale=scoring.scale
        )
        dq, dk, dv = map(_unbatched, grads)
        return dq, dk, dv


class CudaEfficientKernel(SequenceKernel):
    """The memory-efficient kernel: any card, and fp32 too. It needs a key head for each query head."""

    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result:
        out, lse, seed, offset = aten._scaled_dot_product_efficient_attention(
            *self._inputs(q, k, v), None, True, scoring.dropout, causal, scale=scoring.scale
        )
        return _unbatched(out), _unbatched(lse)[: len(q)], (seed, offset)

    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients:
        out, lse, random_state = result
        # The kernel reads the log-sum-exp in runs of 32, and its own forward pass pads with infinity.
        lse = pad(_batched(lse), (0, -len(q) % 32), value=torch.inf).contiguous()
        tensors = (_batched(grad.contiguous()), *self._inputs(q, k, v), None, _batched(out.contiguous()), lse)
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, *random_state, scoring.dropout, [True, True, True, False], causal, scale=scoring.scale
        )
        dk, dv = (_unbatched(expanded).unflatten(1, (k.shape[1], -1)).sum(2) for expanded in (dk, dv))
        return _unbatched(dq), dk, dv

    @staticmethod
    def _inputs(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        group = q.shape[1] // k.shape[1]
        if group > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        return [_batched(tensor) for tensor in (q, k, v)]
