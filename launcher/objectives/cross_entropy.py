"""Cross-entropy summed over targets, a chunk of logits at a time, so that tokens × vocabulary never exists."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.model.forward.logits import LogitRule
from launcher.objectives.head import Head, in_compute_type


def chunk_rows(tokens: int, hidden_size: int, vocabulary: int, trains_head_on_gpu: bool) -> int:
    """Size a chunk of logits: about four times the hidden states, but with rows enough for efficient products.

    Each chunk rewrites the whole gradient of a trained head, which on a GPU takes longer than a small chunk's products.
    """
    return min(max(4 * tokens * hidden_size // vocabulary, 1024 if trains_head_on_gpu else 128), 4096)


def summed_loss(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int, is_fused: bool = False
) -> Tensor:
    """Sum the cross-entropy of `hidden`, a row per target. With none it is zero, and still has gradients."""
    is_fp32 = hidden.dtype == torch.float32 and not torch.is_autocast_enabled(hidden.device.type)
    # PyTorch's own chunked loss has no cap, and returns its sum in the inputs' type: too coarse in 16 bits.
    # With a trained head it also holds a second copy of that gradient until the pass ends.
    is_plain = is_fp32 and rule == LogitRule() and not head.weight.requires_grad and not is_fused
    if hasattr(nn, "LinearCrossEntropyOptions") and is_plain and len(targets):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=min(rows, len(targets)), chunking_method=None)
        return functional.linear_cross_entropy(
            hidden, head.weight, targets, linear_bias=head.bias, reduction="sum", options=options
        )
    return chunked_loss(hidden, head, targets, rule, rows, is_fused)


def chunked_loss(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int, is_fused: bool
) -> Tensor:
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(*inputs, targets, rule, rows, is_fused, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """Works out the gradients while each chunk's logits are at hand; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        rows: int,
        is_fused: bool,
        training: bool,
    ) -> Tensor:
        head = Head(weight, bias, rule, is_fused)
        wants = [training and needed for needed in ctx.needs_input_grad[:3]]
        hidden_grad = torch.empty_like(hidden) if wants[0] else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if wants[1] else None
        bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if wants[2] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            losses, logit_grads = head.losses_and_gradient(hidden[chunk], targets[chunk])
            total += losses.sum()
            if bias_grad is not None:
                bias_grad += logit_grads.sum(0, dtype=torch.float32)
            if hidden_grad is not None:
                head.write_hidden_gradient(hidden_grad[chunk], logit_grads)
            if weight_grad is not None:
                head.add_weight_gradient(weight_grad, logit_grads, hidden[chunk])
            del logit_grads
        ctx.gradients = [hidden_grad, weight_grad, bias_grad]
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if not factor.is_cpu:  # On a GPU, a factor of no dimensions would first be rounded to a gradient's 16 bits.
            factor = factor.reshape(1)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 5
