"""The optimizer step shared by DDP, FSDP and the pipeline, where each rank updates the shards that it holds."""

from abc import abstractmethod

import torch
from torch import Tensor

from launcher.engines.base import Engine, EngineInputs, local_part
from launcher.engines.optim.clipping import clipping_divisor, global_norm
from launcher.engines.optim.optimizers import make_optimizer, parameter_groups, set_learning_rate, step_if_finite
from launcher.engines.optim.shard import OptimizerShard, shards_of
from launcher.hardware.transfers import host_buffer
from launcher.model.skeleton import decoder_layers
from launcher.parallel.plans import fused_operations

# When training hangs, the watchdog inspects each rank's stack to find the rank at fault. This flag tells the watchdog
# that a rank which is blocked in this file's code is only waiting for another rank.
WAITS_FOR_OTHER_RANKS = True


class LocalUpdateEngine(Engine):
    """Base class of the training backends in which each rank runs the optimizer on its own parameter shards.

    A subclass's `accumulate` runs the forward and backward passes. It must leave the gradients, already reduced across
    ranks, in `.grad` of this rank's parameters.
    """

    def __init__(self, setup: EngineInputs) -> None:
        super().__init__(setup)
        self.load()
        if not setup.plan.is_forward_only:
            self._build_optimizer()

    def _build_optimizer(self) -> None:
        setup = self.setup
        self._parameters = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and local_part(parameter).numel()
        }
        # Give the optimizer plain tensor views of the shards. bitsandbytes' optimizers do not accept DTensors, and
        # torch's optimizers are slower on DTensors.
        self._shards = {name: local_part(parameter) for name, parameter in self._parameters.items()}
        # With optimizer offload, keep CPU copies of the parameter shards, and CPU buffers for their gradients.
        self._host_gradients: dict[str, Tensor] = {}
        if setup.plan.offload == "optimizer":
            for name, shard in self._shards.items():
                self._shards[name] = host_buffer(shard.shape, shard.dtype, setup.device).copy_(shard)
                self._host_gradients[name] = host_buffer(shard.shape, shard.dtype, setup.device)
        groups = parameter_groups(self._shards, setup.optimizer, decoder_layers(self.model)[0])
        fused = fused_operations(setup.plan.kernels)
        self._optimizer = make_optimizer(groups or [{"params": []}], setup.optimizer, setup.plan.precision, fused)

    @abstractmethod
    def load(self) -> None:
        """Load this rank's share of the weights into the model, and apply the engine's parallelism."""

    def copies(self, name: str) -> int:
        """Return the number of ranks that hold a copy of any one element of the parameter `name`."""
        layout = self.setup.plan.layout
        return layout.devices // layout.shard

    def first_element(self, name: str) -> int:
        """Return the offset of this rank's shard within the flattened parameter."""
        return 0

    def optimizer_shards(self) -> list[OptimizerShard]:
        return shards_of(self._optimizer, self.first_element)

    def clear_gradients(self) -> None:
        self.model.zero_grad()

    @torch.no_grad()
    def update(
        self, learning_rate: float, loss_scale: float, losses: Tensor, tower_norm: Tensor | None = None
    ) -> Tensor:
        gradients = {
            name: local_part(parameter.grad)
            for name, parameter in self._parameters.items()
            if parameter.grad is not None
        }
        norm = global_norm(gradients, self.copies, losses)
        if tower_norm is not None:
            norm = (norm**2 + tower_norm.to(norm) ** 2).sqrt()
        norm = norm / loss_scale
        self.setup.activity.start()
        self._step(gradients, learning_rate, clipping_divisor(norm, self.setup.clip) * loss_scale)
        self.setup.activity.stop()
        self.clear_gradients()
        return norm

    def _step(self, gradients: dict[str, Tensor], learning_rate: float, divisor: Tensor) -> None:
        if self._host_gradients:
            gradients = {
                name: self._host_gradients[name].copy_(gradients[name], non_blocking=True) for name in gradients
            }
            # This is the update's only host-device sync. It also waits for the non-blocking gradient copies above.
            divisor = divisor.cpu()
        for name, gradient in gradients.items():
            self._shards[name].grad = gradient
        set_learning_rate(self._optimizer, learning_rate)
        step_if_finite(self._optimizer, divisor)
        self._optimizer.zero_grad()
        if self._host_gradients:
            for name in gradients:
                local_part(self._parameters[name]).copy_(self._shards[name], non_blocking=True)
