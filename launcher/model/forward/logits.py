"""The scaling and soft-capping that a model applies to its output head's result to get logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitRule:
    """The logits for an output head's result x: `cap * tanh(scale * x / cap)`, or `scale * x` without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        """Turn the head's output into logits, in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def fit_logit_rule(logits_from: Callable[[Tensor], Tensor], vocabulary: int) -> LogitRule | None:
    """Find the scale and the soft cap that a model applies to its logits, or return None if it does something else.

    `logits_from` maps the output head's result, of shape [vocabulary], to the model's logits, and is called on test
    values. The cap has no effect on a tiny value, so that value's logit gives the scale. A huge value saturates, so its
    logit gives the cap. The resulting `LogitRule` is then checked on values from -200 to 200.
    """
    tiny, huge = 2.0**-30, 2.0**30
    outputs = torch.linspace(-200, 200, vocabulary, dtype=torch.float64)
    outputs[:2] = torch.tensor([tiny, huge])
    logits = logits_from(outputs).double()
    scale = float(logits[0]) / tiny
    ceiling = float(logits[1])
    rule = LogitRule(scale, None if math.isclose(ceiling, scale * huge, rel_tol=1e-6) else ceiling)
    fits = logits.shape == outputs.shape and torch.allclose(rule.apply(outputs), logits, rtol=1e-5, atol=1e-6)
    return rule if fits else None
