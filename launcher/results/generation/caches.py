"""Moving rows between transformers' KV caches, so that replies can join and leave a batch while it is being decoded.

A batch's rows are padded on the left, so that every row's newest token is in the last column. Rows of different caches
are therefore joined by aligning their right ends. A recurrent layer's state has no columns, and is simply stacked.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

# The cache layers whose whole state is in the attributes that `join` moves. Not every version has all of them.
_JOINABLE = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_STATES = ("conv_states", "recurrent_states")


class PreallocatedLayer(DynamicLayer):
    """One layer's KV cache, with spare columns for new tokens. transformers' own layer is copied for every token.

    `keys` and `values` are [rows, num_kv_heads, width + spare columns, head_dim].
    """

    def __init__(self, keys: Tensor, values: Tensor, width: int) -> None:
        super().__init__()
        self.is_initialized = True
        self._buffers = (keys, values)
        self._show(width)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        count = key_states.shape[2]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer.narrow(2, start, count).copy_(states)
        self._show(start + count)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep only `rows`, whose indices are on the host. A row that keeps its index is not copied."""
        places = (rows != torch.arange(len(rows))).nonzero()[:, 0]
        sources = rows[places].to(self.keys.device)
        places = places.to(self.keys.device)
        for states in (self.keys, self.values):
            states[places] = states[sources]
        self._buffers = (self._buffers[0][: len(rows)], self._buffers[1][: len(rows)])
        self._show(self.get_seq_length())

    def _show(self, width: int) -> None:
        self.keys, self.values = (buffer[:, :, :width] for buffer in self._buffers)


def can_join(cache: Any) -> bool:
    known = [getattr(cache_utils, name, None) for name in _JOINABLE]
    return type(cache) is DynamicCache and all(type(layer) in known for layer in cache.layers)


def join(parts: Sequence[tuple[Cache, Tensor]], width: int, spare: int) -> Cache:
    """Join some rows of several caches into one cache, with `width` columns and room for `spare` more tokens.

    Each part is a cache and the indices of the rows to take from it. `width` is the length of the longest of those
    rows. The parts are used up a layer at a time, so that only one layer is ever held twice.
    """
    joined = parts[0][0]
    rows = [indices for _, indices in parts]
    for index in range(len(joined.layers)):
        layers = [cache.layers[index] for cache, _ in parts]
        for cache, _ in parts:
            cache.layers[index] = None
        joined.layers[index] = _join_layers(layers, rows, width, spare)
    return joined


def _join_layers(layers: list[Any], rows: list[Tensor], width: int, spare: int) -> Any:
    first = layers[0]
    for name in _STATES:
        if hasattr(first, name):
            setattr(first, name, _stack_states([getattr(layer, name) for layer in layers], rows))
    if getattr(first, "keys", None) is None:
        return first

    keys = [layer.keys for layer in layers]
    values = [layer.values for layer in layers]
    if type(first) in (DynamicLayer, PreallocatedLayer):
        return PreallocatedLayer(_align(keys, rows, width, spare), _align(values, rows, width, spare), width)
    kept = width
    if first.is_sliding:
        first.cumulative_length = width
        kept = min(width, first.sliding_window - 1)
    first.keys = _align(keys, rows, kept, spare=0)
    first.values = _align(values, rows, kept, spare=0)
    return first


def _align(tensors: list[Tensor], rows: list[Tensor], width: int, spare: int) -> Tensor:
    """Stack the chosen rows of some [rows, heads, columns, head_dim] tensors, so that each ends at column `width`."""
    _, heads, _, head_dim = tensors[0].shape
    stacked = tensors[0].new_empty(sum(map(len, rows)), heads, width + spare, head_dim)
    for place, tensor, indices in zip(stacked.split(list(map(len, rows))), tensors, rows, strict=True):
        padding = max(0, width - tensor.shape[2])
        # The padding is masked, but must be finite, because attention multiplies it by zero.
        place[:, :, :padding] = 0
        place[:, :, padding:width] = tensor[indices.to(tensor.device), :, padding - width :]
    return stacked


def _stack_states(states: list[Any], rows: list[Tensor]) -> Any:
    """Stack the chosen rows of recurrent states. A state is a [rows, ...] tensor, a dict of such tensors, or None."""
    first = states[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: _stack_states([state[key] for state in states], rows) for key in first}
    return torch.cat([state[indices.to(state.device)] for state, indices in zip(states, rows, strict=True)])
