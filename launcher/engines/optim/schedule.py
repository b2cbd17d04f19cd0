"""The learning rate and the fp16 loss scale, step by step."""

import math
from dataclasses import dataclass

from launcher.recipe.schema import Recipe


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """Return the learning rate of `step`, counted from 1. No step gets a rate of zero, which would waste its batch."""
    settings = recipe.optimizer
    peak = recipe.learning_rate
    warmup = int(settings.warmup) if settings.warmup >= 1 else math.ceil(round(settings.warmup * steps, 6))
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.min_lr + (peak - settings.min_lr) * left[settings.schedule]


@dataclass
class LossScale:
    """The dynamic loss scale for fp16 training.

    Overflow is detected from the global gradient norm, which is the same on all ranks, so all skip the same steps.
    """

    value: float
    is_dynamic: bool
    good_steps: int = 0

    GROWTH_INTERVAL = 2000

    @classmethod
    def for_precision(cls, precision: str) -> "LossScale":
        return cls(2.0**16, is_dynamic=True) if precision == "fp16" else cls(1.0, is_dynamic=False)

    def back_off(self) -> bool:
        """Halve the loss scale after a gradient overflow, and return True.

        If the scale is fixed or is already 1, it cannot be lowered. In that case, change nothing and return False.
        """
        if not self.is_dynamic or self.value <= 1:
            return False
        self.value /= 2
        self.good_steps = 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.is_dynamic and self.good_steps == self.GROWTH_INTERVAL:
            self.value *= 2
            self.good_steps = 0
