"""Wrappers for PyTorch's fused attention kernels.

Ring attention needs the log-sum-exp of the scores, which only PyTorch's private operators return. All calls to those
private operators are in this module.
"""

import itertools
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from launcher.kernels.attention.backends.base import (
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
# A sequence's attention runs entirely on cuDNN only if its query and key lengths are both multiples of this number.
# Otherwise PyTorch's flash kernel computes some or all of it.
_ROUND = 512
# If a long sequence's query or key length is not a multiple of `_ROUND` (512), both lengths are rounded down to
# multiples of `_CUT`. For example, of 20,000 tokens, cuDNN computes the first 16,384 and PyTorch's flash kernel
# computes the rest.
_CUT = 4096
# One kernel call: the kernel, the lengths of the sequences that it computes, the slice of q, and the slice of k and v.
_Call = tuple[Kernel, Sequences, slice, slice]


def _batched(tensor: Tensor) -> Tensor:
    """View [tokens, heads, ...] as [1, heads, tokens, ...]."""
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
    """PyTorch's built-in FlashAttention 2 kernel. It needs an Ampere or later GPU, and 16-bit inputs."""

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


def cudnn_part(queries: int, keys: int) -> tuple[int, int] | None:
    """Return how many of a sequence's leading queries and keys cuDNN should compute, or None to skip cuDNN.

    cuDNN takes about a second to build its execution plans for each new shape, and its backward pass has given NaN on
    irregular lengths. So cuDNN is given only multiples of `_ROUND` (512), which keeps the number of shapes small:

    - If `queries` and `keys` are both multiples of `_ROUND` and at least 2 × `_ROUND`, cuDNN computes all of them.
    - Otherwise, if both are at least 4 × `_CUT`, each is rounded down to a multiple of `_CUT` (4,096). For example,
      cuDNN computes the first 16,384 of 20,000 tokens.
    """
    if queries % _ROUND == keys % _ROUND == 0 and min(queries, keys) >= 2 * _ROUND:
        return queries, keys
    if min(queries, keys) >= 4 * _CUT:
        return queries - queries % _CUT, keys - keys % _CUT
    return None


class CudnnKernel(Kernel):
    """An attention kernel that chooses between cuDNN and PyTorch's flash kernel for each sequence of a call.

    cuDNN is used if the sequence is long, or if its numbers of queries and keys are multiples of 512. `cudnn_part` has
    the exact rule. The flash kernel computes all other sequences, and every sequence that has a sliding window.
    """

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


# Cached so that all layers share the same `Sequences` objects. Each object copies its cu_seqlens to the GPU only once.
@lru_cache(maxsize=32)
def _cudnn_runs(sequences: Sequences) -> list[_Call]:
    """Split `sequences` into kernel calls. Neighbours share a call if both use cuDNN, or if neither does."""
    blocks = zip(sequences.query_lengths, sequences.key_lengths, strict=True)
    runs: list[_Call] = []
    query_start = key_start = 0
    for suits_cudnn, consecutive in itertools.groupby(
        blocks, lambda block: not sequences.window and bool(cudnn_part(*block))
    ):
        queries, keys = zip(*consecutive, strict=True)
        run = replace(sequences, query_lengths=queries, key_lengths=keys)
        kernel = _CutBlocks(sequences.device) if suits_cudnn else CudaFlashKernel()
        runs.append(
            (kernel, run, slice(query_start, query_start + sum(queries)), slice(key_start, key_start + sum(keys)))
        )
        query_start += sum(queries)
        key_start += sum(keys)
    return runs


class _CutBlocks(SequenceKernel):
    """Splits each sequence's attention between cuDNN and PyTorch's flash kernel, and merges their results.

    The leading queries and keys that `cudnn_part` picks run on cuDNN. The remaining ones run on the flash kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result:
        (kernel, blocks, i, j), *rest = _cut(len(q), len(k), causal, self._device)
        result = kernel.forward(q[i], k[j], v[j], blocks, scoring)
        if not rest:
            return result[0], result[1], [result[2]]
        out = pad(result[0], (0, 0, 0, 0, 0, len(q) - i.stop))
        lse = pad(result[1], (0, 0, 0, len(q) - i.stop), value=-torch.inf)
        states = [result[2]]
        for kernel, blocks, i, j in rest:
            result = kernel.forward(q[i], k[j], v[j], blocks, scoring)
            # Merge this call's output into `out`, as a weighted average. `weight` is the softmax probability of this
            # call's keys, when the softmax is taken over the keys of this call and all earlier calls.
            weight = (result[1] - lse[i]).sigmoid_()[..., None]
            out[i].mul_(1 - weight).addcmul_(result[0], weight)
            lse[i] = torch.logaddexp(lse[i], result[1])
            states.append(result[2])
        return out, lse, states

    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients:
        out, lse, states = result
        totals: list[Tensor] = []
        for (kernel, blocks, i, j), state in zip(_cut(len(q), len(k), causal, self._device), states, strict=True):
            parts = kernel.backward(grad[i], q[i], k[j], v[j], (out[i], lse[i], state), blocks, scoring)
            if len(states) == 1:
                return parts
            totals = totals or [tensor.new_zeros(tensor.shape) for tensor in (q, k, v)]
            for total, rows, part in zip(totals, (i, j, j), parts, strict=True):
                total[rows] += part
            del parts, part
        dq, dk, dv = totals
        return dq, dk, dv


@lru_cache(maxsize=64)
def _cut(queries: int, keys: int, causal: bool, device: torch.device) -> list[_Call]:
    """Split one sequence's [queries, keys] score matrix into up to four kernel calls, with the cuDNN call first.

    The queries and the keys are each cut in two at the lengths that `cudnn_part` returns, which gives four quadrants. A
    quadrant is left out if it is empty or if the causal mask hides all of it.
    """
    round_queries, round_keys = cudnn_part(queries, keys) or (queries, keys)
    parts: list[_Call] = []
    for row, i in enumerate([slice(0, round_queries), slice(round_queries, queries)]):
        for column, j in enumerate([slice(0, round_keys), slice(round_keys, keys)]):
            if i.start < i.stop and j.start < j.stop and not (causal and column > row):
                blocks = Sequences((i.stop - i.start,), (j.stop - j.start,), causal and row == column, device)
                parts.append((CudaFlashKernel() if parts else _CudnnBlocks(), blocks, i, j))
    return parts


class _CudnnBlocks(SequenceKernel):
    """cuDNN's attention kernel.

    The inputs are made contiguous, because PyTorch would reuse a cached cuDNN execution plan for inputs whose strides
    differ from those that the plan was built for.
    """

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
    """PyTorch's memory-efficient attention kernel, which runs on any GPU and supports fp32.

    The kernel has no grouped-query attention, so the KV heads are repeated to match the query heads.
    """

    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result:
        out, lse, seed, offset = aten._scaled_dot_product_efficient_attention(
            *self._inputs(q, k, v), None, True, scoring.dropout, causal, scale=scoring.scale
        )
        return _unbatched(out), _unbatched(lse)[: len(q)], (seed, offset)

    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients:
        out, lse, random_state = result
        # The backward kernel reads the log-sum-exp 32 tokens at a time, so pad the tokens to a multiple of 32. The
        # kernel expects the padding to be infinity.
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
