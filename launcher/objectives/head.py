"""The output head, a chunk of targets at a time: its logits, their loss, and the gradients that follow from those."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.hardware.devices import compute_dtype
from launcher.kernels import operators
from launcher.model.forward.logits import LogitRule

# cuBLAS's fast kernels need sizes and strides at multiples of 8 in 16 bits, and do best at multiples of this.
_ALIGNMENT = 64


def padded_vocabulary(vocabulary: int) -> int:
    """Give the width of the buffer that holds 16-bit logits."""
    return vocabulary + -vocabulary % _ALIGNMENT if vocabulary % 8 else vocabulary


def in_compute_type(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor, Tensor | None]:
    """Cast the hidden states, and the head's weight and bias, as autocast would for their product."""
    dtype = compute_dtype(head.weight)
    return hidden.to(dtype), head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)


@dataclass(frozen=True)
class Head:
    """weight: [vocabulary, hidden_size]. It works without autograd. With `is_fused`, the loss is one Triton kernel.

    An odd vocabulary, as added tokens leave it, would send all three matmuls to a slow cuBLAS kernel. So the logits go
    in a padded buffer, and each matmul is made in two parts: an aligned one, and the few tokens that are left.
    """

    weight: Tensor
    bias: Tensor | None
    rule: LogitRule
    is_fused: bool = False

    @property
    def _parts(self) -> list[slice]:
        vocabulary = len(self.weight)
        aligned = vocabulary - vocabulary % _ALIGNMENT
        if vocabulary % 8 == 0 or self.weight.itemsize > 2 or not aligned:
            return [slice(None)]
        return [slice(aligned), slice(aligned, None)]

    def outputs(self, hidden: Tensor) -> Tensor:
        """Turn [rows, hidden_size] into [rows, vocabulary], before the model's scale and cap."""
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
        """Give each row's cross-entropy in fp32, and its gradient by the head's outputs, times the row's factor.

        hidden: [rows, hidden_size]; targets, factors: [rows]. The gradient is [rows, vocabulary].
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

    def write_hidden_gradient(self, out: Tensor, output_grads: Tensor) -> None:
        aligned, *rest = self._parts
        torch.mm(output_grads[:, aligned], self.weight[aligned], out=out)
        for part in rest:
            out.addmm_(output_grads[:, part], self.weight[part])

    def add_weight_gradient(self, total: Tensor, output_grads: Tensor, hidden: Tensor) -> None:
        """Add to `total`, which has the weight's shape, in fp32."""
        for part in self._parts:
            _accumulate_product(total[part], output_grads[:, part].T, hidden)


def _plain_losses(logits: Tensor, targets: Tensor, rule: LogitRule) -> Tensor:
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
    return (sums.log() - chosen)[:, 0]


def _accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif not total.is_cpu:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # The CPU has no such product. In bands, the 16-bit one is never a second matrix of the head's size.
        for band, rows in zip(total.chunk(16), left.chunk(16), strict=True):
            band += rows @ right
