"""Running a model whose layers are gathered from the other ranks one at a time, while each rank decodes by itself.

A gather is a collective, so all ranks must gather the same layers in the same order. But the ranks decode different
prompts, and so run different numbers of forward passes. The gathers are therefore grouped into *sweeps*. A sweep
gathers each streamed layer once, in order. Before each sweep, the ranks agree whether any of them still has work. A
rank that has finished keeps joining the sweeps, and discards what it gathers.

One forward pass is normally one sweep. Nothing depends on that: a rank that needs a layer goes on through the sweep
until it reaches that layer. So the collectives match even if a model skips a layer, or a pass ends with an error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.parallel.collectives import sum_over_ranks

# Returns the whole parameter of this name in this dtype. All ranks must call it with the same arguments.
Gather = Callable[[str, torch.dtype], Tensor]


class AnotherRankFailed(Exception):
    """Raised to abandon a forward pass, because another rank cannot finish its replies."""


class LayerStream:
    """Gives each streamed layer of `model` its weights just before the layer runs, and frees them afterwards.

    `streamed` maps each streamed layer to the names, within `model`, of the parameters to gather for it.
    """

    def __init__(
        self, model: nn.Module, streamed: dict[nn.Module, list[str]], gather: Gather, device: torch.device
    ) -> None:
        self._model = model
        self._names = list(streamed.values())
        self._gather = gather
        self._aliases = parameter_aliases(model)
        # Between its passes, a layer holds empty tensors. Code outside the layer can still read their dtype and device.
        self._empty = {
            name: model.get_parameter(name).new_empty(0, device=device) for names in self._names for name in names
        }
        self._install(self._empty)
        # The position in `self._names` of the next layer to gather. It is 0 between two sweeps.
        self._position = 0
        self._is_over = not streamed
        for position, layer in enumerate(streamed):
            wrap_forward(layer, partial(self._run_layer, position))

    def finish(self, has_failed: bool) -> None:
        """Join the other ranks' gathers until they have all finished too. If `has_failed`, make them stop instead."""
        while not self._is_over and (self._position > 0 or self._agree_on_a_sweep(False, has_failed)):
            self._gather_next()

    def _run_layer(self, position: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._install(self._gather_up_to(position))
        try:
            return forward(*args, **kwargs)
        finally:
            self._install({name: self._empty[name] for name in self._names[position]})

    def _gather_up_to(self, position: int) -> dict[str, Tensor]:
        """Go on gathering layers until the one at `position` comes, and return that layer's weights."""
        while True:
            if self._position == 0 and not self._agree_on_a_sweep(has_work=True):
                raise AnotherRankFailed
            if self._position == position:
                return self._gather_next()
            self._gather_next()

    def _agree_on_a_sweep(self, has_work: bool, has_failed: bool = False) -> bool:
        """Return whether the ranks run another sweep. They do if any rank has work, and no rank has failed."""
        working, failed = sum_over_ranks([has_work, has_failed])
        self._is_over = failed > 0 or working == 0
        return not self._is_over

    def _gather_next(self) -> dict[str, Tensor]:
        names = self._names[self._position]
        self._position = (self._position + 1) % len(self._names)
        return {name: self._gather(name, self._empty[name].dtype) for name in names}

    def _install(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            replace_parameter(self._model, self._aliases[name], weight, trainable=False)
