"""Updating bf16 weights with Kahan summation, which adds each update's rounding error to the next update."""

from typing import Any

import optimi
import torch
from torch import Tensor

from launcher.engines.optim.kinds import MOMENT_NAMES, OPTIMIZERS
from launcher.recipe.schema import OptimizerSection


class KahanOptimizer(torch.optim.Optimizer):
    """An optimizer that calls the Kahan-compensated update functions of the `optimi` library.

    optimi's own optimizer classes are not used, for two reasons. First, they keep one step count per parameter group.
    DeepSpeed may call `step` separately for each part of a group, which would advance that count too fast. Second, they
    lose the weight decay to bf16 rounding.
    """

    def __init__(self, groups: list[dict[str, Any]], settings: OptimizerSection, uses_triton: bool) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._settings = settings
        self._uses_triton = uses_triton
        self._moment_names = [MOMENT_NAMES[number] for number in OPTIMIZERS[settings.name].moments]

    def state_of(self, tensor: Tensor) -> dict[str, Tensor]:
        """Return a tensor's optimizer state, creating it on first use."""
        state = self.state[tensor]
        if not state:
            state |= {name: torch.zeros_like(tensor) for name in (*self._moment_names, "compensation")}
            state["step"] = torch.zeros((), dtype=torch.int32)
        return state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for tensor in group["params"]:
                if tensor.grad is not None:
                    self._update(tensor, group["lr"], group["weight_decay"])

    def _update(self, tensor: Tensor, rate: float, decay: float) -> None:
        settings = self._settings
        state = self.state_of(tensor)
        if decay:
            # Add the weight decay to the Kahan compensation, the buffer that carries rounding errors to later updates.
            # The decay is so small that subtracting it directly would leave a bf16 weight unchanged.
            state["compensation"].add_(tensor, alpha=-rate * decay)
        moments: list[Any] = [[state[name]] for name in self._moment_names] or [[None]]
        tensors = [tensor], [tensor.grad], *moments, [state["compensation"]]
        # optimi's Triton kernels use 32-bit indices, so a tensor of 2**31 elements or more cannot use them.
        is_fused = tensor.is_cuda and self._uses_triton and tensor.numel() < 2**31
        options = {"lr": rate, "weight_decay": 0, "kahan_sum": True, "triton": is_fused}
        betas = dict(zip(("beta1", "beta2"), settings.resolved_betas, strict=True))
        if settings.name == "adamw":
            optimi.adamw(*tensors, **options, **betas, eps=settings.eps, step=state["step"])
        elif settings.name == "lion":
            optimi.lion(*tensors, **options, **betas)
        else:
            optimi.sgd(*tensors, **options | {"triton": False}, momentum=0, dampening=False, decouple_wd=True)
