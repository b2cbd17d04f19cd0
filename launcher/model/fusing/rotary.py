"""Finding rotary embeddings.

Attention modules call a function of their own file, and transformers has no registry for it. So its name is bound to
ours while such a module runs, and to the file's own again afterwards.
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
    namespace = _namespace_of_caller(type(module).forward)
    if namespace is None or not (convention := _convention_of(namespace[_NAME])):
        return None
    return Fusion(ROTARY, partial(_fuse, module, namespace, convention))


@cache
def _namespace_of_caller(forward: Forward) -> dict[str, Any] | None:
    """Give the globals of a `forward` that calls the rotary function."""
    forward = inspect.unwrap(forward)
    is_caller = inspect.isfunction(forward) and _NAME in forward.__code__.co_names and _NAME in forward.__globals__
    return forward.__globals__ if is_caller else None


@dataclass(frozen=True)
class _Convention:
    """How a model's rotary function reads its tables of cosines and sines."""

    # 1 where a table has an entry for each rotated channel, and 2 where it has one for each pair.
    channels_per_angle: int
    # Whether narrower tables rotate the first part of each head.
    allows_partial: bool


@cache
def _convention_of(stock: Callable[..., Any]) -> _Convention | None:
    """Try a rotary function against our formula. None if it does something else, such as rotating neighbours."""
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
        width, head_dim = convention.channels_per_angle * cos.shape[-1], query.shape[-1]
        has_tried_shapes = query.ndim == key.ndim == 4 and cos.ndim == 3 and query.shape[2] == cos.shape[1]
        has_tried_width = width == head_dim or (width < head_dim and convention.allows_partial)
        if args or kwargs or not has_tried_shapes or not has_tried_width or cos.requires_grad:
            return stock(query, key, cos, sin, *args, **kwargs)
        return rotary(query, cos, sin, width), rotary(key, cos, sin, width)

    def with_fused_rotary(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        before, namespace[_NAME] = namespace[_NAME], fused
        try:
            return forward(*args, **kwargs)
        finally:
            namespace[_NAME] = before

    wrap_forward(module, with_fused_rotary)
