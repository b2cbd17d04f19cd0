"""The optimizers. Each is elementwise, so it can run on a rank's shards of the weights."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from launcher.engines.optim.compensated import KahanOptimizer
from launcher.kernels import KAHAN_UPDATE
from launcher.recipe.schema import OptimizerSection
from launcher.utils.libraries import load_bitsandbytes


def grouped_names(tensors: dict[str, Tensor], optimizer: str, layers: str) -> dict[tuple[bool, bool], list[str]]:
    """Group the parameters' names by a pair of booleans: (is a matrix, must keep fp32 state under adamw8bit).

    The second boolean is True only under adamw8bit, for parameters outside the decoder layers. `layers` is the name
    prefix of the decoder layers, such as "model.layers".
    """
    names: dict[tuple[bool, bool], list[str]] = {}
    for name, tensor in tensors.items():
        is_outer = optimizer == "adamw8bit" and not name.startswith(f"{layers}.")
        names.setdefault((tensor.ndim > 1, is_outer), []).append(name)
    return names


def parameter_groups(tensors: dict[str, Tensor], settings: OptimizerSection, layers: str) -> list[dict[str, Any]]:
    """Make an optimizer's parameter groups.

    Weight decay applies only to matrices. Under adamw8bit, only the decoder layers' parameters get 8-bit state.
    """
    groups = []
    for (is_matrix, is_outer), names in grouped_names(tensors, settings.name, layers).items():
        options = {"weight_decay": settings.weight_decay if is_matrix else 0.0, "is_outer": is_outer}
        groups.append({"names": names, "params": [tensors[name] for name in names], **options})
    return groups


def make_optimizer(
    groups: list[dict[str, Any]], settings: OptimizerSection, precision: str, fused: Collection[str] = ()
) -> torch.optim.Optimizer:
    """Make the recipe's optimizer with a learning rate of 0, which the caller sets before each step.

    `fused` holds the names of the operations for which the plan chose a fused kernel.
    """
    if precision == "bf16-pure":
        return KahanOptimizer(groups, settings, uses_triton=KAHAN_UPDATE in fused)
    if settings.name == "sgd":
        return torch.optim.SGD(groups, lr=0.0, fused=True)
    betas = settings.resolved_betas
    if settings.name == "adamw":
        # Use the fused AdamW, because torch's other implementations make temporary copies of the optimizer state.
        return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=settings.eps, fused=True)
    if settings.name == "lion":
        return load_bitsandbytes().optim.Lion(groups, lr=0.0, betas=betas)

    class AdamW8bit(load_bitsandbytes().optim.AdamW8bit):  # type: ignore[misc]
        """8-bit AdamW that keeps fp32 state for parameters outside the decoder layers, such as the embedding.

        In 8 bits, the second moment of a rare token's embedding would round to zero.
        """

        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
            return super().get_config(gindex, pindex, group) | {"optim_bits": 32 if group.get("is_outer") else 8}

    return AdamW8bit(groups, lr=0.0, betas=betas, eps=settings.eps)


def step_if_finite(optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
    """Divide the gradients by `divisor` and step, or skip the step if `divisor` is not finite.

    A fused optimizer divides and skips on the device, through the `grad_scale` and `found_inf` attributes that torch's
    GradScaler would set. For any other optimizer, `divisor` is read on the host, which costs a sync.
    """
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.grad is not None]
    if not tensors:
        return
    if optimizer.defaults.get("fused"):
        divisor = divisor.to(tensors[0].device, torch.float32)
        vars(optimizer).update(grad_scale=divisor, found_inf=(~divisor.isfinite()).float())
        optimizer.step()
        return
    host_divisor = float(divisor)
    if not math.isfinite(host_divisor):
        return
    if host_divisor != 1:
        for tensor in tensors:
            tensor.grad.div_(host_divisor)
    optimizer.step()


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
