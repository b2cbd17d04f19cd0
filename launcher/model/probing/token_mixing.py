"""Do our attention, scans and convolutions give the model's own result: alone, packed, and with sequences split?"""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.kernels.attention.backends.tiled import TiledKernel
from launcher.kernels.attention.interface import WINDOW_ATTRIBUTE, attention_forward, padded_head_dim
from launcher.kernels.attention.ring import RingAttention
from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.kernels.recurrent.recurrence import Recurrence
from launcher.kernels.recurrent.stream import TokenStream
from launcher.model.configuration import rotary_follows_length
from launcher.model.forward.token_mixer import TokenMixer
from launcher.model.probing.probe_model import DOCUMENT, SHORT, ProbeModel, agree
from launcher.model.towers import is_within
from launcher.model.traits import AttentionSite, LayerTraits, Traits
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import RUN, TokenRange, contiguous_shards

_PROBE = "shardfit_probe"
_OTHER = [9, 4, 13, 7, 12]
_UNDERSTOOD_TENSORS = ("s_aux", "position_ids", "cache_position")
_recorded: ContextVar[dict[nn.Module, AttentionSite] | None] = ContextVar("recorded", default=None)


class _Inexact(Exception):
    """Says, to follow "because", how the model differs from plain causal attention."""


def probe_mixing(traits: Traits, config: Any, trust_remote_code: bool, expected: Tensor) -> Traits:
    """Add to `traits` how each layer mixes tokens. `expected` is the stock model's hidden states for `DOCUMENT`."""
    AttentionInterface.register(_PROBE, _probe_attention)
    AttentionMaskInterface.register(_PROBE, _probe_mask)
    try:
        probe = ProbeModel(config, trust_remote_code, _PROBE, traits.zero_inputs)
        attention, recurrent = _find_sites(probe)
        if not attention and not recurrent:
            raise _Inexact("its layers mix tokens by code of their own")
        if not traits.cannot_run_apart:
            probe.thin(traits.flow)
        cannot_split = _obstacle_to_splitting(probe, expected)
    except Exception as error:  # Whatever stops our code, the model's own still works.
        reason = str(error) if isinstance(error, _Inexact) else "it cannot take another attention function"
        return replace(traits, cannot_pack=reason, cannot_split=reason)
    layers = [
        LayerTraits(
            tuple(site for name, site in attention.items() if is_within(name, [layer])),
            tuple(site for name, sites in recurrent.items() if is_within(name, [layer]) for site in sites),
        )
        for layer in (f"{probe.prefix}.{index}" for index in range(len(traits.layers)))
    ]
    return replace(traits, layers=tuple(layers), cannot_split=cannot_split, attention=attention, recurrent=recurrent)


def obstacle_to_padding(stock: ProbeModel, expected: Tensor) -> str | None:
    """Say why documents cannot lie in the rows of one batch, each padded at its end, if they cannot."""
    if rotary_follows_length(stock.model.config):
        return "it scales its positions by each document's length"
    width = len(_OTHER + DOCUMENT)
    try:
        found = stock.hidden([_OTHER + DOCUMENT, DOCUMENT + [0] * len(_OTHER)])[width : width + len(DOCUMENT)]
        return None if agree(found, expected) else "its result depends on the rest of a batch"
    except Exception:
        return "it cannot take a batch of documents"


def _obstacle_to_splitting(probe: ProbeModel, expected: Tensor) -> str | None:
    """Say why sequences cannot be split, if they cannot. Raises `_Inexact` if they cannot even be packed."""
    if agree(_hidden(probe, [_OTHER, DOCUMENT], is_shuffled=True), expected):
        return None
    if agree(_hidden(probe, [_OTHER, DOCUMENT]), expected):
        return "some of its layers need a sequence's tokens side by side"
    if agree(_hidden(probe, [DOCUMENT]), expected):
        raise _Inexact("its tokens meet, or get their positions, in code of its own")
    raise _Inexact("its attention is more than a softmax over earlier tokens")


