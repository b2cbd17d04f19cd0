"""CUDA's own operators in plain arithmetic, with the demands that their C++ makes of its arguments."""

import itertools
from collections import Counter

import torch

aten = torch.ops.aten
calls = Counter()
_HALVES = (torch.bfloat16, torch.float16)


def _scores(q, k, causal, left, scale, softcap):
    """For (tokens, heads, width) of one sequence. `left` is how many earlier keys a query sees."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), _per_query_head(k, q)) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    assert len(q) == len(k) or not causal
    distance = torch.arange(len(q))[:, None] - torch.arange(len(k))
    is_hidden = (distance < 0) & causal
    return scores.masked_fill(
        is_hidden | (distance > left) if left is not None and left >= 0 else is_hidden, -torch.inf
    )


def _per_query_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def _forward(q, k, v, causal, left, scale, softcap=None):
    """Returns the output, and the log-sum-exp as (heads, tokens)."""
    scores = _scores(q, k, causal, left, scale, softcap)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), _per_query_head(v, q)).to(q.dtype), scores.logsumexp(-1)


def _backward(grad, q, k, v, out, lse, causal, left, scale, softcap=None):
    """As the real kernels do, this trusts `out` and `lse`, which may be of more keys than these."""
    scores, grad = _scores(q, k, causal, left, scale, softcap), grad.float()
    weights = (scores - lse[..., None]).exp()
    expected = (grad * out).sum(-1).T[..., None]
    score_grads = weights * (torch.einsum("qhd,khd->hqk", grad, _per_query_head(v, q)) - expected) * scale
    if softcap:
        score_grads *= (1 - (scores / softcap).square()).clamp(min=0)
    dq = torch.einsum("hqk,khd->qhd", score_grads, _per_query_head(k, q))
    dk, dv = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((score_grads, q.float()), (weights, grad)))
    return dq.to(q.dtype), *(one.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype) for one in (dk, dv))


def _sequences(q, k, query_offsets, key_offsets, longest_query, longest_key):
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(q), len(k))
    assert longest_query >= max(2, query_offsets.diff().max()) and longest_key >= key_offsets.diff().max()
    queries, keys = (itertools.starmap(slice, itertools.pairwise(one.tolist())) for one in (query_offsets, key_offsets))
    return zip(queries, keys, strict=True)


def varlen_forward(q, k, v, varlen, *options):
    """`varlen` is the offsets of the queries and keys, and the longest of each."""
    outs, lses = zip(*(_forward(q[i], k[j], v[j], *options) for i, j in _sequences(q, k, *varlen)), strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def varlen_backward(grad, q, k, v, out, lse, varlen, *options):
    assert lse.is_contiguous() and (lse.shape, lse.dtype) == ((q.shape[1], len(q)), torch.float32)
    parts = [_backward(grad[i], q[i], k[j], v[j], out[i], lse[:, i], *options) for i, j in _sequences(q, k, *varlen)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _check_fused(*tensors):
    for tensor in tensors:
        assert tensor.dtype == tensors[0].dtype and tensor.dtype in _HALVES
        assert tensor.stride(-1) == 1 and tensor.shape[-1] % 8 == 0 and tensor.data_ptr() % 16 == 0


def _flash_forward(q, k, v, *rest, scale, window_size_left=None, window_size_right=None):
    *varlen, dropout, causal, _ = rest
    _check_fused(q, k, v)
    assert not dropout and window_size_right == (None if window_size_left is None else 0)
    calls["flash"] += 1
    states = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return *varlen_forward(q, k, v, varlen, causal, window_size_left, scale), *states, q.new_empty(0)


def _flash_backward(grad, q, k, v, out, lse, *rest, scale, window_size_left=None, window_size_right=None):
    *varlen, _, causal, _, _ = rest
    _check_fused(grad.contiguous(), q, k, v, out.contiguous())
    return varlen_backward(grad, q, k, v, out, lse, varlen, causal, window_size_left, scale)


def _by_token(*tensors):
    """cuDNN takes (1, heads, tokens, width). A plan is built for one set of strides, and then reused."""
    _check_fused(*tensors)
    assert all(tensor[0].transpose(0, 1).is_contiguous() for tensor in tensors)
    return [tensor[0].transpose(0, 1) for tensor in tensors]


def _by_head(tensor):
    return tensor.contiguous().transpose(0, 1)[None]


def _cudnn_forward(q, k, v, bias, gives_lse, dropout=0.0, causal=False, *, scale):
    assert bias is None and gives_lse and not dropout
    calls["cudnn"] += 1
    out, lse = _forward(*_by_token(q, k, v), causal, None, scale)
    seed, offset = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    return _by_head(out), lse[None, ..., None], None, None, q.shape[2], k.shape[2], seed, offset, None


def _cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *rest, scale):
    query_offsets, key_offsets, queries, keys, _, causal = rest
    assert (bias, query_offsets, key_offsets, queries, keys) == (None, None, None, q.shape[2], k.shape[2])
    assert lse.is_contiguous() and (lse.shape, lse.dtype) == ((*q.shape[:3], 1), torch.float32)
    return tuple(map(_by_head, _backward(*_by_token(grad, q, k, v, out), lse[0, ..., 0], causal, None, scale)))


def _addmm_in_fp32(total, left, right, out_dtype, *, out):
    assert (
        left.dtype == right.dtype and left.dtype in _HALVES and total.dtype == out.dtype == out_dtype == torch.float32
    )
    calls["addmm in fp32"] += 1
    return torch.addmm(total, left.float(), right.float(), out=out)


def _mm_in_fp32(left, right, out_dtype):
    assert left.dtype == right.dtype and left.dtype in _HALVES and out_dtype == torch.float32
    return left.float() @ right.float()


def _histogram(values, *args, **kwargs):
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)


CUDA_ONLY = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten.addmm.dtype_out: _addmm_in_fp32,
    aten.mm.dtype: _mm_in_fp32,
    aten.histc.default: _histogram,
}
