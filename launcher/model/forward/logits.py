"""What a model does to the output of its head."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output x: `cap * tanh(scale * x / cap)`, or `scale * x` with no cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        """Turn the head's output into logits, in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def fit_logit_rule(logits_from: Callable[[Tensor], Tensor], vocabulary: int) -> LogitRule | None:
    """Find the rule that gives the model's logits for any output of its head, if there is one."""
    tiny, huge = 2.0**-30, 2.0**30
    outputs = torch.linspace(-200, 200, vocabulary, dtype=torch.float64)
    outputs[:2] = torch.tensor([tiny, huge])
    logits = logits_from(outputs).double()
    scale, ceiling = float(logits[0]) / tiny, float(logits[1])
    rule = LogitRule(scale, None if math.isclose(ceiling, scale * huge, rel_tol=1e-6) else ceiling)
    return rule if logits.shape == outputs.shape and torch.allclose(rule.apply(outputs), logits, 1e-5, 1e-6) else None
