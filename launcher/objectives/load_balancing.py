"""The load-balancing loss of a mixture of experts, computed over a whole step so that it is the same on any layout.

The loss is experts × Σ f·P, summed over the experts. f, [experts], is the fraction of the step's tokens routed to each
expert, and P, [experts], is each expert's mean router probability. f has no gradient, so once f is known the loss is
linear in P, and each router can add its share of the gradient in the backward pass. A step with one micro-batch counts
f during its forward pass. Any other step first needs an extra forward pass without gradients.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.model.skeleton import expert_counts, find_routers


class RouterBalance:
    """Hooks on a model's routers that count their choices and inject the load-balancing loss's gradient."""

    loss: Tensor  # The load-balancing loss of the most recently counted step.
    _slopes: Tensor  # [experts]: the weighted loss's derivative with respect to one token's router probabilities.

    def __init__(self, model: PreTrainedModel, token_weights: Callable[[], Tensor], device: torch.device) -> None:
        """`token_weights` returns the current micro-batch's mask, [tokens]: 1 for real tokens, and 0 for padding."""
        self._experts, self._top_k = expert_counts(model)
        self._token_weights = token_weights
        self._device = device
        # While counting, [2 × experts + 1]: each expert's token count, each expert's summed probability, and the total
        # number of routed tokens.
        self._tally: Tensor | None = None
        for router, index in find_routers(model):
            router.register_forward_hook(partial(self._routed, index))

    def start_counting(self) -> None:
        self._tally = torch.zeros(2 * self._experts + 1, dtype=torch.float64, device=self._device)

    def finish_counting(self, weight: float) -> None:
        """All-reduce the counts, and make the following backward passes add the gradient of `weight` × the loss."""
        tally, self._tally = self._tally, None
        assert tally is not None
        dist.all_reduce(tally)
        shares, probabilities = (tally[:-1] / tally[-1]).chunk(2)
        self._slopes = (shares * (weight * self._experts / tally[-1])).float()
        self.loss = self._experts * (shares * probabilities).sum()

    def _routed(self, index: int, router: nn.Module, inputs: Any, output: Any) -> Any:
        """The forward hook on a router, whose logits, [tokens, experts], are at `index` in its output."""
        parts = [output] if isinstance(output, Tensor) else list(output)
        logits = parts[min(index, len(parts) - 1)]
        weights = self._token_weights()[:, None]
        if self._tally is not None:
            probabilities = logits.detach().flatten(0, -2).float().softmax(-1)
            picked = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1)
            self._tally += torch.cat([(picked * weights).sum(0), (probabilities * weights).sum(0), weights.sum(0)])
        if not logits.requires_grad:
            return None
        # The model may discard the logits, and no gradient would then reach them. So attach their gradient to the last
        # output that requires one, which is the experts' weights.
        carrier = max(at for at, part in enumerate(parts) if isinstance(part, Tensor) and part.requires_grad)
        parts[carrier] = _AddGradient.apply(parts[carrier], logits, lambda: self._slopes, weights)
        return parts[0] if isinstance(output, Tensor) else tuple(parts)


class _AddGradient(torch.autograd.Function):
    """An identity on `carrier` whose backward pass also gives the router's `logits` the load-balancing gradient."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, logits: Tensor, slopes: Callable[[], Tensor], weights: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.slopes = slopes
        ctx.weights = weights
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (logits,) = ctx.saved_tensors
        slopes = ctx.slopes()
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        # The softmax's backward pass, applied to `slopes`.
        added = probabilities * (slopes - (probabilities * slopes).sum(-1, keepdim=True))
        return grad, (added * ctx.weights).view_as(logits), None, None
