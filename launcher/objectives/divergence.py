"""The KL divergence between a teacher's and a student's next-token distributions, a chunk of targets at a time.

Both models' logits are computed here from their hidden states, so neither is ever held for all targets. As in
`cross_entropy.py`, the loss is a plain sum, so the forward pass computes the gradients while a chunk's logits exist.

Let p be the teacher's probabilities and q the student's, both at temperature T. The gradient of a row's KL with respect
to the student's logits is

    forward, KL(p ‖ q):   (q - p) / T
    reverse, KL(q ‖ p):   q × (log q - log p - KL) / T

The loss is T² × KL, which keeps the size of the gradient about the same at any temperature.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.logits import LogitRule
from launcher.objectives.head import Head, HeadGradients, chunks, in_compute_type

# The matmuls take a whole chunk. The arithmetic in fp32 needs several copies of the logits, so it takes a chunk in this
# many bands of rows.
_BANDS = 4


@dataclass(frozen=True)
class Divergence:
    """A target's loss: `temperature`² × KL, plus `sft_weight` × the cross-entropy at temperature 1."""

    is_reverse: bool
    temperature: float
    sft_weight: float


def summed_divergence(
    hidden: Tensor,
    head: nn.Linear,
    rule: LogitRule,
    teacher_hidden: Tensor,
    teacher_head: Head,
    targets: Tensor,
    divergence: Divergence,
    rows: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss, and each target's loss and KL as detached tensors of shape [targets]. All are in fp32.

    hidden: [targets, hidden_size]; teacher_hidden: [targets, teacher's hidden_size]; targets: [targets], token ids.

    `teacher_head` has a row for each token that is scored. Any further rows of `head` are padding, and get no gradient.
    The logits are computed for `rows` targets at a time. If there are no targets, the summed loss is zero but is still
    attached to the autograd graph.
    """
    inputs = in_compute_type(hidden, head)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedDivergence.apply(
            *inputs, rule, teacher_hidden, teacher_head, targets, divergence, rows, torch.is_grad_enabled()
        )


class _ChunkedDivergence(torch.autograd.Function):
    """Computes the gradients in the forward pass. The backward pass only multiplies them by the incoming scalar."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: LogitRule,
        teacher_hidden: Tensor,
        teacher_head: Head,
        targets: Tensor,
        divergence: Divergence,
        rows: int,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def without_padding(by_token: Tensor | None) -> Tensor | None:
            return None if by_token is None else by_token[: len(teacher_head.weight)]

        head = Head(weight[: len(teacher_head.weight)], without_padding(bias), rule)
        needs_hidden, needs_weight, needs_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        hidden_grad = torch.empty_like(hidden) if needs_hidden else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if needs_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if needs_bias else None
        ctx.gradients = (hidden_grad, weight_grad, bias_grad)
        gradients = HeadGradients(hidden_grad, without_padding(weight_grad), without_padding(bias_grad))

        losses = hidden.new_empty(len(targets), dtype=torch.float32)
        kl = torch.empty_like(losses)
        for chunk in chunks(len(targets), rows):
            outputs = head.outputs(hidden[chunk])
            teacher_outputs = teacher_head.outputs(teacher_hidden[chunk])
            for band in chunks(len(outputs), -(-len(outputs) // _BANDS)):
                losses[chunk][band], kl[chunk][band] = _losses_and_gradient(
                    outputs[band], rule, teacher_outputs[band], teacher_head.rule, targets[chunk][band], divergence
                )
            del teacher_outputs
            head.backpropagate(outputs, hidden, chunk, into=gradients)
            del outputs  # Free this chunk's logits before the next chunk's are allocated.
        ctx.mark_non_differentiable(losses, kl)
        return losses.sum(), losses, kl

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        # On a GPU, `mul_` would round a 0-dimensional factor to the gradient's 16-bit dtype before multiplying.
        if not factor.is_cpu:
            factor = factor.reshape(1)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 7


def _losses_and_gradient(
    outputs: Tensor,
    rule: LogitRule,
    teacher_outputs: Tensor,
    teacher_rule: LogitRule,
    targets: Tensor,
    divergence: Divergence,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and KL, and overwrite `outputs` with the gradient of the loss with respect to it.

    `outputs` and `teacher_outputs` are the two heads' results before scaling and soft-capping, [rows, vocabulary].
    """
    temperature = divergence.temperature
    log_p = _log_softmax_at(teacher_rule.apply(teacher_outputs.float()), temperature)
    logits = rule.apply(outputs.float())
    kl, gradient = _kl_and_gradient(log_p, _log_softmax_at(logits, temperature), divergence.is_reverse)
    del log_p
    kl.clamp_(min=0)  # Rounding can put the KL of two equal distributions just below zero.
    losses = kl * temperature**2
    if temperature != 1:
        gradient *= temperature

    if divergence.sft_weight:
        log_probs = logits.log_softmax(1)
        target_log_probs = log_probs.gather(1, targets[:, None])
        losses -= divergence.sft_weight * target_log_probs[:, 0]
        softmax_minus_one_hot = log_probs.exp_().scatter_add_(
            1, targets[:, None], torch.full_like(target_log_probs, -1)
        )
        gradient.add_(softmax_minus_one_hot, alpha=divergence.sft_weight)

    if rule.cap:
        gradient *= logits.div_(rule.cap).square_().neg_().add_(1)
    if rule.scale != 1:
        gradient *= rule.scale
    outputs.copy_(gradient)
    return losses, kl


def _log_softmax_at(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


def _kl_and_gradient(log_p: Tensor, log_q: Tensor, is_reverse: bool) -> tuple[Tensor, Tensor]:
    """Return each row's KL, [rows], and its gradient with respect to the student's logits over the temperature.

    `log_p` is the teacher's log-probabilities and `log_q` the student's, both [rows, vocabulary]. Both are overwritten.
    """
    if is_reverse:
        log_ratio = log_p.neg_().add_(log_q)
        q = log_q.exp_()
        terms = log_ratio.mul_(q)
        kl = terms.sum(1)
        return kl, terms.addcmul_(q, kl[:, None], value=-1)
    log_ratio = log_p - log_q
    p = log_p.exp_()
    return log_ratio.mul_(p).sum(1), log_q.exp_().sub_(p)
