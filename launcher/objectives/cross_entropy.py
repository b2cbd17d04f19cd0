"""Cross-entropy summed over targets, a chunk of logits at a time, so that tokens × vocabulary never exists."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.model.logits import LogitRule


def chunk_rows(tokens: int, hidden_size: int, vocabulary: int, trains_head_on_gpu: bool) -> int:
    """Size a chunk of logits: about four times the hidden states, but with rows enough for efficient products.

    Each chunk rewrites the whole gradient of a trained head, which on a GPU takes longer than a small chunk's products.
    """
    return min(max(4 * tokens * hidden_size // vocabulary, 1024 if trains_head_on_gpu else 128), 4096)


def summed_loss(hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int) -> Tensor:
    """Sum the cross-entropy of `hidden`, a row per target. With none it is zero, and still has gradients."""
    is_fp32 = hidden.dtype == torch.float32 and not torch.is_autocast_enabled(hidden.device.type)
    # PyTorch's own chunked loss has no cap, and returns its sum in the inputs' type: too coarse in 16 bits.
    # With a trained head it also holds a second copy of that gradient until the pass ends.
    is_plain = is_fp32 and rule == LogitRule() and not head.weight.requires_grad
    if hasattr(nn, "LinearCrossEntropyOptions") and is_plain and len(targets):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=min(rows, len(targets)), chunking_method=None)
        return functional.linear_cross_entropy(
            hidden, head.weight, targets, linear_bias=head.bias, reduction="sum", options=options
        )
    return chunked_loss(hidden, head, targets, rule, rows)


def chunked_loss(hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int) -> Tensor:
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(*inputs, targets, rule, rows, torch.is_grad_enabled())


def in_compute_type(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor, Tensor | None]:
    """Cast the hidden states, and the head's weight and bias, as autocast would for their product."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    return hidden.to(dtype), head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)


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
        training: bool,
    ) -> Tensor:
        wants = [training and needed for needed in ctx.needs_input_grad[:3]]
        hidden_grad = torch.empty_like(hidden) if wants[0] else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if wants[1] else None
        bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if wants[2] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            logits = rule.apply(functional.linear(hidden[chunk], weight, bias).float())
            losses, logit_grads = losses_and_gradient(logits, targets[chunk, None], rule)
            total += losses.sum()
            if bias_grad is not None:
                bias_grad += logit_grads.sum(0)
            logit_grads = logit_grads.to(hidden.dtype)
            del logits
            if hidden_grad is not None:
                torch.mm(logit_grads, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                accumulate_product(weight_grad, logit_grads.T, hidden[chunk])
            del logit_grads
        ctx.gradients = [hidden_grad, weight_grad, bias_grad]
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if not factor.is_cpu:  # On a GPU, a factor of no dimensions would first be rounded to a gradient's 16 bits.
            factor = factor.reshape(1)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None, None


def losses_and_gradient(logits: Tensor, targets: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor]:
    """Give each row's loss, and overwrite `logits` with the gradient by the head's output."""
    slope = (logits / rule.cap).square_().neg_().add_(1) if rule.cap else None
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    logits.div_(sums).scatter_add_(1, targets, torch.full_like(sums, -1))
    if slope is not None:
        logits *= slope
    if rule.scale != 1:
        logits *= rule.scale
    return (sums.log() - chosen)[:, 0], logits


def accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif not total.is_cpu:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # The CPU has no such product. In bands, the 16-bit one is never a second matrix of the head's size.
        for band, rows in zip(total.chunk(16), left.chunk(16), strict=True):
            band += rows @ right
