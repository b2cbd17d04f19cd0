"""The output head's arithmetic on one chunk of targets: logits, cross-entropy and gradients, all without autograd."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.hardware.devices import compute_dtype
from launcher.kernels import operators
from launcher.model.forward.logits import LogitRule

# In 16 bits, cuBLAS's fast kernels need sizes and strides that are multiples of 8, and do best at multiples of 64.
_ALIGNMENT = 64


def padded_vocabulary(vocabulary: int) -> int:
    """Return the row stride for a buffer of 16-bit logits.

    cuBLAS's fast kernels need a stride that is a multiple of 8. If `vocabulary` is a multiple of 8, it is returned
    unchanged. Otherwise it is rounded up to a multiple of 64, at which the kernels are fastest.
    """
    return vocabulary + -vocabulary % _ALIGNMENT if vocabulary % 8 else vocabulary


def in_compute_type(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the hidden states and the head's weight and bias, cast as autocast would cast them for a matmul."""
    dtype = compute_dtype(head.weight)
    return hidden.to(dtype), head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)


def chunks(targets: int, rows: int) -> list[slice]:
    """Split `range(targets)` into consecutive slices, each with a length of at most `rows`."""
    return [slice(start, start + rows) for start in range(0, targets, rows)]


class HeadGradients(NamedTuple):
    """The buffers in which the chunks' gradients are collected. A gradient that is not needed is None."""

    hidden: Tensor | None  # [targets, hidden_size], in the compute dtype.
    weight: Tensor | None = None  # [vocabulary, hidden_size], in fp32.
    bias: Tensor | None = None  # [vocabulary], in fp32.


@dataclass(frozen=True)
class Head:
    """An output head with explicit forward and backward computations, for use inside an autograd Function.

    A vocabulary size that is not a multiple of 8, as added tokens often cause, would send the forward matmul and both
    backward matmuls to a slow cuBLAS kernel. So the logits get a padded buffer, and each matmul is split in two along
    the vocabulary: a large aligned part, and the few remaining tokens.
    """

    weight: Tensor  # [vocabulary, hidden_size]
    bias: Tensor | None  # [vocabulary]
    rule: LogitRule
    is_fused: bool = False  # Whether one Triton kernel computes the cross-entropy and its gradient.

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.itemsize for tensor in (self.weight, self.bias) if tensor is not None)

    @property
    def _parts(self) -> list[slice]:
        """The slices of the vocabulary that each get a separate matmul.

        Usually there is one slice. But in 16 bits, cuBLAS is slow if the vocabulary size is not a multiple of 8. There
        are then two slices: a large one whose length is a multiple of 64, and one for the remaining tokens.
        """
        vocabulary = len(self.weight)
        aligned = vocabulary - vocabulary % _ALIGNMENT
        if vocabulary % 8 == 0 or self.weight.itemsize > 2 or not aligned:
            return [slice(None)]
        return [slice(aligned), slice(aligned, None)]

    def outputs(self, hidden: Tensor) -> Tensor:
        """Apply the head to `hidden`, [rows, hidden_size], without scaling or soft-capping.

        Returns [rows, vocabulary].
        """
        if len(self._parts) == 1:
            return functional.linear(hidden, self.weight, self.bias)
        vocabulary = len(self.weight)
        outputs = hidden.new_empty(len(hidden), padded_vocabulary(vocabulary))[:, :vocabulary]
        for part in self._parts:
            if self.bias is None:
                torch.mm(hidden, self.weight[part].T, out=outputs[:, part])
            else:
                torch.addmm(self.bias[part], hidden, self.weight[part].T, out=outputs[:, part])
        return outputs

    def losses_and_gradient(
        self, hidden: Tensor, targets: Tensor, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each row's cross-entropy, [rows] in fp32, and its gradient with respect to the head's output.

        hidden: [rows, hidden_size]; targets: [rows]. The head's output, [rows, vocabulary], is computed here, and is
        then overwritten in place with the gradient. If `factors`, [rows], is given, each row of the gradient is
        multiplied by its factor.
        """
        outputs = self.outputs(hidden)
        if self.is_fused:
            losses = hidden.new_empty(len(hidden), dtype=torch.float32)
            operators.cross_entropy(outputs, losses, targets, factors, self.rule.scale, self.rule.cap or 0.0)
            return losses, outputs
        logits = self.rule.apply(outputs.float())
        losses = _plain_losses(logits, targets[:, None], self.rule)
        if factors is not None:
            logits *= factors[:, None]
        return losses, logits if logits is outputs else outputs.copy_(logits)

    def backpropagate(self, output_grads: Tensor, hidden: Tensor, chunk: slice, into: HeadGradients) -> None:
        """Backpropagate one chunk's `output_grads`, [rows, vocabulary], to the hidden states and the head's parameters.

        `hidden`, [targets, hidden_size], covers all targets, and `hidden[chunk]` is this chunk's part. The hidden
        states' gradient is written to `into.hidden[chunk]`. The head's gradients are added to `into.weight` and
        `into.bias`.
        """
        if into.bias is not None:
            into.bias.add_(output_grads.sum(0, dtype=torch.float32))
        if into.hidden is not None:
            self._write_hidden_gradient(into.hidden[chunk], output_grads)
        if into.weight is not None:
            self._add_weight_gradient(into.weight, output_grads, hidden[chunk])

    def _write_hidden_gradient(self, out: Tensor, output_grads: Tensor) -> None:
        aligned, *rest = self._parts
        torch.mm(output_grads[:, aligned], self.weight[aligned], out=out)
        for part in rest:
            out.addmm_(output_grads[:, part], self.weight[part])

    def _add_weight_gradient(self, total: Tensor, output_grads: Tensor, hidden: Tensor) -> None:
        for part in self._parts:
            _accumulate_matmul(total[part], output_grads[:, part].T, hidden)


def _plain_losses(logits: Tensor, targets: Tensor, rule: LogitRule) -> Tensor:
    """Return each row's cross-entropy, and overwrite `logits` with the gradient with respect to the head's output.

    logits: [rows, vocabulary]; targets: [rows, 1]. The gradient is softmax minus one-hot, times the derivative of the
    scaling and soft-capping that `rule` applies.
    """
    slope = (logits / rule.cap).square_().neg_().add_(1) if rule.cap else None
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    logits.div_(sums).scatter_add_(1, targets, torch.full_like(sums, -1))
    if slope is not None:
        logits *= slope
    if rule.scale != 1:
        logits *= rule.scale
    return (sums.log() - chosen)[:, 0]


def _accumulate_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 `total` in place. The operands may be in 16 bits."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif not total.is_cpu:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # The CPU has no matmul with 16-bit inputs and an fp32 output, so the product needs a temporary tensor. Multiply
        # a sixteenth of the rows at a time, so that the temporary is much smaller than the head's weight.
        for band, rows in zip(total.chunk(16), left.chunk(16), strict=True):
            band += rows @ right
