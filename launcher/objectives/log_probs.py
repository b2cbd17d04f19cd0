"""Each target's log-probability, computed a chunk of logits at a time, for losses such as DPO's.

Unlike in `cross_entropy.py`, each target's weight in the loss is known only in the backward pass.

- With a frozen head, a target's weight just scales its row of the hidden states' gradient. So the forward pass stores
  the unscaled gradient ([targets, hidden_size]) and the logits are computed once.
- With a trained head, the head's gradient is a weighted sum over the targets. So the backward pass computes each
  chunk's logits a second time.
"""

from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.logits import LogitRule
from launcher.objectives.head import Head, HeadGradients, chunks, in_compute_type


def target_log_probs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, rows: int, is_fused: bool = False
) -> Tensor:
    """Return the log-probability of each target token, as [targets] in fp32.

    The logits are computed in chunks, each of `rows` tokens.

    hidden: [targets, hidden_size]; targets: [targets], token ids. If there are no targets, the result is empty but is
    still attached to the autograd graph.
    """
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LogProbs.apply(*inputs, targets, rule, rows, is_fused, torch.is_grad_enabled())


class _LogProbs(torch.autograd.Function):
    """Computes the targets' log-probabilities in chunks.

    The backward pass recomputes the logits only if the output head is being trained.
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
        stores_gradient = training and ctx.needs_input_grad[0] and not trains_head
        # [targets, hidden_size]: the gradient of each target's cross-entropy with respect to its hidden state.
        ctx.slopes = torch.empty_like(hidden) if stores_gradient else None
        ctx.rule = rule
        ctx.rows = rows
        ctx.is_fused = is_fused
        head = Head(weight, bias, rule, is_fused)
        if trains_head:
            ctx.save_for_backward(hidden, weight, bias, targets)
        log_probs = hidden.new_empty(len(targets), dtype=torch.float32)
        for chunk in chunks(len(targets), rows):
            losses, logit_grads = head.losses_and_gradient(hidden[chunk], targets[chunk])
            log_probs[chunk] = -losses
            head.backpropagate(logit_grads, hidden, chunk, into=HeadGradients(hidden=ctx.slopes))
            del logit_grads  # Free this chunk's logits before the next chunk's are allocated.
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The gradient with respect to each target's cross-entropy, of shape [targets]. The sign flips because the
        # cross-entropy is minus the log-probability.
        factors = -grad
        unused = (None,) * 5
        if ctx.slopes is not None:
            slopes, ctx.slopes = ctx.slopes, None
            return slopes.mul_(factors[:, None]), None, None, *unused
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.rule, ctx.is_fused)
        gradients = HeadGradients(
            hidden=torch.empty_like(hidden),
            weight=torch.zeros_like(weight, dtype=torch.float32),
            bias=None if bias is None else torch.zeros_like(bias, dtype=torch.float32),
        )
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in chunks(len(targets), ctx.rows):
                logit_grads = head.losses_and_gradient(hidden[chunk], targets[chunk], factors[chunk])[1]
                head.backpropagate(logit_grads, hidden, chunk, into=gradients)
                del logit_grads
        return *gradients, *unused
