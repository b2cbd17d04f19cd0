"""The load-balancing loss of a mixture of experts.

It is computed over a whole optimizer step, so it does not depend on how the step's tokens are divided among ranks and
micro-batches.

With N experts, the loss is N × Σ f·P, summed over the experts. f is the fraction of the step's tokens routed to an
expert, and P is that expert's mean router probability. f has no gradient, so once f is known the loss is linear in P,
and each router can add its share of the gradient in the backward pass. A step with one micro-batch measures f during
its ordinary forward pass. Any other step first runs an extra forward pass, without gradients, to measure f.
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
    """Adds a mixture of experts' load-balancing loss to training, through forward hooks on the model's routers.

    The hooks count the tokens that are routed to each expert, and add the loss's gradient in the backward pass.
    """

    loss: Tensor  # The load-balancing loss that `finish_counting` last computed.

    def __init__(self, model: PreTrainedModel, token_weights: Callable[[], Tensor], device: torch.device) -> None:
        """`token_weights` returns the current micro-batch's mask, [tokens]: 1 for real tokens, and 0 for padding."""
        self._experts, self._top_k = expert_counts(model)
        self._token_weights = token_weights
        self._device = device
        # The running totals between `start_counting` and `finish_counting`, and None at other times. The tensor holds
        # each expert's token count, then each expert's summed probability, then the total number of routed tokens.
        self._tally: Tensor | None = None
        # [experts]: the gradient of the load-balancing loss, times its coefficient, with respect to one token's router
        # probabilities. `finish_counting` computes it. It starts at zero, because the training engine may run a warm-up
        # backward pass before `finish_counting` is first called.
        self._slopes = torch.zeros(self._experts, device=device)
        for router, index in find_routers(model):
            router.register_forward_hook(partial(self._routed, index))

    def start_counting(self) -> None:
        self._tally = torch.zeros(2 * self._experts + 1, dtype=torch.float64, device=self._device)

    def finish_counting(self, weight: float) -> None:
        """All-reduce the per-expert routing counts, and compute the load-balancing loss from them.

        Later backward passes then add the gradient of that loss, multiplied by `weight`.
        """
        tally, self._tally = self._tally, None
        assert tally is not None
        dist.all_reduce(tally)
        shares, probabilities = (tally[:-1] / tally[-1]).chunk(2)
        self._slopes = (shares * (weight * self._experts / tally[-1])).float()
        self.loss = self._experts * (shares * probabilities).sum()

    def _routed(self, index: int, router: nn.Module, inputs: Any, output: Any) -> Any:
        """Count a router's choices of experts, and attach the load-balancing gradient to the router's output.

        This is a forward hook. `output[index]` is the router's logits, of shape [tokens, experts].
        """
        parts = [output] if isinstance(output, Tensor) else list(output)
        logits = parts[min(index, len(parts) - 1)]
        weights = self._token_weights()[:, None]
        if self._tally is not None:
            probabilities = logits.detach().flatten(0, -2).float().softmax(-1)
            picked = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1)
            self._tally += torch.cat([(picked * weights).sum(0), (probabilities * weights).sum(0), weights.sum(0)])
        if not logits.requires_grad:
            return None
        # The model may discard the router's logits, and an autograd node on the logits would then never run. So attach
        # the node that adds the load-balancing gradient to an output that the model does use: the routing weights of
        # the chosen experts. The routing weights are the last of the router's outputs that requires a gradient.
        carrier = max(at for at, part in enumerate(parts) if isinstance(part, Tensor) and part.requires_grad)
        parts[carrier] = _AddGradient.apply(parts[carrier], logits, lambda: self._slopes, weights)
        return parts[0] if isinstance(output, Tensor) else tuple(parts)


class _AddGradient(torch.autograd.Function):
    """Adds the gradient of the load-balancing loss to a router's `logits` in the backward pass.

    `carrier` is a router output that the model uses, which ensures that this function's backward pass runs. The value
    and the gradient of `carrier` pass through unchanged.
    """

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
        # Backpropagate `slopes`, the gradient with respect to the probabilities, through the softmax to the logits.
        added = probabilities * (slopes - (probabilities * slopes).sum(-1, keepdim=True))
        return grad, (added * ctx.weights).view_as(logits), None, None
