"""Counts the tokens that a rank routes to each MoE expert, and the tokens that the experts on that rank process."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.model.experts.dispatch import count_rows
from launcher.model.experts.sites import experts_in
from launcher.model.forward.training_model import TrainingModel


class ExpertLoad:
    """Counts the tokens routed to each expert during training's forward passes.

    Recomputation and evaluation are not counted. Counting causes no host-device sync.
    """

    def __init__(self, model: TrainingModel) -> None:
        self.computed = 0
        self._counts: dict[int, Tensor] = {}
        self._is_counting = False
        for layer, module in enumerate(model.layers):
            for experts in experts_in(module):
                experts.observe = partial(self._count, layer, experts.count)
        model.register_forward_pre_hook(self._start)
        model.after_forward.append(partial(setattr, self, "_is_counting", False))

    def routed(self) -> dict[int, list[int]]:
        """Return the number of tokens that this rank has routed to each expert, by layer."""
        return {layer: counts.tolist() for layer, counts in self._counts.items()}

    def _start(self, *call: Any) -> None:
        self._is_counting = torch.is_grad_enabled()

    def _count(self, layer: int, experts: int, ids: Tensor, computed: int) -> None:
        if self._is_counting:
            self.computed += computed
            self._counts[layer] = count_rows(ids, experts) + self._counts.get(layer, 0)
