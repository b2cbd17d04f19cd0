"""The update, for engines whose gradients end up beside the weights that a rank holds."""

from abc import abstractmethod

import torch
from torch import Tensor

from launcher.engines.base import Engine, EngineInputs, local_part
from launcher.engines.optim.clipping import clipping_divisor, global_norm
from launcher.engines.optim.optimizers import make_optimizer, parameter_groups, set_learning_rate, step_if_finite
from launcher.engines.optim.shard import OptimizerShard, Segment
from launcher.hardware.transfers import host_buffer
from launcher.model.skeleton import decoder_layers
from launcher.parallel.plans import fused_operations

# Tells the watchdog that a rank which is stuck here is waiting for another.
WAITS_FOR_OTHER_RANKS = True


class LocalUpdateEngine(Engine):
    def __init__(self, setup: EngineInputs) -> None:
        super().__init__(setup)
        self.load()
        # Plain views of the shards: bitsandbytes cannot take DTensors, and torch is quicker without them.
        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad and local_part(p).numel()}
        self._parameters = trainable
        self._pieces = {name: local_part(parameter) for name, parameter in trainable.items()}
        # Where the host takes the step, it has buffers for the gradients, and the pieces are its own copies.
        self._host_gradients: dict[str, Tensor] = {}
        if setup.plan.offload == "optimizer":
            for name, piece in self._pieces.items():
                self._pieces[name] = host_buffer(piece.shape, piece.dtype, setup.device).copy_(piece)
                self._host_gradients[name] = host_buffer(piece.shape, piece.dtype, setup.device)
        groups = parameter_groups(self._pieces, setup.optimizer, decoder_layers(self.model)[0])
        fused = fused_operations(setup.plan.kernels)
        self._optimizer = make_optimizer(groups or [{"params": []}], setup.optimizer, setup.plan.precision, fused)

    @abstractmethod
    def load(self) -> None:
        """Give the model this rank's weights, and wrap it."""

    def copies(self, name: str) -> int:
        """Count the ranks that hold each element of a parameter."""
        layout = self.setup.plan.layout
        return layout.devices // layout.shard

    def first_element(self, name: str) -> int:
        """Say where this rank's piece of a parameter starts, when both are flattened."""
        return 0

    def optimizer_shards(self) -> list[OptimizerShard]:
        return [
            OptimizerShard(piece, [Segment(name, self.first_element(name), 0, piece.numel())], self._optimizer, group)
            for group in self._optimizer.param_groups
            for name, piece in zip(group.get("names", []), group["params"], strict=True)
        ]

    def clear_gradients(self) -> None:
        self.model.zero_grad()

    @torch.no_grad()
    def update(self, learning_rate: float, loss_scale: float, losses: Tensor) -> Tensor:
        gradients = {name: local_part(p.grad) for name, p in self._parameters.items() if p.grad is not None}
        norm = global_norm(gradients, self.copies, losses) / loss_scale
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
            divisor = divisor.cpu()  # The one wait: it is queued behind those copies.
        for name, gradient in gradients.items():
            self._pieces[name].grad = gradient
        set_learning_rate(self._optimizer, learning_rate)
        step_if_finite(self._optimizer, divisor)
        self._optimizer.zero_grad()
        if self._host_gradients:
            for name in gradients:
                local_part(self._parameters[name]).copy_(self._pieces[name], non_blocking=True)
