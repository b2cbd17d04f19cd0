"""An attention kernel built on PyTorch's `flex_attention`, and compiled at first use.

It is for models that soft-cap their attention scores, which PyTorch's other attention kernels cannot do.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from launcher.hardware.transfers import to_device
from launcher.kernels.attention.backends.base import Gradients, Kernel, Result, Scoring, Sequences

_TILE = 128
_MIN_HEAD_DIM = 16
_HASH_LIMIT = 2**31 - 1
# The maximum number of times that torch may recompile flex_attention. torch compiles it a few times for each
# combination of query heads, key-value heads and head_dim, so a run would exceed the default limit of 8 and fail.
_RECOMPILE_LIMIT = 64
# About how many query, key and value vectors flex_attention holds in shared memory, with PyTorch's default tile sizes.
_DEFAULT_TILE_ROWS = 300
# About how many query, key and value vectors flex_attention holds in shared memory, with the sizes in `_SMALL_TILES`.
_SMALL_TILE_ROWS = 128
_SMALL_TILES = {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 16}


class FlexKernel(Kernel):
    has_window = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        seed = to_device(torch.randint(_HASH_LIMIT, (), dtype=torch.int32), q.device) if scoring.dropout else None
        with torch.no_grad():
            return *_attend(q.detach(), k.detach(), v.detach(), sequences, scoring, seed), seed

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        """Run the forward pass again under autograd, because flex_attention's backward cannot be called directly."""
        out, lse, seed = result
        q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        with torch.enable_grad():
            block_out, block_lse = _attend(q, k, v, sequences, scoring, seed)
        # This call may cover only one block of the keys, as in ring attention. The final output `out` is a weighted sum
        # of all blocks' outputs, in which this block has the weight exp(block_lse - lse). `out` therefore depends on
        # both `block_out` and the log-sum-exp `block_lse`, so both get a gradient.
        weight = (block_lse.detach() - lse).exp()
        lse_grad = weight * (grad * (block_out.detach() - out)).sum(-1, dtype=torch.float32)
        out_grad = torch.mul(grad, weight[..., None], out=torch.empty_like(grad))
        dq, dk, dv = torch.autograd.grad((block_out, block_lse), leaves, (out_grad, lse_grad))
        return dq, dk, dv


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    def padded(tensor: Tensor) -> Tensor:
        extra_channels = max(0, _MIN_HEAD_DIM - tensor.shape[-1])
        extra_tokens = _padded_length(len(tensor)) - len(tensor)
        return pad(tensor, (0, extra_channels, 0, 0, 0, extra_tokens)).contiguous()[None].transpose(1, 2)

    inputs = (*map(padded, (q, k, v)), block_mask(sequences), *_score_constants(scoring, q.device))
    with torch.compiler.config.patch(recompile_limit=_RECOMPILE_LIMIT):  # type: ignore[attr-defined]
        out, lse = _compiled()(*inputs, None, _kernel_options(q))
        if seed is not None:
            # flex_attention has no dropout, so run it again with the dropped scores masked out. Masking renormalizes
            # the softmax over the kept scores, which dropout must not do. Multiplying by exp(kept_lse - lse) undoes
            # that renormalization.
            kept_out, kept_lse = _compiled()(*inputs, seed, _kernel_options(q))
            out = (kept_out * ((kept_lse - lse).exp() / (1 - scoring.dropout))[..., None]).to(out.dtype)
    return out[0].transpose(0, 1)[: len(q), :, : q.shape[-1]].contiguous(), lse[0].T[: len(q)]


def _padded_length(tokens: int) -> int:
    """Round a number of tokens up to a multiple of the tile size, and to at least two tiles.

    A partial tile, or a single tile, would make torch compile the kernel again.
    """
    return max(2, -(-tokens // _TILE)) * _TILE


@cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_flex, fullgraph=True)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    scale: Tensor,
    cap: Tensor | None,
    dropped_below: Tensor,
    seed: Tensor | None,
    options: Any,
) -> tuple[Tensor, Tensor]:
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = score * scale if cap is None else cap * torch.tanh(score * (scale / cap))
        if seed is None:
            return score
        return torch.where(_hash(_hash(_hash(seed ^ head) ^ query) ^ key) < dropped_below, -torch.inf, score)

    out, extras = flex_attention(
        q, k, v, score_mod, mask, scale=1.0, enable_gqa=True, kernel_options=options, return_aux=AuxRequest(lse=True)
    )
    assert extras.lse is not None
    return out, extras.lse


