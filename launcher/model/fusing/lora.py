"""Fusing a LoRA layer's frozen matmul and its low-rank update into one autograd function."""

from collections.abc import Callable
from functools import partial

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


def as_lora(layer: LoraLayer | nn.Module) -> Fusion | None:
    """Return a `Fusion` that runs a LoRA layer's base matmul and low-rank update as one autograd function.

    Return None unless `layer` is LoRA, without DoRA or a LoRA bias, on a plain or quantized linear module.
    """
    if not isinstance(layer, LoraLayer) or layer.use_dora["default"] or layer.lora_B["default"].bias is not None:
        return None
    matrix = _matrix_of(layer.base_layer)
    return Fusion(None, partial(_fuse, layer, matrix)) if matrix else None


def _matrix_of(base: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a function that turns `base.weight` into an [outputs, inputs] matrix.

    Return None if `base` has a custom forward pass, which may be more than a matmul.
    """
    if isinstance(base, QuantizedLinear):
        return base.matrix
    return {nn.Linear.forward: torch.detach, Conv1D.forward: torch.t}.get(type(base).forward)


def _fuse(layer: LoraLayer, matrix: Callable[[Tensor], Tensor], kernels: FusedKernels) -> None:
    def fused(unfused: Forward, inputs: Tensor) -> Tensor:
        if not is_adapter_on(layer):
            return unfused(inputs)
        base = layer.base_layer
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        inputs = inputs.to(compute_dtype(inputs))
        dropped = layer.lora_dropout["default"](inputs)
        frozen = FrozenLinear(base.weight, base.bias, matrix)
        return lora_linear(inputs, None if dropped is inputs else dropped, frozen, a, b, layer.scaling["default"])

    wrap_forward(layer, fused)
