"""Cross-entropy and its gradient in one kernel. Liger's version has a host-device sync in every call.

Each program takes one token's row of logits and reads it twice, a block at a time. The first pass computes the
log-sum-exp by an online softmax, which gives the loss. The second pass overwrites the logits with their gradient,
`softmax - one_hot(target)`, backpropagated through the soft cap and the scale. So no second [rows, vocabulary] tensor
is needed.
"""

import triton
import triton.language as tl
from torch import Tensor

_LARGEST_BLOCK = 8192


def cross_entropy(
    logits: Tensor, losses: Tensor, targets: Tensor, factors: Tensor | None, scale: float, cap: float
) -> None:
    """Write each row's loss to `losses`, and overwrite `logits` with the gradient of that loss.

    logits: [rows, vocabulary], before the model's logit `scale` and soft `cap`. A cap of 0 means no cap.
    losses, targets: [rows].
    factors: [rows], which multiply each row's gradient, or None.
    """
    rows, vocabulary = logits.shape
    block = min(_LARGEST_BLOCK, triton.next_power_of_2(vocabulary))
    _cross_entropy[(rows,)](
        logits,
        losses,
        targets,
        factors,
        logits.stride(0),
        VOCABULARY=vocabulary,
        SCALE=scale,
        CAP=cap,
        BLOCK=block,
        num_warps=max(1, block // 512),
    )


@triton.jit
def _scaled_and_capped(raw, SCALE: tl.constexpr, CAP: tl.constexpr):
    scaled = raw.to(tl.float32) * SCALE
    if CAP > 0:
        scaled = CAP * (2 * tl.sigmoid(scaled * (2 / CAP)) - 1)  # CAP * tanh(scaled / CAP)
    return scaled


# `losses`, `targets` and `factors` may be slices that start at any address. If Triton specialized on their alignment,
# it would compile the kernel again whenever the alignment changed.
@triton.jit(do_not_specialize_on_alignment=["losses", "targets", "factors"])
def _cross_entropy(
    logits,
    losses,
    targets,
    factors,
    row_stride,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    target = tl.load(targets + row)

    # The first pass over the logits is an online softmax: it keeps their running maximum, and the running sum of
    # exp(logit - maximum).
    maximum = -float("inf")
    total = 0.0
    target_logit = 0.0
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        values = _scaled_and_capped(tl.load(logits + token, token < VOCABULARY, 0.0), SCALE, CAP)
        values = tl.where(token < VOCABULARY, values, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(values))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(values - new_maximum))
        maximum = new_maximum
        target_logit += tl.sum(tl.where(token == target, values, 0.0))
    tl.store(losses + row, tl.log(total) - (target_logit - maximum))

    # The second pass over the logits overwrites them with their gradient.
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        values = _scaled_and_capped(tl.load(logits + token, token < VOCABULARY, 0.0), SCALE, CAP)
        gradient = (tl.exp(values - maximum) / total - tl.where(token == target, 1.0, 0.0)) * SCALE
        if CAP > 0:
            gradient *= 1 - (values / CAP) * (values / CAP)
        if factors is not None:
            gradient *= tl.load(factors + row).to(tl.float32)
        tl.store(logits + token, gradient, token < VOCABULARY)
