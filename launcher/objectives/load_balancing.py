"""The load-balancing loss of a mixture of experts, over a whole step, whatever the layout.

The loss is experts × Σ f·P, with f each expert's share of the tokens and P its mean probability. Once f is known for
the whole step, the loss is linear in P, and each router adds its part of the gradient in the backward pass. So a step
of one micro-batch counts as it goes forward, and any other first needs a pass without gradients.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.model.skeleton import expert_counts, find_routers


class RouterBalance:
    # Of the last step that was counted.
    loss: Tensor
    _slopes: Tensor

    def __init__(self, model: Any, token_weights: Callable[[], Tensor], device: torch.device) -> None:
        self._experts, self._chosen = expert_counts(model)
        self._token_weights, self._device = token_weights, device
        # While counting: each expert's assignments and summed probability, and then the routed tokens.
        self._tally: Tensor | None = None
        for router, index in find_routers(model):
            router.register_forward_hook(partial(self._routed, index))

    def start_counting(self) -> None:
        self._tally = torch.zeros(2 * self._experts + 1, dtype=torch.float64, device=self._device)

    def finish_counting(self, weight: float) -> None:
        """Sum the ranks' counts, and have the next backward passes add `weight` times the loss."""
        tally, self._tally = self._tally, None
        assert tally is not None
        dist.all_reduce(tally)
        shares, probabilities = (tally[:-1] / tally[-1]).chunk(2)
        self._slopes = (shares * (weight * self._experts / tally[-1])).float()
        self.loss = self._experts * (shares * probabilities).sum()

    def _routed(self, index: int, router: nn.Module, inputs: Any, output: Any) -> Any:
        parts = [output] if isinstance(output, Tensor) else list(output)
        logits, weights = parts[min(index, len(parts) - 1)], self._token_weights()[:, None]
        if self._tally is not None:
            probabilities = logits.detach().flatten(0, -2).float().softmax(-1)
            picked = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._chosen).indices, 1)
            self._tally += torch.cat([(picked * weights).sum(0), (probabilities * weights).sum(0), weights.sum(0)])
        if not logits.requires_grad:
            return None
        # The logits may go no further, so their gradient rides on the last output that has one: the experts' weights.
        carrier = max(at for at, part in enumerate(parts) if isinstance(part, Tensor) and part.requires_grad)
        parts[carrier] = _AddGradient.apply(parts[carrier], logits, lambda: self._slopes, weights)
        return parts[0] if isinstance(output, Tensor) else tuple(parts)


class _AddGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, logits: Tensor, slopes: Callable[[], Tensor], weights: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.slopes, ctx.weights = slopes, weights
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (logits,), slopes = ctx.saved_tensors, ctx.slopes()
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        added = probabilities * (slopes - (probabilities * slopes).sum(-1, keepdim=True))
        return grad, (added * ctx.weights).view_as(logits), None, None
