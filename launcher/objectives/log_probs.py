"""Each target's log-probability, a chunk of logits at a time, for losses that weigh their targets unequally."""

from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.logits import LogitRule
from launcher.objectives.head import Head, in_compute_type


def target_log_probs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int, is_fused: bool = False
) -> Tensor:
    """Give a log-probability for each row of `hidden`. With no rows, the result still has gradients."""
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LogProbs.apply(*inputs, targets, rule, rows, is_fused, torch.is_grad_enabled())


class _LogProbs(torch.autograd.Function):
    """A row's gradient by its hidden state only has to be scaled, so a frozen head's logits are made once.

    A trained head's gradient mixes the rows by their weights, so its logits are made again once those are known.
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
        trains_head = any(ctx.needs_input_grad[1:3])
        ctx.slopes = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] and not trains_head else None
        ctx.rule, ctx.rows, ctx.is_fused = rule, rows, is_fused
        head = Head(weight, bias, rule, is_fused)
        if trains_head:
            ctx.save_for_backward(hidden, weight, bias, targets)
        log_probs = hidden.new_empty(len(targets), dtype=torch.float32)
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            losses, logit_grads = head.losses_and_gradient(hidden[chunk], targets[chunk])
            log_probs[chunk] = -losses
            if ctx.slopes is not None:
                head.write_hidden_gradient(ctx.slopes[chunk], logit_grads)
            del logit_grads
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors, unused = -grad, (None,) * 5
        if ctx.slopes is not None:
            slopes, ctx.slopes = ctx.slopes, None
            return slopes.mul_(factors[:, None]), None, None, *unused
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.rule, ctx.is_fused)
        hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(targets), ctx.rows):
                chunk = slice(start, start + ctx.rows)
                logit_grads = head.losses_and_gradient(hidden[chunk], targets[chunk], factors[chunk])[1]
                if bias_grad is not None:
                    bias_grad += logit_grads.sum(0, dtype=torch.float32)
                head.write_hidden_gradient(hidden_grad[chunk], logit_grads)
                head.add_weight_gradient(weight_grad, logit_grads, hidden[chunk])
                del logit_grads
        return hidden_grad, weight_grad, bias_grad, *unused
