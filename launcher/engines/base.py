"""The interface between the trainer and an engine. Every rank calls each method, in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.engines.optim.shard import OptimizerShard
from launcher.hardware.meters import Activity
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import TrainingModel
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.weights.initial import InitialValues
from launcher.parallel.mesh import Mesh
from launcher.parallel.plans import Plan
from launcher.recipe.schema import OptimizerSection

# torch 2.13 renamed `all_gather_into_tensor` to `all_gather_single`.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class EngineInputs:
    """The arguments of an engine's constructor.

    The model has no weights yet. The engine loads this rank's share of the weights.
    """

    training_model: TrainingModel
    initial: InitialValues
    plan: Plan
    optimizer: OptimizerSection
    clip: float | None
    mesh: Mesh
    activity: Activity

    @property
    def device(self) -> torch.device:
        return self.mesh.device


class Engine(ABC):
    """Holds a rank's weights, and runs micro-batches and optimizer steps on them. The constructor loads the weights.

    If `setup.plan.is_forward_only`, the engine builds no optimizer and no gradient buffers, and only `losses` is run.
    """

    def __init__(self, setup: EngineInputs) -> None:
        self.setup = setup
        self.training_model = setup.training_model
        self.model = setup.training_model.model

    @abstractmethod
    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        """Run a step's micro-batches forward and backward, and return this rank's losses, one per micro-batch.

        The gradients that accumulate are those of `weight * loss_scale * (the sum of all ranks' losses)`. `weight`
        turns the sum into a mean. For example, it is 1 / (the number of target tokens in the step).
        """

    @abstractmethod
    def update(
        self, learning_rate: float, loss_scale: float, losses: Tensor, tower_norm: Tensor | None = None
    ) -> Tensor:
        """Clip the gradients, step the optimizer, clear the gradients, and return the gradient norm before clipping.

        The norm is returned as a tensor, which the device may not have finished computing. If the norm or any rank's
        `losses` are not finite, the update is skipped and the returned norm is not finite.

        `tower_norm` is the norm of the vision tower's gradients, times `loss_scale`. The engine does not hold those
        gradients, but counts them in the norm.
        """

    @abstractmethod
    def gather_parameter(self, name: str) -> Tensor:
        """Return one of the model's parameters, unsharded. Only rank 0's result is meaningful."""

    def all_gather_parameter(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return one of the model's parameters on every rank: unsharded, on the rank's device, and cast to `dtype`.

        A rank that already holds the parameter like that gets its own tensor and not a copy, so do not write to the
        result. This default suits an engine that holds the whole model on every rank.
        """
        return self.model.get_parameter(name).detach().to(dtype)

    @abstractmethod
    def optimizer_shards(self) -> list[OptimizerShard]:
        """List the trainable weights that this rank updates, with their optimizer state."""

    def warm_up(self, filler: MicroBatch) -> None:  # noqa: B027
        """Run dummy passes on the `filler` batch, if this engine computes its first step differently from later steps.

        Without the dummy passes, the first step after resuming would not exactly match the same step of an
        uninterrupted run.
        """

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Run micro-batches forward, and return this rank's loss for each. Call this only under `no_grad`."""
        return torch.stack([self.training_model(batch) for batch in batches])

    def free_buffers(self) -> None:  # noqa: B027
        """Free what the last pass left, such as gathered weights, to make room for other work between steps."""

    def resident_weights(self) -> Iterable[Tensor]:
        """List the weights that stay on this rank between steps."""
        return map(local_part, self.model.parameters())

    @property
    def gradient_divisor(self) -> int:
        """The number by which the engine's gradient reduction divides the sum of all ranks' gradients.

        `accumulate` multiplies each loss by this number, so that the gradients end up summed and not averaged.
        """
        return dist.get_world_size()

    def close(self) -> None:  # noqa: B027
        """Release buffers and hooks that would otherwise outlive the run."""


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, detached. A tensor that is not sharded is returned whole."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def all_gather_shards(
    shard: Tensor, shard_elements: int, group: dist.ProcessGroup | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Concatenate the ranks' shards into one flat tensor on `device`, cast to `dtype`.

    Each shard is padded to `shard_elements`, with undefined values. `shard` may be in host memory. `group` is None for
    all ranks.
    """
    size = dist.get_world_size(group)
    if size == 1:
        return shard.flatten().to(device, dtype, non_blocking=True)
    gathered = torch.empty(size * shard_elements, dtype=dtype, device=device)
    # Gather in place, so that neither the cast nor the copy from the host needs a buffer of its own.
    own_slot = gathered.view(size, shard_elements)[dist.get_rank(group)]
    own_slot[: shard.numel()].copy_(shard.flatten(), non_blocking=True)
    _all_gather_single(gathered, own_slot, group)
    return gathered


def load_whole(setup: EngineInputs, names: Iterable[str], model: nn.Module | None = None) -> None:
    """Load the named parameters unsharded, one at a time, and then all of the model's buffers.

    `model` defaults to the engine's own model.
    """
    if model is None:
        model = setup.training_model.model
    aliases = parameter_aliases(model)
    for name in names:
        load_parameter(model, name, aliases[name], setup.initial, setup.device)
        setup.activity.beat()
    load_buffers(model, dict(model.named_buffers(remove_duplicate=False)), setup.initial, setup.device)


def load_parameter(
    model: nn.Module, name: str, aliases: list[str], initial: InitialValues, device: torch.device
) -> None:
    """Load one parameter unsharded onto `device`, and assign it to every name in `aliases` to keep weight tying."""
    empty = model.get_parameter(name)
    value = torch.empty_like(empty, device=device).copy_(initial.parameter(name))
    replace_parameter(model, aliases, value, empty.requires_grad)


def load_buffers(model: nn.Module, built: dict[str, Tensor], initial: InitialValues, device: torch.device) -> None:
    """Load the model's buffers onto `device`.

    `built` maps each buffer's name to the value that the model's constructor set. That value is used if the checkpoint
    does not have the buffer.
    """
    for name, buffer in built.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, initial.buffer(name, buffer).to(device, copy=True))
