"""Finding the LoRA layers whose frozen module is a plain matmul."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.hardware.devices import compute_dtype
from launcher.kernels.lora import FrozenLinear, lora_linear
from launcher.kernels.selection import FusedKernels
from launcher.model.adapters.lora import is_adapter_on
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.fusing.base import Fusion
from launcher.model.weights.formats.modules import QuantizedLinear


def as_lora(layer: Any) -> Fusion | None:
    if not isinstance(layer, LoraLayer) or layer.use_dora["default"] or layer.lora_B["default"].bias is not None:
        return None
    matrix = _matrix_of(layer.base_layer)
    return Fusion(None, partial(_fuse, layer, matrix)) if matrix else None


def _matrix_of(base: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Give the function from a module's weight to its [outputs, inputs] matrix, unless it has a forward of its own."""
    if isinstance(base, QuantizedLinear):
        return base.matrix
    return {nn.Linear.forward: torch.detach, Conv1D.forward: torch.t}.get(type(base).forward)


def _fuse(layer: Any, matrix: Callable[[Tensor], Tensor], kernels: FusedKernels) -> None:
    def fused(unfused: Forward, inputs: Tensor) -> Tensor:
        if not is_adapter_on(layer):
            return unfused(inputs)
        base, a, b = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
        inputs = inputs.to(compute_dtype(inputs))
        dropped = layer.lora_dropout["default"](inputs)
        frozen = FrozenLinear(base.weight, base.bias, matrix)
        return lora_linear(inputs, None if dropped is inputs else dropped, frozen, a, b, layer.scaling["default"])

    wrap_forward(layer, fused)
