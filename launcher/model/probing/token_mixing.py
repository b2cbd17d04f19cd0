"""Probing whether a model gives correct results with sequence packing and with context parallelism.

Both features replace the model's attention, SSM scans and convolutions with shardfit's implementations. A first run
records each call to be replaced. Then two documents are packed into one row and run through our implementations. The
second document's hidden states must equal those that the unmodified model computes for that document alone.

To test packing, the first document's embeddings are NaN, so that any leak across the boundary shows. A model that fails
this test is trained with its stock code, on one padded row per document.

To test context parallelism, the tokens are also shuffled, and only our implementations know their true order. Any other
code that relies on neighbouring tokens then gives a wrong result, as it would on a sequence shard.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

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
_OTHER = [9, 4, 13, 7, 12]  # The token ids of a second test document, which is packed or batched with `DOCUMENT`.
_UNDERSTOOD_TENSORS = ("s_aux", "position_ids", "cache_position")
_recorded: ContextVar[dict[nn.Module, AttentionSite] | None] = ContextVar("recorded", default=None)


class _Inexact(Exception):
    """Raised when our attention and SSM functions would not reproduce the unmodified model's results.

    The message is a clause, such as "it attends within fixed chunks". The user sees it after the word "because".
    """


def probe_mixing(traits: Traits, config: PreTrainedConfig, trust_remote_code: bool, expected: Tensor) -> Traits:
    """Return `traits` with the results of probing the model's attention and SSM layers filled in.

    The results describe each attention, scan and convolution call that a layer makes. They also say whether sequence
    packing and context parallelism reproduce the unmodified model's hidden states.

    expected: [tokens, hidden_size], the unmodified model's final hidden states for the test input `DOCUMENT`.
    """
    AttentionInterface.register(_PROBE, _probe_attention)
    AttentionMaskInterface.register(_PROBE, _probe_mask)
    try:
        probe = ProbeModel(config, trust_remote_code, _PROBE, traits.zero_inputs)
        attention, recurrent = _find_sites(probe)
        if not attention and not recurrent:
            raise _Inexact("its layers mix tokens by code of their own")
        if not traits.cannot_run_apart:
            probe.skip_repeated_layers(traits.flow)
        cannot_split = _obstacle_to_splitting(probe, expected)
    except Exception as error:  # After any failure, fall back on the model's stock code, which is known to work.
        reason = str(error) if isinstance(error, _Inexact) else "it cannot take another attention function"
        return replace(traits, cannot_pack=reason, cannot_split=reason)
    layers = [
        LayerTraits(
            attention=tuple(site for name, site in attention.items() if is_within(name, [layer])),
            recurrent=tuple(site for name, sites in recurrent.items() if is_within(name, [layer]) for site in sites),
        )
        for layer in (f"{probe.prefix}.{index}" for index in range(len(traits.layers)))
    ]
    return replace(traits, layers=tuple(layers), cannot_split=cannot_split, attention=attention, recurrent=recurrent)


def obstacle_to_padding(stock: ProbeModel, expected: Tensor) -> str | None:
    """Return the reason why documents cannot be batched as right-padded rows, or None if they can."""
    if rotary_follows_length(stock.model.config):
        return "it scales its positions by each document's length"
    width = len(_OTHER + DOCUMENT)
    try:
        padded = stock.hidden([_OTHER + DOCUMENT, DOCUMENT + [0] * len(_OTHER)])[width : width + len(DOCUMENT)]
        return None if agree(padded, expected) else "its result depends on the rest of a batch"
    except Exception:
        return "it cannot take a batch of documents"


def _obstacle_to_splitting(probe: ProbeModel, expected: Tensor) -> str | None:
    """Return the reason why context parallelism would give wrong results, or None if it works.

    Raise `_Inexact` if packing documents gives wrong results even without context parallelism.
    """
    if agree(_run_packed(probe, [_OTHER, DOCUMENT], is_shuffled=True), expected):
        return None
    if agree(_run_packed(probe, [_OTHER, DOCUMENT]), expected):
        return "some of its layers need a sequence's tokens side by side"
    if agree(_run_packed(probe, [DOCUMENT]), expected):
        raise _Inexact("its tokens meet, or get their positions, in code of its own")
    raise _Inexact("its attention is more than a softmax over earlier tokens")


def _run_packed(
    probe: ProbeModel,
    documents: list[list[int]],
    is_shuffled: bool = False,
    note: Callable[[RecurrentSite], None] | None = None,
) -> Tensor:
    """Pack documents into one row, and run the model on it with our attention and SSM functions.

    Returns the last document's final hidden states, [tokens, hidden_size]. If `is_shuffled`, the model receives the
    tokens in a random order. `note` is a callback that receives a description of each SSM scan or convolution call.
    If `note` is given, the run serves only to record those calls, and the returned values are meaningless.
    """
    lengths = [len(document) for document in documents]
    tokens = [(number, position) for number, length in enumerate(lengths) for position in range(length)]
    if is_shuffled:
        random.Random(0).shuffle(tokens)
    # The tokens may be shuffled. Indexing by `undo` restores document order, and indexing by `order` reshuffles them.
    undo = torch.tensor(sorted(range(len(tokens)), key=tokens.__getitem__))
    order = undo.argsort()
    in_order = RingAttention(contiguous_shards(lengths, 1), ContextGroup(), TiledKernel(64))
    shard = [TokenRange(number, position, position + 1, row, RUN) for row, (number, position) in enumerate(tokens)]
    recurrence = Recurrence(TokenStream(lengths, [shard], ContextGroup(), torch.device("cpu")))

    results: dict[RecurrentSite, Tensor] = {}

    def attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
        return in_order(q[undo], k[undo], v[undo], *others)[order]

    def recurrent(site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        if not note:
            return recurrence(site, inputs)
        # This run only records which scans and convolutions the model calls, so their outputs need not be correct. To
        # save time, calls with the same operation and shapes reuse the first call's output.
        note(site)
        if site not in results:
            results[site] = recurrence(site, inputs)
        return results[site].clone()

    ids = [documents[number][position] for number, position in tokens]
    positions = [position for _, position in tokens]
    # All documents but the last get NaN embeddings, so that any leak from them makes the last document's states NaN.
    is_earlier = torch.tensor([[[number < len(documents) - 1] for number, _ in tokens]])
    embeddings = probe.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, args, output: _poisoned(output, is_earlier)):
        hidden = probe.hidden(ids, token_mixer=TokenMixer(attention, recurrent), position_ids=torch.tensor([positions]))
    return hidden[undo][-lengths[-1] :]


def _poisoned(embedded: Tensor, where: Tensor) -> Tensor:
    return embedded.masked_fill(where, torch.nan) if embedded.shape[:-1] == where.shape[:-1] else embedded


def _find_sites(probe: ProbeModel) -> tuple[dict[str, AttentionSite], dict[str, tuple[RecurrentSite, ...]]]:
    """Return the model's attention calls, and its scan and convolution calls, keyed by the calling module's name."""
    attention: dict[nn.Module, AttentionSite] = {}
    recurrent: dict[str, tuple[RecurrentSite, ...]] = {}
    callers: list[str] = []

    def leave(*_: Any) -> None:
        callers.pop()

    def note(site: RecurrentSite) -> None:
        recurrent[callers[-1]] = (*recurrent.get(callers[-1], ()), site)

    with ExitStack() as undo:
        if probe.recurrent_sources:
            for name, module in probe.model.named_modules():
                undo.enter_context(module.register_forward_pre_hook(lambda *_, name=name: callers.append(name)))
                undo.enter_context(module.register_forward_hook(leave))
        undo.callback(_recorded.reset, _recorded.set(attention))
        undo.callback(probe.model.eval)
        probe.model.train()  # Models pass the dropout rate to attention only in training mode.
        _run_packed(probe, [SHORT], note=note)
    return {name: attention[module] for name, module in probe.model.named_modules() if module in attention}, recurrent


def _probe_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute attention with shardfit's `attention_forward`, in place of the probed model's own attention function.

    During the forward pass that `_find_sites` runs, also record this call's head counts, head size and options.

    query, key, value: [1, heads, tokens, head_dim].
    """
    sites = _recorded.get()
    if sites is not None:
        extras = [name for name in options if isinstance(options[name], Tensor) and name not in _UNDERSTOOD_TENSORS]
        if extras or attention_mask is None or attention_mask.numel() != 1 or query.shape[2] != key.shape[2]:
            raise _Inexact(f"its attention takes {extras[0] if extras else 'a mask of its own making'}")
        window = int(attention_mask) or None
        setattr(module, WINDOW_ATTRIBUTE, window)
        sites[module] = AttentionSite(
            heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_dim=padded_head_dim(query, value),
            window=window,
            softcap=bool(options.get("softcap")),
            dropout=bool(options.get("dropout")),
        )
    return attention_forward(module, query, key, value, None, **options)


