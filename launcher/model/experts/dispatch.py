"""Expert parallelism: an all-to-all sends tokens to the ranks that own their experts, and another returns the results.

A token is sent once to each rank that owns any of its experts, together with its expert ids and router weights. That
rank runs the token through each chosen expert that it owns, and sends back the weighted sum of the outputs. With top-8
routing, this sends about 5.3 copies of each token if there are 8 ranks, and 2 copies if there are 2 ranks. Sending one
copy per expert would always take 8.

An all-to-all needs its split sizes on the host, so the ranks first exchange their token counts, which is a host-device
sync. Uneven routing may give a rank more token-expert pairs than the planner has reserved memory for. The tokens are
then sent in several rounds. All rounds but the last use activation checkpointing, so no rank ever holds more than one
round's activations.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from launcher.hardware.transfers import to_device
from launcher.kernels.grouped import Grouping
from launcher.model.experts.fanout import Fanout, sort_small
from launcher.model.experts.matmuls import run_experts
from launcher.model.experts.sites import Experts
from launcher.parallel.expert_group import IMBALANCE


@dataclass(frozen=True)
class _Round:
    """One round of dispatch: the tokens that the ranks send to the experts' owners in a single all-to-all."""

    # The indices of this rank's tokens that are sent in this round, or None if the round sends all of them.
    token_indices: Tensor | None
    # A bool tensor of shape [ranks, tokens in the round]: whether each of this rank's tokens is sent to each rank.
    goes_to: Tensor
    # A CPU tensor of shape [sending rank, receiving rank, local experts]: the number of tokens that each expert
    # receives from each rank.
    rows: Tensor
    # A CPU tensor of shape [sending rank, receiving rank]: the number of tokens sent between each pair of ranks.
    tokens: Tensor


def run_on_owners(experts: Experts, tokens: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, int]:
    """Send the tokens to the ranks that own their experts, run the experts there, and collect the results.

    tokens: [tokens, hidden_size]. ids, weights: [tokens, top_k], the router's chosen experts and their weights.
    Returns each token's weighted sum of its experts' outputs, and the number of token-expert pairs that this rank
    computed.
    """
    whole = _count_round(experts, ids, None)
    max_rows = IMBALANCE * int(whole.rows.sum((1, 2)).max())
    rounds = _split_to_fit(experts, ids, whole, max_rows)
    outputs = []
    for round_ in rounds:
        run = partial(_run_round, experts, round_, ids)
        is_kept = round_ is rounds[-1] or not torch.is_grad_enabled()
        outputs.append(run(tokens, weights) if is_kept else checkpoint(run, tokens, weights, use_reentrant=False))
    computed = int(whole.rows[:, experts.group.rank].sum())
    if len(rounds) == 1:
        return outputs[0], computed
    token_indices = torch.cat([round_.token_indices for round_ in rounds if round_.token_indices is not None])
    return torch.cat(outputs).index_select(0, token_indices.argsort()), computed


def _count_round(experts: Experts, ids: Tensor, token_indices: Tensor | None) -> _Round:
    """Tell the other ranks how many tokens this rank will send to each rank and each expert, and learn their counts.

    Only the tokens at `token_indices` are counted, or all tokens if it is None. This is a host-device sync.
    """
    ranks = experts.group.size
    if token_indices is not None:
        ids = ids[token_indices]
    goes_to = (ids // experts.local_count == torch.arange(ranks, device=ids.device)[:, None, None]).any(2)
    rows, tokens = experts.group.exchange_counts(count_rows(ids, experts.count), goes_to)
    return _Round(token_indices, goes_to, rows.view(ranks, ranks, -1), tokens)


def count_rows(ids: Tensor, experts: int) -> Tensor:
    """Count how often each expert appears in `ids`. Unlike `bincount`, this needs no host-device sync.

    The result has shape [experts].
    """
    return ids.new_zeros(experts).index_add_(0, ids.flatten(), torch.ones_like(ids.flatten()))


def _split_to_fit(experts: Experts, ids: Tensor, round_: _Round, max_rows: float) -> list[_Round]:
    """Split one round of token dispatch into smaller rounds, so that no rank receives more than `max_rows` in any.

    A row is a token-expert pair. A round in which each rank sends only one token is not split further. Every rank knows
    all ranks' counts, so every rank makes the same splits and issues the same collectives.
    """
    parts = math.ceil(int(round_.rows.sum((0, 2)).max()) / max_rows)
    max_tokens = int(round_.rows.sum((1, 2)).max()) // ids.shape[1]
    parts = min(parts, max_tokens)
    if parts <= 1:
        return [round_]
    indices = torch.arange(len(ids), device=ids.device) if round_.token_indices is None else round_.token_indices
    smaller = [_count_round(experts, ids, indices[part::parts]) for part in range(parts)]
    return [small for part in smaller for small in _split_to_fit(experts, ids, part, max_rows)]


def _run_round(experts: Experts, round_: _Round, ids: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
    """Send one round's tokens to their experts' ranks, run this rank's experts, and send the results back.

    Returns each token's weighted sum of its experts' outputs, with shape [tokens in the round, hidden_size].
    """
    group = experts.group
    top_k = ids.shape[1]
    if round_.token_indices is not None:
        tokens, ids, weights = (tensor.index_select(0, round_.token_indices) for tensor in (tokens, ids, weights))
    sent = round_.tokens[group.rank].tolist()
    received = round_.tokens[:, group.rank].tolist()

    # Dispatch: copy each token once for every rank that it goes to. The copies are sorted by destination rank.
    to_owners = Fanout.of(torch.nonzero_static(round_.goes_to, size=sum(sent))[:, 1], len(tokens))
    # To need only one all-to-all, each token is concatenated with its router weights and its expert ids, giving
    # [copies, hidden_size + 2 × top_k]. The integer ids are reinterpreted, bit for bit, as the token's dtype.
    integer = torch.int32 if tokens.itemsize == 4 else torch.int16
    parts = [tokens, weights.to(tokens.dtype), ids.to(integer).view(tokens.dtype)]
    arrived = group.all_to_all_with_grad(to_owners.copy(torch.cat(parts, 1)), sent, received)
    arrived, arrived_weights, arrived_ids = arrived.split([part.shape[1] for part in parts], 1)

    # Run this rank's experts. Their input has one row per (received token, chosen expert) pair, sorted by expert. The
    # next line renumbers the experts so that this rank's experts come first. The pairs whose expert is on another rank
    # then sort last, and are dropped.
    local_ids = (arrived_ids.detach().view(integer).long().flatten() - group.rank * experts.local_count) % experts.count
    ends = round_.rows[:, group.rank].sum(0).cumsum(0, dtype=torch.int32)
    sorted_ids, order = (tensor[: int(ends[-1])] for tensor in sort_small(local_ids, experts.count))
    grouping = Grouping(sorted_ids, to_device(ends, tokens.device))
    grouping.bounds = [0, *ends.tolist()]
    to_experts = Fanout.of(order // top_k, len(arrived))
    row_weights = arrived_weights.reshape(-1, 1).index_select(0, order)
    rows = to_experts.copy(arrived)
    del arrived, arrived_weights, arrived_ids
    sums = to_experts.sum(run_experts(experts, rows, row_weights, grouping))

    # `sums` holds each received token's weighted sum over this rank's experts. Send each sum back to the rank that the
    # token came from. That rank adds up the token's sums from all ranks.
    return to_owners.sum(group.all_to_all_with_grad(sums, received, sent))
