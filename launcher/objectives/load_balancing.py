"""The load-balancing loss of a mixture of experts, over a whole step, whatever the layout.

The loss is experts × Σ f·P, with f each expert's share of the tokens and P its mean probability. f is not a sum over
micro-batches, so a pass without gradients counts it first. The loss is then linear in P, and each router adds its part
of the gradient during the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.skeleton import expert_counts, find_routers


class RouterBalance:
    def __init__(self, model: Any, token_weights: Callable[[], Tensor]) -> None:
        self._experts, self._chosen = expert_counts(model)
        self._token_weights = token_weights
        self._tallies: list[Tensor] | None = None
        self._slopes: Tensor | None = None
        for router, index in find_routers(model):
            router.register_forward_hook(partial(self._routed, index))

    def start_counting(self) -> None:
        self._tallies, self._slopes = [], None

    def take_tally(self) -> list[float]:
        """Return this rank's assignments and summed probability per expert, and its routed tokens."""
        tallies, self._tallies = self._tallies, None
        return torch.stack(tallies).sum(0).tolist() if tallies else [0.0] * (2 * self._experts + 1)

    def apply(self, tally: list[float], weight: float, device: torch.device) -> float:
        """Given the tally of all ranks, have the next backward passes add `weight` times the loss. Returns the loss."""
        shares, probabilities = (torch.tensor(tally[:-1], dtype=torch.float64) / tally[-1]).chunk(2)
        self._slopes = (shares * (weight * self._experts / tally[-1])).to(device, torch.float32)
        return float(self._experts * shares @ probabilities)

    def _routed(self, index: int, router: nn.Module, inputs: Any, output: Any) -> Any:
        parts = [output] if isinstance(output, Tensor) else list(output)
        logits, weights = parts[min(index, len(parts) - 1)], self._token_weights()[:, None]
        if self._tallies is not None:
            probabilities = logits.flatten(0, -2).float().softmax(-1)
            picked = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._chosen).indices, 1)
            self._tallies.append(
                torch.cat([(picked * weights).sum(0), (probabilities * weights).sum(0), weights.sum(0)])
            )
        if self._slopes is None or not logits.requires_grad:
            return None
        # The logits may go no further, so their gradient rides on the last output that has one: the experts' weights.
        carrier = max(at for at, part in enumerate(parts) if isinstance(part, Tensor) and part.requires_grad)
        parts[carrier] = _AddGradient.apply(parts[carrier], logits, self._slopes, weights)
        return parts[0] if isinstance(output, Tensor) else tuple(parts)


class _AddGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, logits: Tensor, slopes: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.slopes, ctx.weights = slopes, weights
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (logits,) = ctx.saved_tensors
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        added = probabilities * (ctx.slopes - (probabilities * ctx.slopes).sum(-1, keepdim=True))
        return grad, (added * ctx.weights).view_as(logits), None, None
