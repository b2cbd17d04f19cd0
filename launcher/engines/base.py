"""What the trainer asks of an engine. Every rank calls each method, in the same order."""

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


@dataclass(frozen=True)
class EngineInputs:
    """What an engine starts from. The model has no weights yet: the engine loads those that its rank holds."""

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
    """Holds a rank's weights, and runs micro-batches and updates on them. Its constructor loads the weights."""

    def __init__(self, setup: EngineInputs) -> None:
        self.setup = setup
        self.training_model = setup.training_model
        self.model = setup.training_model.model

    @abstractmethod
    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        """Accumulate the gradient of `weight` times all ranks' summed loss. Returns each micro-batch's own loss."""

    @abstractmethod
    def update(self, learning_rate: float, loss_scale: float, losses: Tensor) -> Tensor:
        """Clip, step, and clear the gradients. Returns their norm before clipping, perhaps before the device has it.

        If that norm or any rank's `losses` are not finite, it skips the update and returns a norm that is not.
        """

    @abstractmethod
    def gather_parameter(self, name: str) -> Tensor:
        """Gather one whole parameter of the model. Only rank 0's result is meaningful."""

    @abstractmethod
    def optimizer_shards(self) -> list[OptimizerShard]:
        """List the trainable weights that this rank updates, with their optimizer state."""

    def warm_up(self, filler: MicroBatch) -> None:  # noqa: B027
        """Get past whatever makes an engine's first steps unlike its later ones, or resuming would not be exact."""

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Return this rank's loss per micro-batch, for a caller that has turned gradients off."""
        return torch.stack([self.training_model(batch) for batch in batches])

    def resident_weights(self) -> Iterable[Tensor]:
        """List the weights that stay on this rank between steps."""
        return map(local_part, self.model.parameters())

    @property
    def gradient_divisor(self) -> int:
        """What the engine divides the sum of the ranks' gradients by. The loss is multiplied by it."""
        return dist.get_world_size()

    def close(self) -> None:  # noqa: B027
        """Release what would outlive the run."""


def local_part(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def load_whole(setup: EngineInputs, names: Iterable[str]) -> None:
    """Load these parameters unsharded, one at a time, and every buffer."""
    model = setup.training_model.model
    aliases = parameter_aliases(model)
    for name in names:
        load_parameter(model, name, aliases[name], setup.initial, setup.device)
        setup.activity.beat()
    load_buffers(model, dict(model.named_buffers(remove_duplicate=False)), setup.initial, setup.device)


def load_parameter(
    model: nn.Module, name: str, aliases: list[str], initial: InitialValues, device: torch.device
) -> None:
    """Load one parameter unsharded onto a device, under each of the names that are tied to it."""
    empty = model.get_parameter(name)
    value = torch.empty_like(empty, device=device).copy_(initial.parameter(name))
    replace_parameter(model, aliases, value, empty.requires_grad)


def load_buffers(model: nn.Module, built: dict[str, Tensor], initial: InitialValues, device: torch.device) -> None:
    for name, buffer in built.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, initial.buffer(name, buffer).to(device, copy=True))
