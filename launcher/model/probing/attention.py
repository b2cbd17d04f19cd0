"""Does our attention give the model's own result: alone, with documents packed, and with sequences split?"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.attention.interface import KEYWORD, WINDOW_ATTRIBUTE, attention_forward, kernel_width
from launcher.attention.kernels.base import Scoring
from launcher.attention.kernels.tiled import TiledKernel
from launcher.attention.ring import RingAttention
from launcher.model.probing.probe_model import DOCUMENT, SHORT, ProbeModel, agree
from launcher.model.traits import AttentionSite, LayerTraits, Traits
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.shares import contiguous_shares

_PROBE = "shardfit_probe"
_OTHER = [9, 4, 13, 7, 12]
_UNDERSTOOD_TENSORS = ("s_aux", "position_ids", "cache_position")
_recorded: ContextVar[dict[nn.Module, AttentionSite] | None] = ContextVar("recorded", default=None)


class _Inexact(Exception):
    """Says, to follow "because", how the model differs from plain causal attention."""


def probe_attention(traits: Traits, config: Any, trust_remote_code: bool, expected: Tensor) -> Traits:
    """Add to `traits` how each layer mixes tokens. `expected` is the stock model's hidden states for `DOCUMENT`."""
    AttentionInterface.register(_PROBE, _probe_attention)
    AttentionMaskInterface.register(_PROBE, _probe_mask)
    try:
        probe = ProbeModel(config, trust_remote_code, _PROBE)
        sites = _find_sites(probe)
        if not sites:
            raise _Inexact("its layers mix tokens by code of their own")
        if not traits.cannot_stage:
            probe.thin(traits.flow)
        cannot_split = _obstacle_to_splitting(probe, expected)
    except Exception as error:  # Whatever stops our attention, the model's own still works.
        reason = str(error) if isinstance(error, _Inexact) else "it cannot take another attention function"
        return replace(traits, layers=(LayerTraits((), reason, reason),) * len(traits.layers))
    prefixes = [f"{probe.prefix}.{index}." for index in range(len(traits.layers))]
    by_layer = [tuple(sites[name] for name in sites if name.startswith(prefix)) for prefix in prefixes]
    return replace(traits, attention=sites, layers=tuple(LayerTraits(own, None, cannot_split) for own in by_layer))


def _obstacle_to_splitting(probe: ProbeModel, expected: Tensor) -> str | None:
    """Say why sequences cannot be split, if they cannot. Raises `_Inexact` if they cannot even be packed."""
    order = torch.randperm(len(_OTHER + DOCUMENT), generator=torch.Generator().manual_seed(0))
    if agree(_hidden(probe, [_OTHER, DOCUMENT], order), expected):
        return None
    if agree(_hidden(probe, [_OTHER, DOCUMENT]), expected):
        return "some of its layers need a sequence's tokens side by side"
    if agree(_hidden(probe, [DOCUMENT]), expected):
        raise _Inexact("its tokens also meet outside attention, as in recurrent or convolutional layers")
    raise _Inexact("its attention is more than a softmax over earlier tokens")


def _hidden(probe: ProbeModel, documents: list[list[int]], order: Tensor | None = None) -> Tensor:
    """Run documents packed and in some order, and return the hidden states of the last one."""
    ids = torch.tensor([token for document in documents for token in document])
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    order = torch.arange(len(ids)) if order is None else order
    attention = _Shuffled([len(document) for document in documents], order)
    found = probe.hidden(ids[order].tolist(), position_ids=positions[order][None], **{KEYWORD: attention})
    return found[order.argsort()][-len(documents[-1]) :]


class _Shuffled:
    """Attention for tokens that the rest of the model sees in another order, as under context parallelism."""

    def __init__(self, lengths: list[int], order: Tensor) -> None:
        self._attention = RingAttention(contiguous_shares(lengths, 1), ContextGroup(), TiledKernel(64))
        self._order = order

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, *rest: Any) -> Tensor:
        undo = self._order.argsort()
        return self._attention(q[undo], k[undo], v[undo], scoring, *rest)[self._order]


def _find_sites(probe: ProbeModel) -> dict[str, AttentionSite]:
    sites: dict[nn.Module, AttentionSite] = {}
    token = _recorded.set(sites)
    probe.model.train()  # Only then is attention told its dropout rate.
    try:
        _hidden(probe, [SHORT])
    finally:
        _recorded.reset(token)
        probe.model.eval()
    return {name: sites[module] for name, module in probe.model.named_modules() if module in sites}


def _probe_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    sites = _recorded.get()
    if sites is not None:
        extras = [name for name in options if isinstance(options[name], Tensor) and name not in _UNDERSTOOD_TENSORS]
        if extras or attention_mask is None or attention_mask.numel() != 1 or query.shape[2] != key.shape[2]:
            raise _Inexact(f"its attention takes {extras[0] if extras else 'a mask of its own making'}")
        window = int(attention_mask) or None
        setattr(module, WINDOW_ATTRIBUTE, window)
        softcap, dropout = bool(options.get("softcap")), bool(options.get("dropout"))
        sites[module] = AttentionSite(
            query.shape[1], key.shape[1], kernel_width(query, value), window, softcap, dropout
        )
    return attention_forward(module, query, key, value, None, **options)


def _probe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    """Return one number in place of a mask: the size of its sliding window, or 0."""
    if _recorded.get() is not None and local_size and not mask_function(*map(torch.tensor, (0, 0, local_size, 1))):
        raise _Inexact("it attends within fixed chunks")
    return torch.full((1, 1, 1, 1), float(local_size or 0))
