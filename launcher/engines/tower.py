"""Updating a vision tower that trains. This works beside any engine.

Every rank holds the tower's weights whole. In a step, each rank accumulates the gradients of its own images, and one
all-reduce at the end sums them, with zeros from a rank that had no image. Only the optimizer state is divided: each
parameter has one *owner*, the rank that updates it, and a second all-reduce sends the new values to all ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.engines.base import EngineInputs
from launcher.engines.optim.clipping import clipping_divisor
from launcher.engines.optim.optimizers import make_optimizer, parameter_groups, set_learning_rate, step_if_finite
from launcher.engines.optim.shard import OptimizerShard, shards_of
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.vision.tower import VisionTower
from launcher.parallel.plans import fused_operations

# When training hangs, the watchdog inspects each rank's stack to find the rank at fault. This flag tells the watchdog
# that a rank which is blocked in this file's code is only waiting for another rank.
WAITS_FOR_OTHER_RANKS = True


def owners_of(sizes: dict[str, int], ranks: int) -> dict[str, int]:
    """Deal parameters out to the ranks, largest first, each to the rank that has the fewest elements so far."""
    loads = [0] * ranks
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners


class TowerOptimizer:
    """Sums the gradients of a loaded tower's trainable parameters over the ranks, and updates the parameters."""

    def __init__(self, tower: VisionTower, setup: EngineInputs) -> None:
        self._setup = setup
        model = tower.model
        aliases = parameter_aliases(model)
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad}
        owners = owners_of(sizes, dist.get_world_size())
        rank = dist.get_rank()
        # All trainable parameters are views of one flat tensor, sorted by owner, and their gradients are views of
        # another. Each all-reduce is then a single call.
        dtype = model.get_parameter(next(iter(sizes))).dtype
        self._weights = torch.empty(sum(sizes.values()), dtype=dtype, device=setup.device)
        self.parameters: dict[str, nn.Parameter] = {}
        start = 0
        for name in sorted(sizes, key=owners.__getitem__):
            loaded = model.get_parameter(name).detach()
            view = self._weights[start : start + sizes[name]].view_as(loaded).copy_(loaded)
            self.parameters[name] = replace_parameter(model, aliases[name], view, trainable=True)
            start += sizes[name]
        self._gradients = torch.zeros_like(self._weights)
        views = self._gradients.split([sizes[name] for name in self.parameters])
        for parameter, view in zip(self.parameters.values(), views, strict=True):
            parameter.grad = view.view_as(parameter)

        first = sum(size for name, size in sizes.items() if owners[name] < rank)
        self._own = slice(first, first + sum(size for name, size in sizes.items() if owners[name] == rank))
        self._shards = {name: parameter.detach() for name, parameter in self.parameters.items() if owners[name] == rank}
        groups = parameter_groups(self._shards, setup.optimizer, setup.training_model.traits.layers_name)
        fused = fused_operations(setup.plan.kernels)
        self._optimizer = make_optimizer(groups or [{"params": []}], setup.optimizer, setup.plan.precision, fused)

    @torch.no_grad()
    def reduce_gradients(self, gradient_divisor: int) -> Tensor:
        """Sum the gradients over all ranks, and return their norm, which still includes fp16's loss scale.

        An engine such as FSDP averages its own gradients over the ranks, and makes up for that by scaling the loss
        up by `gradient_divisor`. The tower's gradients are summed, not averaged, so this undoes that scaling.
        """
        dist.all_reduce(self._gradients)
        if gradient_divisor != 1:
            self._gradients /= gradient_divisor
        norms = [torch.linalg.vector_norm(chunk, dtype=torch.float32) for chunk in self._gradients.split(2**20)]
        return torch.linalg.vector_norm(torch.stack(norms))

    @torch.no_grad()
    def update(self, learning_rate: float, loss_scale: float, norm: Tensor) -> None:
        """Clip by `norm`, the whole model's gradient norm, and step. The step is skipped if `norm` is not finite."""
        for name, shard in self._shards.items():
            shard.grad = self.parameters[name].grad
        set_learning_rate(self._optimizer, learning_rate)
        step_if_finite(self._optimizer, clipping_divisor(norm, self._setup.clip) * loss_scale)
        self._gradients.zero_()
        # Send the new weights to all ranks. Each rank zeroes the parameters that another rank updated, so the
        # all-reduce's sum is exactly the updated value.
        self._weights[: self._own.start].zero_()
        self._weights[self._own.stop :].zero_()
        dist.all_reduce(self._weights)

    def optimizer_shards(self) -> list[OptimizerShard]:
        return shards_of(self._optimizer, first_element=lambda name: 0)