def _hidden(
    probe: ProbeModel,
    documents: list[list[int]],
    is_shuffled: bool = False,
    note: Callable[[RecurrentSite], None] | None = None,
) -> Tensor:
    """Run documents packed, perhaps in any order as under context parallelism. Returns the last one's hidden states."""
    lengths = [len(document) for document in documents]
    tokens = [(number, position) for number, length in enumerate(lengths) for position in range(length)]
    if is_shuffled:
        random.Random(0).shuffle(tokens)
    undo = torch.tensor(sorted(range(len(tokens)), key=tokens.__getitem__))
    order = undo.argsort()
    in_order = RingAttention(contiguous_shards(lengths, 1), ContextGroup(), TiledKernel(64))
    share = [TokenRange(number, position, position + 1, row, RUN) for row, (number, position) in enumerate(tokens)]
    recurrence = Recurrence(TokenStream(lengths, [share], ContextGroup(), torch.device("cpu")))

    results: dict[RecurrentSite, Tensor] = {}

    def attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
        return in_order(q[undo], k[undo], v[undo], *others)[order]

    def recurrent(site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        if not note:
            return recurrence(site, inputs)
        note(site)  # Only the calls are of interest then, so one result does for all that are alike.
        if site not in results:
            results[site] = recurrence(site, inputs)
        return results[site].clone()

    ids, positions = [documents[number][position] for number, position in tokens], [position for _, position in tokens]
    # Any leak from an earlier document, however faint, then makes the last one's states NaN.
    is_earlier = torch.tensor([[[number < len(documents) - 1] for number, _ in tokens]])
    embeddings = probe.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, args, output: _poisoned(output, is_earlier)):
        found = probe.hidden(ids, token_mixer=TokenMixer(attention, recurrent), position_ids=torch.tensor([positions]))
    return found[undo][-lengths[-1] :]


def _poisoned(embedded: Tensor, where: Tensor) -> Tensor:
    return embedded.masked_fill(where, torch.nan) if embedded.shape[:-1] == where.shape[:-1] else embedded


def _find_sites(probe: ProbeModel) -> tuple[dict[str, AttentionSite], dict[str, tuple[RecurrentSite, ...]]]:
    """Find the calls of attention, and of scans and convolutions, by the name of the module that makes them."""
    attention: dict[nn.Module, AttentionSite] = {}
    recurrent: dict[str, tuple[RecurrentSite, ...]] = {}
    callers: list[str] = []

    def leave(*_: Any) -> None:
        callers.pop()

    def note(site: RecurrentSite) -> None:
        recurrent[callers[-1]] = (*recurrent.get(callers[-1], ()), site)

    with ExitStack() as undo:
        for name, module in probe.model.named_modules() if probe.recurrent_sources else []:
            undo.enter_context(module.register_forward_pre_hook(lambda *_, name=name: callers.append(name)))
            undo.enter_context(module.register_forward_hook(leave))
        undo.callback(_recorded.reset, _recorded.set(attention))
        undo.callback(probe.model.eval)
        probe.model.train()  # Only then is attention told its dropout rate.
        _hidden(probe, [SHORT], note=note)
    return {name: attention[module] for name, module in probe.model.named_modules() if module in attention}, recurrent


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
            query.shape[1], key.shape[1], padded_head_dim(query, value), window, softcap, dropout
        )
    return attention_forward(module, query, key, value, None, **options)


def _probe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    """Return one number in place of a mask: the size of its sliding window, or 0."""
    window = _window(mask_function, local_size) if _recorded.get() is not None and local_size else 0
    return torch.full((1, 1, 1, 1), float(window))


def _window(mask_function: Callable[..., Tensor], size: int) -> int:
    try:
        sees_first, sees_second = (bool(mask_function(*map(torch.tensor, (0, 0, size, key)))) for key in (0, 1))
    except IndexError:  # It also looks up which tokens belong to an image, which only a window's mask does.
        return size
    if not sees_second:
        raise _Inexact("it attends within fixed chunks")
    return 0 if sees_first else size  # Some windows apply only to tokens that are being generated.
