"""Attention with a whole mask, and inputs to compare kernels on."""

import torch

from launcher.kernels.attention.ring import RingAttention
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import EARLY, LATE, TokenRange, contiguous_shards


def visible(lengths, window):
    document = torch.repeat_interleave(torch.arange(len(lengths)), torch.tensor(lengths))
    distance = torch.arange(sum(lengths))[:, None] - torch.arange(sum(lengths))
    return (document[:, None] == document) & (distance >= 0) & (distance < (window or sum(lengths)))


def dense(q, k, v, mask, scoring, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~mask.to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def in_two_pieces(lengths, kernel):
    """As a ring has them, with each document's halves apart, so that results are merged from rectangles too."""
    share, start = [], 0
    for document, length in enumerate(lengths):
        stage_boundaries = [(0, length // 2, EARLY), (length // 2, length, LATE)]
        share += [
            TokenRange(document, first, stop, start + first, part)
            for first, stop, part in stage_boundaries
            if first < stop
        ]
        start += length
    return RingAttention([share], ContextGroup(), kernel)


def inputs(tokens, num_kv_heads, width=8, **options):
    torch.manual_seed(0)
    return [
        torch.randn(tokens, heads, width, requires_grad=True, **options) for heads in (4, num_kv_heads, num_kv_heads)
    ]


def with_gradients(out, leaves):
    torch.manual_seed(1)
    return [out, *torch.autograd.grad(out, leaves, torch.randn(out.shape).to(out))]


def unsplit(lengths, kernel):
    return RingAttention(contiguous_shards(lengths, 1), ContextGroup(), kernel)
