"""Expert parallelism: taking tokens to the ranks that own their experts, and the results back.

A token goes once to each rank that owns any of its experts, with its router's choices. That rank copies it for each of
its own experts among those, and sends back their weighted sum. With 8 experts a token on 8 ranks, that is 5.3 rows on
the wire where one for each expert would be 8; on 2 ranks it is 2.

The sizes of an all-to-all are the host's, so the ranks first exchange their counts, and the host waits for those. If a
rank would get more rows than the plan has room for, the tokens go in several rounds. All but the last round are
checkpointed, so that no rank ever holds more than one round's activations.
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
from launcher.model.experts.products import run_experts
from launcher.model.experts.sites import Experts
from launcher.parallel.expert_group import IMBALANCE


@dataclass(frozen=True)
class _Round:
    """Some of each rank's tokens, which travel together."""

    # This rank's: [tokens in the round], or None for all.
    places: Tensor | None
    # [owners, tokens in the round]: whether each token goes to each rank.
    goes_to: Tensor
    # On the host. rows: [senders, owners, experts of an owner]; tokens: [senders, owners].
    rows: Tensor
    tokens: Tensor


def run_on_owners(experts: Experts, tokens: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, int]:
    """Return each token's weighted sum of its experts' outputs, and how many rows this rank computed.

    tokens: [tokens, hidden_size]; ids, weights: [tokens, top_k].
    """
    whole = _count(experts, ids, None)
    most_rows = IMBALANCE * int(whole.rows.sum((1, 2)).max())
    rounds = _within_limit(experts, ids, whole, most_rows)
    outputs = []
    for one in rounds:
        run = partial(_run_round, experts, one, ids)
        is_kept = one is rounds[-1] or not torch.is_grad_enabled()
        outputs.append(run(tokens, weights) if is_kept else checkpoint(run, tokens, weights, use_reentrant=False))
    computed = int(whole.rows[:, experts.group.rank].sum())
    if len(rounds) == 1:
        return outputs[0], computed
    places = torch.cat([one.places for one in rounds if one.places is not None])
    return torch.cat(outputs).index_select(0, places.argsort()), computed


def _count(experts: Experts, ids: Tensor, places: Tensor | None) -> _Round:
    """Learn how many rows and tokens each rank has for each other. This waits for the device."""
    owners, ids = experts.group.size, ids if places is None else ids[places]
    goes_to = (ids // experts.own_count == torch.arange(owners, device=ids.device)[:, None, None]).any(2)
    rows, tokens = experts.group.exchange_counts(count_rows(ids, experts.count), goes_to)
    return _Round(places, goes_to, rows.view(owners, owners, -1), tokens)


def count_rows(ids: Tensor, experts: int) -> Tensor:
    """Count how often each expert was chosen. `bincount` would wait for the device."""
    return ids.new_zeros(experts).index_add_(0, ids.flatten(), torch.ones_like(ids.flatten()))


def _within_limit(experts: Experts, ids: Tensor, one: _Round, most_rows: float) -> list[_Round]:
    """Split a round until no rank gets more than `most_rows`, or each sends one token. All ranks split alike."""
    parts = math.ceil(int(one.rows.sum((0, 2)).max()) / most_rows)
    most_tokens = int(one.rows.sum((1, 2)).max()) // ids.shape[1]
    if (parts := min(parts, most_tokens)) <= 1:
        return [one]
    places = torch.arange(len(ids), device=ids.device) if one.places is None else one.places
    smaller = [_count(experts, ids, places[part::parts]) for part in range(parts)]
    return [small for part in smaller for small in _within_limit(experts, ids, part, most_rows)]


def _run_round(experts: Experts, one: _Round, ids: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
    group, top_k = experts.group, ids.shape[1]
    if one.places is not None:
        tokens, ids, weights = (tensor.index_select(0, one.places) for tensor in (tokens, ids, weights))
    sent, received = one.tokens[group.rank].tolist(), one.tokens[:, group.rank].tolist()

    # On the sender: a copy of each token for each of its owners, by owner.
    to_owners = Fanout.of(torch.nonzero_static(one.goes_to, size=sum(sent))[:, 1], len(tokens))
    # Its router's choices travel in the same row, the experts' numbers as the bits of floats of the token's size.
    integer = torch.int32 if tokens.itemsize == 4 else torch.int16
    parts = [tokens, weights.to(tokens.dtype), ids.to(integer).view(tokens.dtype)]
    arrived = group.all_to_all_with_grad(to_owners.copy(torch.cat(parts, 1)), sent, received)
    arrived, arrived_weights, arrived_ids = arrived.split([part.shape[1] for part in parts], 1)

    # On the owner: a row for each choice of one of its experts, by expert. The other choices sort to the end.
    own_ids = (arrived_ids.detach().view(integer).long().flatten() - group.rank * experts.own_count) % experts.count
    ends = one.rows[:, group.rank].sum(0).cumsum(0, dtype=torch.int32)
    sorted_ids, order = (tensor[: int(ends[-1])] for tensor in sort_small(own_ids, experts.count))
    grouping = Grouping(sorted_ids, to_device(ends, tokens.device))
    grouping.bounds = [0, *ends.tolist()]
    to_experts = Fanout.of(order // top_k, len(arrived))
    own_weights = arrived_weights.reshape(-1, 1).index_select(0, order)
    rows = to_experts.copy(arrived)
    del arrived, arrived_weights, arrived_ids
    sums = to_experts.sum(run_experts(experts, rows, own_weights, grouping))

    return to_owners.sum(group.all_to_all_with_grad(sums, received, sent))
