"""Counting the tokens that a rank routes to each expert, and those that it computes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.model.experts.sites import experts_in
from launcher.model.training_model import TrainingModel


class ExpertLoad:
    """Counts in training's forward passes, and not when they are run again or evaluate. It never waits for a device."""

    def __init__(self, model: TrainingModel) -> None:
        self.computed = 0
        self._ends: dict[int, Tensor] = {}
        self._is_counting = False
        for layer, module in enumerate(model.layers):
            for experts in experts_in(module):
                experts.observe = partial(self._count, layer)
        model.register_forward_pre_hook(self._start)
        model.after_forward.append(partial(setattr, self, "_is_counting", False))

    def routed(self) -> dict[int, list[int]]:
        """Give the tokens that this rank has sent to each expert, by layer."""
        return {layer: ends.diff(prepend=ends.new_zeros(1)).tolist() for layer, ends in self._ends.items()}

    def _start(self, *call: Any) -> None:
        self._is_counting = torch.is_grad_enabled()

    def _count(self, layer: int, ends: Tensor, computed: int) -> None:
        if self._is_counting:
            self.computed += computed
            self._ends[layer] = ends.long() + self._ends.get(layer, 0)
