"""Cross-entropy summed over the targets, without ever materializing the logits, [targets, vocabulary].

At long context the logits would be the largest tensor of a step. So the targets are processed in chunks. The loss is a
plain sum, so its gradient is known, up to a scalar, as soon as a chunk's logits exist. The forward pass therefore
computes the gradients of the hidden states and of the head right away, and frees the chunk's logits. The backward pass
only multiplies these gradients by the incoming scalar, and nothing is recomputed.

`log_probs.py` handles the losses in which each target's weight is known only in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.model.forward.logits import LogitRule
from launcher.objectives.head import Head, HeadGradients, chunks, in_compute_type


def chunk_rows(tokens: int, hidden_size: int, vocabulary: int, trains_head_on_gpu: bool) -> int:
    """Return the number of target tokens in a chunk, which is how many have their logits computed at a time.

    The number is chosen so that a chunk's logits have about four times as many elements as the hidden states of all
    `tokens`, and is clamped to between 128 and 4,096.

    If the output head is trained on a GPU, the minimum is raised to 1,024. Every chunk, however small, reads and writes
    the head's entire weight gradient, [vocabulary, hidden_size]. With smaller chunks, that memory traffic would take
    longer than the matmuls.
    """
    return min(max(4 * tokens * hidden_size // vocabulary, 1024 if trains_head_on_gpu else 128), 4096)


def summed_loss(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int, is_fused: bool = False
) -> Tensor:
    """Return the summed cross-entropy as an fp32 scalar, computing `rows` targets at a time.

    hidden: [targets, hidden_size]; targets: [targets], token ids. If there are no targets, the result is zero but is
    still attached to the autograd graph.
    """
    is_fp32 = hidden.dtype == torch.float32 and not torch.is_autocast_enabled(hidden.device.type)
    # PyTorch's `linear_cross_entropy` is used only if three conditions hold. The dtype must be fp32, because the
    # function returns its sum in the input dtype, and 16 bits are too imprecise. The logits must not be scaled or
    # soft-capped, which the function cannot do. The head must be frozen, because the function would hold a second copy
    # of a trained head's gradient.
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
    """Return the summed cross-entropy, computed by shardfit's own loop over chunks of target tokens.

    `summed_loss` calls this function for the cases that PyTorch's `linear_cross_entropy` does not handle well, such as
    16-bit dtypes, scaled or soft-capped logits, and an output head that is being trained.
    """
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(*inputs, targets, rule, rows, is_fused, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """The chunked cross-entropy, which computes its gradients in the forward pass, while each chunk's logits exist.

    The backward pass only multiplies the stored gradients by the incoming scalar gradient.
    """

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
        needs_hidden, needs_weight, needs_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        hidden_grad = torch.empty_like(hidden) if needs_hidden else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if needs_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if needs_bias else None
        gradients = HeadGradients(hidden_grad, weight_grad, bias_grad)
        total = hidden.new_zeros((), dtype=torch.float32)
        for chunk in chunks(len(targets), rows):
            losses, logit_grads = head.losses_and_gradient(hidden[chunk], targets[chunk])
            total += losses.sum()
            head.backpropagate(logit_grads, hidden, chunk, into=gradients)
            del logit_grads  # Free this chunk's logits before the next chunk's are allocated.
        ctx.gradients = gradients
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        # Make `factor` 1-dimensional. On a GPU, `mul_` would round a 0-dimensional factor to the gradient's 16-bit
        # dtype before multiplying.
        if not factor.is_cpu:
            factor = factor.reshape(1)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 5