def _probe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    """Stand in for transformers' function that builds the attention mask, and return a one-element tensor instead.

    The tensor holds the sliding window's size, or 0 if there is no window. The model passes it on as `attention_mask`,
    which is how `_probe_attention` learns each layer's window.
    """
    window = _window(mask_function, local_size) if _recorded.get() is not None and local_size else 0
    return torch.full((1, 1, 1, 1), float(window))


def _window(mask_function: Callable[..., Tensor], size: int) -> int:
    """Return `size` if `mask_function` describes a sliding window of that size, or 0 if it is a plain causal mask.

    The query at position `size` tells the masks apart. With a causal mask it attends to positions 0 and 1, and with a
    sliding window to 1 but not 0. With chunked attention it attends to neither, and `_Inexact` is raised.
    """
    try:
        sees_first, sees_second = (bool(mask_function(*map(torch.tensor, (0, 0, size, key)))) for key in (0, 1))
    except IndexError:
        # A multimodal model's mask function checked whether the token at position `size` is an image token, and that
        # position is past the end of the test input. Only sliding-window masks make this check, so return the window.
        return size
    if not sees_second:
        raise _Inexact("it attends within fixed chunks")
    # A sliding window of `size` tokens would hide position 0 from the query at position `size`. If position 0 is
    # visible, training uses no window, so return 0. This happens in models that apply their window only in generation.
    return 0 if sees_first else size