def _hash(bits: Tensor) -> Tensor:
    """Hash 31-bit integers, to make dropout's pseudo-random numbers.

    Only the low 31 bits of each product are kept, so int32 and int64 arithmetic give the same hash.
    """
    for _ in range(2):
        bits = ((bits ^ (bits >> 15)) * 0x2C1B3C6D) & _HASH_LIMIT
    return bits


@cache
def _score_constants(scoring: Scoring, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the softmax scale, the soft cap on attention scores, and the dropout threshold.

    Dropout draws a pseudo-random integer for each score, and drops the score if the integer is below the threshold.
    All three values are tensors, so that torch does not recompile the kernel when they change.
    """
    cap = to_device(torch.tensor(float(scoring.softcap)), device) if scoring.softcap else None
    dropped_below = torch.tensor(int(scoring.dropout * _HASH_LIMIT), dtype=torch.int32)
    return to_device(torch.tensor(float(scoring.scale)), device), cap, to_device(dropped_below, device)


def _kernel_options(q: Tensor) -> dict[str, int] | None:
    """Choose smaller tiles where PyTorch's defaults, made for an A100, would not fit in the GPU's shared memory."""
    if not q.is_cuda:
        return None
    card: Any = torch.cuda.get_device_properties(q.device)
    is_too_wide = _DEFAULT_TILE_ROWS * q.shape[-1] * q.element_size() > card.shared_memory_per_block_optin
    if not is_too_wide:
        return None
    # The kernel needs a little shared memory besides its tiles. If even `_SMALL_TILES` would fill the GPU's shared
    # memory, as on a T4 with a head_dim of 256, use a tile size of 16.
    is_still_too_wide = _SMALL_TILE_ROWS * q.shape[-1] * q.element_size() >= card.shared_memory_per_block_optin
    return (dict.fromkeys(_SMALL_TILES, 16) if is_still_too_wide else _SMALL_TILES) | {"num_stages": 1}


@lru_cache(maxsize=32)
def block_mask(sequences: Sequences) -> BlockMask:
    """Build flex_attention's `BlockMask`, which lists the key tiles that each query tile attends to.

    The mask is computed from the lengths in `sequences`, without building a dense [queries, keys] mask.
    """
    first, stop = _visible_keys(sequences)
    starts = torch.arange(0, _padded_length(sum(sequences.key_lengths)), _TILE)
    firsts, stops = first.view(-1, _TILE, 1), stop.view(-1, _TILE, 1)
    # Both masks are [query_tiles, key_tiles]. `is_touched` says whether any query of the query tile attends to any key
    # of the key tile. `is_whole` says whether every query attends to every key.
    is_touched = (starts + _TILE > firsts.amin(1)) & (starts < stops.amax(1))
    is_whole = (starts >= firsts.amax(1)) & (starts + _TILE <= stops.amin(1))

    def listed(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
        count = is_chosen.sum(1).int()[None, None]
        order = is_chosen.int().argsort(dim=1, descending=True, stable=True).int()[None, None]
        return to_device(count, sequences.device), to_device(order, sequences.device)

    first, stop = to_device(first, sequences.device), to_device(stop, sequences.device)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key < stop[query])

    return BlockMask.from_kv_blocks(*listed(is_touched & ~is_whole), *listed(is_whole), _TILE, is_seen)


def _visible_keys(sequences: Sequences) -> tuple[Tensor, Tensor]:
    """For each query, return the start index and the stop index of the keys that it attends to.

    Padding queries get the same keys as the last real query, so that no query is left without a key.
    """
    first, stop = torch.empty(2, _padded_length(sum(sequences.query_lengths)), dtype=torch.int32)
    for queries, keys in sequences.slices():
        stop[queries] = torch.arange(keys.start, keys.stop) + 1 if sequences.causal else keys.stop
        first[queries] = (stop[queries] - (sequences.window or keys.stop)).clamp(min=keys.start)
    first[queries.stop :], stop[queries.stop :] = first[queries.stop - 1].clone(), stop[queries.stop - 1].clone()
    return first.clone(), stop.clone()
