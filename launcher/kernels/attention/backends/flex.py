"""PyTorch's `flex_attention`, for scores that its fused kernels cannot cap. Triton compiles it at first use."""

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
_NARROWEST_HEAD = 16
_HASH_LIMIT = 2**31 - 1
# Each shape of heads takes a few compiled versions. Past the compiler's own limit of 8, the run would stop.
_MOST_VERSIONS = 64
# About how many rows of a head the default tiles keep in shared memory, and the small ones.
_DEFAULT_TILE_ROWS, _SMALL_TILE_ROWS = 300, 128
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
        """Run the blocks forward again, since flex's backward pass is reached only through autograd."""
        out, lse, seed = result
        q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        with torch.enable_grad():
            own_out, own_lse = _attend(q, k, v, sequences, scoring, seed)
        # The whole output is the sum of each call's own, times that call's share of the softmax.
        share = (own_lse.detach() - lse).exp()
        lse_grad = share * (grad * (own_out.detach() - out)).sum(-1, dtype=torch.float32)
        out_grad = torch.mul(grad, share[..., None], out=torch.empty_like(grad))
        dq, dk, dv = torch.autograd.grad((own_out, own_lse), leaves, (out_grad, lse_grad))
        return dq, dk, dv


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    def padded(tensor: Tensor) -> Tensor:
        widths, tokens = max(0, _NARROWEST_HEAD - tensor.shape[-1]), _padded_length(len(tensor)) - len(tensor)
        return pad(tensor, (0, widths, 0, 0, 0, tokens)).contiguous()[None].transpose(1, 2)

    inputs = (*map(padded, (q, k, v)), block_mask(sequences), *_score_constants(scoring, q.device))
    with torch.compiler.config.patch(recompile_limit=_MOST_VERSIONS):  # type: ignore[attr-defined]
        out, lse = _compiled()(*inputs, None, _kernel_options(q))
        if seed is not None:
            # A softmax over the scores that dropout keeps, weighed by their share of all scores.
            kept_out, kept_lse = _compiled()(*inputs, seed, _kernel_options(q))
            out = (kept_out * ((kept_lse - lse).exp() / (1 - scoring.dropout))[..., None]).to(out.dtype)
    return out[0].transpose(0, 1)[: len(q), :, : q.shape[-1]].contiguous(), lse[0].T[: len(q)]


def _padded_length(tokens: int) -> int:
    """Round up to whole tiles, and at least two. A ragged or single tile would be compiled as another version."""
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
    """Scramble 31 bits. The result is the same whether the products overflow 32 bits or are taken in 64."""
    for _ in range(2):
        bits = ((bits ^ (bits >> 15)) * 0x2C1B3C6D) & _HASH_LIMIT
    return bits


@cache
def _score_constants(scoring: Scoring, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor]:
    """Make the scale, the cap and dropout's threshold tensors, so that no value needs compiled code of its own."""
    cap = to_device(torch.tensor(float(scoring.softcap)), device) if scoring.softcap else None
    dropped_below = torch.tensor(int(scoring.dropout * _HASH_LIMIT), dtype=torch.int32)
    return to_device(torch.tensor(float(scoring.scale)), device), cap, to_device(dropped_below, device)


def _kernel_options(q: Tensor) -> dict[str, int] | None:
    """Choose smaller tiles where PyTorch's, made for an A100, would overfill the card's shared memory."""
    if not q.is_cuda:
        return None
    card: Any = torch.cuda.get_device_properties(q.device)
    is_too_wide = _DEFAULT_TILE_ROWS * q.shape[-1] * q.element_size() > card.shared_memory_per_block_optin
    if not is_too_wide:
        return None
    # The compiler's launcher needs a little less than all of it, which a T4 with heads 256 wide would not leave.
    is_still_too_wide = _SMALL_TILE_ROWS * q.shape[-1] * q.element_size() >= card.shared_memory_per_block_optin
    return (dict.fromkeys(_SMALL_TILES, 16) if is_still_too_wide else _SMALL_TILES) | {"num_stages": 1}


@lru_cache(maxsize=32)
def block_mask(sequences: Sequences) -> BlockMask:
    """List the tiles of keys that each tile of queries sees, from the lengths alone: no mask of tokens is built."""
    first, stop = _visible_keys(sequences)
    starts = torch.arange(0, _padded_length(sum(sequences.key_lengths)), _TILE)
    firsts, stops = first.view(-1, _TILE, 1), stop.view(-1, _TILE, 1)
    is_touched = (starts + _TILE > firsts.amin(1)) & (starts < stops.amax(1))
    is_whole = (starts >= firsts.amax(1)) & (starts + _TILE <= stops.amin(1))

    def listed(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
        count, order = is_chosen.sum(1), is_chosen.int().argsort(dim=1, descending=True, stable=True)
        return to_device(count.int()[None, None], sequences.device), to_device(
            order.int()[None, None], sequences.device
        )

    first, stop = to_device(first, sequences.device), to_device(stop, sequences.device)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key < stop[query])

    return BlockMask.from_kv_blocks(*listed(is_touched & ~is_whole), *listed(is_whole), _TILE, is_seen)


def _visible_keys(sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Give each query's first key, and the one after its last. Padding repeats the last query, so none is empty."""
    first, stop = torch.empty(2, _padded_length(sum(sequences.query_lengths)), dtype=torch.int32)
    for queries, keys in sequences.slices():
        stop[queries] = torch.arange(keys.start, keys.stop) + 1 if sequences.causal else keys.stop
        first[queries] = (stop[queries] - (sequences.window or keys.stop)).clamp(min=keys.start)
    first[queries.stop :], stop[queries.stop :] = first[queries.stop - 1].clone(), stop[queries.stop - 1].clone()
    return first.clone(), stop.clone()
