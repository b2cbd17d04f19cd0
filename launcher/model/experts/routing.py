"""Our replacement for the forward pass of a model's fused experts.

The model's router still chooses `top_k` experts and their weights for each token. We copy each token into one row per
choice, sort the rows by expert, run every projection as one grouped matmul, and sum each token's weighted rows. No
token is dropped. Under expert parallelism, `dispatch.py` puts all-to-alls around these steps.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from launcher.hardware.devices import compute_dtype
from launcher.kernels.grouped import Grouping
from launcher.model.experts.dispatch import run_on_owners
from launcher.model.experts.fanout import Fanout, sort_small
from launcher.model.experts.matmuls import run_experts
from launcher.model.experts.sites import ATTRIBUTE, Experts, find_experts, has_interface, takes_every_token
from launcher.model.forward.wrapping import replace_forward

IMPLEMENTATION = "shardfit"


def take_over_experts(model: PreTrainedModel) -> None:
    """Replace the forward pass of a transformers model's fused experts with our implementation, `routed`."""
    all_experts = find_experts(model)
    # Map each experts module to the mixture-of-experts block that contains it.
    blocks = {getattr(block, "experts", None): block for block in model.modules()} if all_experts else {}
    for experts in all_experts:
        module = experts.module
        setattr(module, ATTRIBUTE, experts)
        if not has_interface(module):
            replace_forward(module, partial(routed, module))
        if takes_every_token(module):
            replace_forward(blocks[module], partial(_with_scaled_inputs, blocks[module]))
    if any(has_interface(experts.module) for experts in all_experts):
        ExpertsInterface.register(IMPLEMENTATION, routed)
        model.set_experts_implementation(IMPLEMENTATION)


def routed(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Return each token's weighted sum of its experts' outputs. The experts compute in the run's precision.

    hidden_states and the result: [..., hidden_size]. top_k_index, top_k_weights: [..., top_k].
    """
    experts = getattr(module, ATTRIBUTE)
    dtype = compute_dtype(hidden_states)
    tokens = hidden_states.flatten(0, -2).to(dtype)
    ids, weights = (choices.flatten(0, -2) for choices in (top_k_index.long(), top_k_weights))
    # Turn autocast off, because it would widen some activations to fp32. The code below sets its own dtypes.
    with torch.autocast(tokens.device.type, enabled=False):
        if experts.group.size == 1:
            summed = _run_locally(experts, tokens, ids, weights)
            computed = ids.numel()
        else:
            summed, computed = run_on_owners(experts, tokens, ids, weights)
    if experts.observe:
        experts.observe(ids, computed)
    return summed.view(hidden_states.shape).to(hidden_states.dtype)


def _run_locally(experts: Experts, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Run the experts without expert parallelism. tokens: [tokens, hidden_size]; ids, weights: [tokens, top_k]."""
    top_k = ids.shape[1]
    device = tokens.device
    sorted_ids, order = sort_small(ids.flatten(), experts.count)
    ends = torch.searchsorted(sorted_ids, torch.arange(experts.count, device=device), right=True, out_int32=True)
    row_indices = torch.arange(len(order), device=device)
    # Each token is copied into `top_k` rows, one per chosen expert, and `order` sorts those rows by expert. To sum a
    # token's outputs afterwards, we need the positions of its rows after the sort (`rows_by_token`). The inverse
    # permutation of `order` lists those positions token by token, so no second sort is needed.
    fanout = Fanout(
        tokens=order // top_k,
        rows_by_token=torch.empty_like(order).scatter_(0, order, row_indices),
        offsets=row_indices[::top_k].contiguous(),
    )
    sorted_weights = weights.reshape(-1, 1).index_select(0, order).to(tokens.dtype)
    return fanout.sum(run_experts(experts, fanout.copy(tokens), sorted_weights, Grouping(sorted_ids, ends)))


def _with_scaled_inputs(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Run Llama 4's kind of mixture-of-experts block, whose router scales the experts' inputs and not their outputs.

    The stock block sends every token to every expert, and multiplies the token by zero for the experts that were not
    chosen. We send a token only to its top-k experts.
    """
    tokens = hidden_states.flatten(0, -2)
    scores, logits = block.router(tokens)
    scales, chosen = scores.topk(block.top_k)
    scaled = (tokens[:, None] * scales[..., None]).flatten(0, 1)
    rows = block.experts(scaled, chosen.view(-1, 1), torch.ones_like(scales).view(-1, 1))
    return block.shared_expert(tokens) + rows.view(len(tokens), block.top_k, -1).sum(1), logits
