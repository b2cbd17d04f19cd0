"""Finding and fusing rotary position embeddings (RoPE).

An attention module calls `apply_rotary_pos_emb`, a global of its modeling file, and transformers has no registry for
that function. So we rebind the global to our kernel while the module runs, and restore it afterwards.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.kernels import ROTARY
from launcher.kernels.rotary import plain_rotary
from launcher.kernels.selection import FusedKernels
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.fusing.base import Fusion, matches, seeded_randn

_NAME = "apply_rotary_pos_emb"


def as_rotary(module: nn.Module) -> Fusion | None:
    """Return a `Fusion` that makes `module` call our RoPE kernel in place of `apply_rotary_pos_emb`.

    Return None if `module` does not call that function, or if the function computes something other than our kernel.
    """
    namespace = _namespace_of_caller(type(module).forward)
    if namespace is None:
        return None
    convention = _convention_of(namespace[_NAME])
    if convention is None:
        return None
    return Fusion(ROTARY, partial(_fuse, module, namespace, convention))


@cache
def _namespace_of_caller(forward: Forward) -> dict[str, Any] | None:
    """Return the globals of `forward` if it calls `apply_rotary_pos_emb`, and otherwise None."""
    forward = inspect.unwrap(forward)
    is_caller = inspect.isfunction(forward) and _NAME in forward.__code__.co_names and _NAME in forward.__globals__
    return forward.__globals__ if is_caller else None


@dataclass(frozen=True)
class _Convention:
    """How a model's rotary function reads its tables of cosines and sines."""

    # 1 if the cos and sin tables have an entry per rotated channel, and 2 if they have an entry per pair of channels.
    channels_per_angle: int
    # Whether the function accepts tables narrower than head_dim, and then rotates only the first channels of a head.
    allows_partial: bool


@cache
def _convention_of(stock: Callable[..., Any]) -> _Convention | None:
    """Find out how a model's own RoPE function reads its cos and sin tables.

    For each possible table layout (`_Convention`), that function, `stock`, is compared with our `plain_rotary` on
    random inputs. Return None if no layout gives the same results, as happens with interleaved RoPE.
    """
    query, key = seeded_randn(2, 5, 3, 16).split([3, 2], 1)

    def is_plain(width: int, channels: int) -> bool:
        cos, sin = seeded_randn(2, 2, 3, width // channels)
        expected = plain_rotary(torch.cat([query, key], 1), cos, sin, width)
        return matches(lambda query: torch.cat(stock(query.clone(), key.clone(), cos, sin), 1), query, expected)

    for channels in (1, 2):
        if is_plain(16, channels):
            return _Convention(channels, allows_partial=is_plain(4, channels))
    return None


def _fuse(module: nn.Module, namespace: dict[str, Any], convention: _Convention, kernels: FusedKernels) -> None:
    if not (rotary := kernels.rotary):
        return
    stock = namespace[_NAME]

    def fused(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        # query, key: [rows, heads, tokens, head_dim]. Fall back on the stock function if the call has arguments or
        # shapes that `_convention_of` did not test.
        width = convention.channels_per_angle * cos.shape[-1]
        head_dim = query.shape[-1]
        has_tried_shapes = query.ndim == key.ndim == 4 and cos.ndim == 3 and query.shape[2] == cos.shape[1]
        has_tried_width = width == head_dim or (width < head_dim and convention.allows_partial)
        if args or kwargs or not has_tried_shapes or not has_tried_width or cos.requires_grad:
            return stock(query, key, cos, sin, *args, **kwargs)
        return rotary(query, cos, sin, width), rotary(key, cos, sin, width)

    def with_fused_rotary(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        before = namespace[_NAME]
        namespace[_NAME] = fused
        try:
            return forward(*args, **kwargs)
        finally:
            namespace[_NAME] = before

    wrap_forward(module, with_fused_rotary)
