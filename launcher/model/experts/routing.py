"""Taking each token to the experts that its router chose, on whichever rank they are, and the results back."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from launcher.hardware.devices import compute_dtype
from launcher.kernels.grouped import Grouping
from launcher.model.experts.dispatch import run_on_owners
from launcher.model.experts.fanout import Fanout, sort_small
from launcher.model.experts.products import run_experts
from launcher.model.experts.sites import ATTRIBUTE, Experts, find_experts, has_interface, takes_every_token
from launcher.model.forward.wrapping import replace_forward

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
    experts, dtype = getattr(module, ATTRIBUTE), compute_dtype(hidden_states)
    tokens = hidden_states.flatten(0, -2).to(dtype)
    ids, weights = (choices.flatten(0, -2) for choices in (top_k_index.long(), top_k_weights))
    # Everything below already has its type, and autocast would widen some activations to fp32.
    with torch.autocast(tokens.device.type, enabled=False):
        if experts.group.size == 1:
            summed, computed = _run_here(experts, tokens, ids, weights), ids.numel()
        else:
            summed, computed = run_on_owners(experts, tokens, ids, weights)
    if experts.observe:
        experts.observe(ids, computed)
    return summed.view(hidden_states.shape).to(hidden_states.dtype)


def _run_here(experts: Experts, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Run experts that are all on this rank. tokens: [tokens, hidden_size]; ids, weights: [tokens, top_k]."""
    top_k, device = ids.shape[1], tokens.device
    sorted_ids, order = sort_small(ids.flatten(), experts.count)
    ends = torch.searchsorted(sorted_ids, torch.arange(experts.count, device=device), right=True, out_int32=True)
    each = torch.arange(len(order), device=device)
    fanout = Fanout(order // top_k, torch.empty_like(order).scatter_(0, order, each), each[::top_k].contiguous())
    sorted_weights = weights.reshape(-1, 1).index_select(0, order).to(tokens.dtype)
    return fanout.sum(run_experts(experts, fanout.copy(tokens), sorted_weights, Grouping(sorted_ids, ends)))


def _with_scaled_inputs(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Run a block whose router scales each expert's input, and spare the experts the tokens that it scales by zero."""
    tokens = hidden_states.flatten(0, -2)
    scores, logits = block.router(tokens)
    scales, chosen = scores.topk(block.top_k)
    scaled = (tokens[:, None] * scales[..., None]).flatten(0, 1)
    rows = block.experts(scaled, chosen.view(-1, 1), torch.ones_like(scales).view(-1, 1))
    return block.shared_expert(tokens) + rows.view(len(tokens), block.top_k, -1).sum(1), logits
