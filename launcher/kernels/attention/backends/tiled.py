"""Flash attention's algorithm in plain PyTorch, for settings that no fused kernel supports.

Scores exist for only one tile of queries and one tile of keys at a time, in fp32. The forward pass merges the key tiles
by their log-sum-exp, and the backward pass recomputes each tile's softmax weights from the final log-sum-exp.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from launcher.kernels.attention.backends.base import Gradients, Result, Scoring, SequenceKernel


class TiledKernel(SequenceKernel):
    def __init__(self, tile: int) -> None:
        self._tile = tile

    def forward_one(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Result:
        seed = int(torch.randint(2**62, ())) if scoring.dropout else 0
        dropout = _Dropout(scoring.dropout, seed, q.device)
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for rows in self._tiles(len(q)):
            queries = _by_kv_head(q[rows], k.shape[1])
            total = torch.zeros_like(queries)
            running_lse = torch.full_like(queries[..., :1], -torch.inf)
            for columns in self._tiles(rows.stop if causal else len(k)):
                scores = _scores(queries, _heads_first(k[columns]), scoring)
                if causal and columns == rows:
                    _hide_future(scores)
                merged_lse = torch.logaddexp(running_lse, scores.logsumexp(-1, keepdim=True))
                weights = dropout.apply(scores.sub_(merged_lse).exp_())
                total.mul_((running_lse - merged_lse).exp()).baddbmm_(weights, _heads_first(v[columns]))
                running_lse = merged_lse
                del scores, weights
            out[rows] = _by_token(total, q.shape[1])
            lse[rows] = _by_token(running_lse, q.shape[1])[..., 0]
        return out, lse, seed

    def backward_one(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, causal: bool, scoring: Scoring
    ) -> Gradients:
        out, lse, seed = result
        dropout = _Dropout(scoring.dropout, seed, q.device)
        dq = torch.empty_like(q, memory_format=torch.contiguous_format)
        dk, dv = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v))
        for rows in self._tiles(len(q)):
            queries, grads, outs, lses = (_by_kv_head(x[rows], k.shape[1]) for x in (q, grad, out, lse[..., None]))
            # For each query, this equals sum(p * dp) over its keys, where p is the softmax's output and dp is the
            # gradient of p. The softmax's backward pass needs it: the scores' gradient is p * (dp - sum(p * dp)).
            mean_weight_grad = (grads * outs).sum(-1, keepdim=True)
            query_grads = torch.zeros_like(queries)
            for columns in self._tiles(rows.stop if causal else len(k)):
                keys, values = _heads_first(k[columns]), _heads_first(v[columns])
                scores = _scores(queries, keys, scoring)
                slope = _slope(scores, scoring)
                if causal and columns == rows:
                    _hide_future(scores)
                weights = scores.sub_(lses).exp_()
                kept = dropout.apply(weights)
                dv[columns] += (kept.mT @ grads).transpose(0, 1)
                score_grads = (grads @ values.mT).mul_(kept).addcmul_(weights, mean_weight_grad, value=-1).mul_(slope)
                query_grads.baddbmm_(score_grads, keys)
                dk[columns] += (score_grads.mT @ queries).transpose(0, 1)
                del scores, slope, weights, kept, score_grads
            dq[rows] = _by_token(query_grads, q.shape[1])
        return dq, dk.to(k.dtype), dv.to(v.dtype)

    def _tiles(self, length: int) -> Iterator[slice]:
        return (slice(start, min(start + self._tile, length)) for start in range(0, length, self._tile))


class _Dropout:
    """Dropout masks from one seed. Forward and backward visit the tiles in the same order, so their masks agree."""

    def __init__(self, rate: float, seed: int, device: torch.device) -> None:
        self._rate = rate
        self._generator = torch.Generator(device).manual_seed(seed) if rate else None

    def apply(self, weights: Tensor) -> Tensor:
        if not self._rate:
            return weights
        kept = torch.empty_like(weights).bernoulli_(1 - self._rate, generator=self._generator)
        return kept.mul_(weights).div_(1 - self._rate)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).float()


def _by_kv_head(tensor: Tensor, num_kv_heads: int) -> Tensor:
    """Reshape [tokens, heads, head_dim] to [num_kv_heads, group_size × tokens, head_dim].

    The query heads that share a KV head are then stacked in one matrix, so the keys need not be repeated for each head.
    """
    return _heads_first(tensor).reshape(num_kv_heads, -1, tensor.shape[-1])


def _by_token(tensor: Tensor, heads: int) -> Tensor:
    return tensor.view(heads, -1, tensor.shape[-1]).transpose(0, 1)


def _scores(queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
    scores = (queries @ keys.mT).mul_(scoring.scale)
    return scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _slope(scores: Tensor, scoring: Scoring) -> Tensor | float:
    """Return the derivative of the scaled and soft-capped scores with respect to the dot products q @ k.T."""
    if not scoring.softcap:
        return scoring.scale
    return (scores / scoring.softcap).square_().neg_().add_(1).mul_(scoring.scale)


def _hide_future(scores: Tensor) -> None:
    size = scores.shape[-1]
    future = torch.ones(size, size, dtype=torch.bool, device=scores.device).triu_(1)
    scores.view(-1, size, size).masked_fill_(future, -torch.inf)
