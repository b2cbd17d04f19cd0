"""Each target's log-probability, a chunk of logits at a time, for losses that weigh their targets unequally."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.model.logits import LogitRule
from launcher.objectives.cross_entropy import accumulate_product, in_compute_type, losses_and_gradient


def target_log_probs(hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int) -> Tensor:
    """Give a log-probability for each row of `hidden`. With no rows, the result still has gradients."""
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LogProbs.apply(*inputs, targets, rule, rows, torch.is_grad_enabled())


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
        training: bool,
    ) -> Tensor:
        trains_head = any(ctx.needs_input_grad[1:3])
        ctx.slopes = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] and not trains_head else None
        ctx.rule, ctx.rows = rule, rows
        if trains_head:
            ctx.save_for_backward(hidden, weight, bias, targets)
        log_probs = hidden.new_empty(len(targets), dtype=torch.float32)
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            logits = rule.apply(functional.linear(hidden[chunk], weight, bias).float())
            losses, logit_grads = losses_and_gradient(logits, targets[chunk, None], rule)
            log_probs[chunk] = -losses
            del logits
            if ctx.slopes is not None:
                torch.mm(logit_grads.to(hidden.dtype), weight, out=ctx.slopes[chunk])
            del logit_grads
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors, unused = -grad[:, None], (None,) * 4
        if ctx.slopes is not None:
            slopes, ctx.slopes = ctx.slopes, None
            return slopes.mul_(factors), None, None, *unused
        hidden, weight, bias, targets = ctx.saved_tensors
        hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(targets), ctx.rows):
                chunk = slice(start, start + ctx.rows)
                logits = ctx.rule.apply(functional.linear(hidden[chunk], weight, bias).float())
                logit_grads = losses_and_gradient(logits, targets[chunk, None], ctx.rule)[1].mul_(factors[chunk])
                del logits
                if bias_grad is not None:
                    bias_grad += logit_grads.sum(0)
                logit_grads = logit_grads.to(hidden.dtype)
                torch.mm(logit_grads, weight, out=hidden_grad[chunk])
                accumulate_product(weight_grad, logit_grads.T, hidden[chunk])
                del logit_grads
        return hidden_grad, weight_grad, bias_grad, *unused
