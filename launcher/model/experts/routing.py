"""Taking each token to the experts that its router chose, on whichever rank they are, and the results back."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ExpertsInterface

from launcher.hardware.transfers import to_device
from launcher.model.experts.products import Grouping, run_experts
from launcher.model.experts.sites import ATTRIBUTE, Experts, find_experts, has_interface, takes_every_token
from launcher.model.forwards import replace_forward
from launcher.parallel.expert_group import IMBALANCE

IMPLEMENTATION = "shardfit"


def take_over_experts(model: Any) -> None:
    """Have a stock model run its fused experts through `routed`."""
    found = find_experts(model)
    blocks = {getattr(block, "experts", None): block for block in model.modules()} if found else {}
    for experts in found:
        setattr(module := experts.module, ATTRIBUTE, experts)
        if not has_interface(module):
            replace_forward(module, partial(routed, module))
        if takes_every_token(module):
            replace_forward(blocks[module], partial(_with_scaled_inputs, blocks[module]))
    if any(has_interface(experts.module) for experts in found):
        ExpertsInterface.register(IMPLEMENTATION, routed)
        model.set_experts_implementation(IMPLEMENTATION)


def routed(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Give each token the weighted sum of its experts' outputs. They compute in the run's precision."""
    experts, device = getattr(module, ATTRIBUTE), hidden_states.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden_states.dtype
    tokens, chosen = hidden_states.flatten(0, -2).to(dtype), top_k_index.shape[-1]
    ids, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts.count, device=device), right=True, out_int32=True)
    if experts.group.size == 1:
        # Unlike `index_select`, an embedding sums a token's gradients in a fixed order on a GPU.
        rows = run_experts(experts, functional.embedding(order // chosen, tokens), Grouping(ids, ends))
        computed = len(ids)
    else:
        rows, order, computed = _on_their_owners(experts, tokens, order, ends)
    if experts.observe:
        experts.observe(ends, computed)
    rows = rows.index_select(0, order.argsort()).view(len(tokens), chosen, -1)
    summed = torch.bmm(top_k_weights.reshape(len(tokens), 1, chosen).to(dtype), rows)
    return summed.view(hidden_states.shape).to(hidden_states.dtype)


def _on_their_owners(experts: Experts, tokens: Tensor, order: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the experts' rows, their places among this rank's choices, and how many rows this rank computed.

    If some rank would get more than was planned for, the tokens go in several rounds. All but the last are
    checkpointed, so that no rank ever holds more than one round's.
    """
    group, chosen = experts.group, len(order) // len(tokens)
    everyones = group.everyones_ends(ends)
    loads = _counts(everyones, group.size).sum((0, 2))
    rounds = math.ceil(int(loads.max()) / (IMBALANCE * int(everyones.max())))
    computed, outputs, places = 0, [], [order[number::rounds] for number in range(rounds)]
    for number, place in enumerate(places):
        counts = _counts((everyones - number + rounds - 1) // rounds, group.size)
        computed += int(counts[:, group.rank].sum())
        run = partial(_round, experts, counts, place // chosen)
        is_kept = number == rounds - 1 or not torch.is_grad_enabled()
        outputs.append(run(tokens) if is_kept else checkpoint(run, tokens, use_reentrant=False))
    return torch.cat(outputs) if rounds > 1 else outputs[0], torch.cat(places), computed


def _counts(ends: Tensor, ranks: int) -> Tensor:
    """Count the rows by their sender, their owner, and their expert among the owner's."""
    return functional.pad(ends.long(), (1, 0)).diff().view(len(ends), ranks, -1)


def _round(experts: Experts, counts: Tensor, sources: Tensor, tokens: Tensor) -> Tensor:
    group, arriving = experts.group, counts[:, experts.group.rank]
    sent, received = counts[group.rank].sum(1).tolist(), arriving.sum(1).tolist()
    sizes = to_device(arriving.contiguous(), tokens.device)
    by_sender = torch.arange(experts.own_count, device=tokens.device).repeat(len(sizes))
    ids, order = by_sender.repeat_interleave(sizes.flatten(), output_size=sum(received)).sort(stable=True)
    grouping = Grouping(ids, sizes.sum(0).cumsum(0, dtype=torch.int32))
    grouping.bounds = [0, *arriving.sum(0).cumsum(0).tolist()]
    rows = group.trade(functional.embedding(sources, tokens), sent, received).index_select(0, order)
    rows = run_experts(experts, rows, grouping).index_select(0, order.argsort())
    return group.trade(rows, received, sent)


def _with_scaled_inputs(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Run a block whose router scales each expert's input, and spare the experts the tokens that it scales by zero."""
    tokens = hidden_states.flatten(0, -2)
    scores, logits = block.router(tokens)
    scales, chosen = scores.topk(block.top_k)
    scaled = (tokens[:, None] * scales[..., None]).flatten(0, 1)
    rows = block.experts(scaled, chosen.view(-1, 1), torch.ones_like(scales).view(-1, 1))
    return block.shared_expert(tokens) + rows.view(len(tokens), block.top_k, -1).sum(1), logits
