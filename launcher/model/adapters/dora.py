"""DoRA: a trained length for each row of an adapted weight, whose direction LoRA sets."""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from launcher.model.weights.formats.modules import QuantizedLinear

MAGNITUDE = "lora_magnitude_vector"


def row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)


def dora_forward(layer: Any, inputs: Tensor, dropped: Tensor, update: Tensor) -> Tensor:
    """Give PEFT's DoRA output. `update` is LoRA's, from the inputs after dropout."""
    base = layer.base_layer
    scale = getattr(layer, MAGNITUDE)["default"].weight / _adapted_norms(layer)
    frozen = base(inputs)
    rescaled = frozen if dropped is inputs else base(dropped.to(inputs.dtype))
    rescaled = rescaled if base.bias is None else rescaled - base.bias.to(frozen.dtype)
    # The scale is near 1, so its distance from 1 keeps more digits in 16 bits.
    return frozen + (update + (scale - 1).to(update.dtype) * (rescaled + update)).to(frozen.dtype)


@torch.no_grad()
def _adapted_norms(layer: Any) -> Tensor:
    """Give the rows' norms of W + BA without making that matrix. As in the paper, they pass on no gradient."""
    base, down = layer.base_layer, layer.lora_A["default"].weight.float()
    up = layer.lora_B["default"].weight.float() * layer.scaling["default"]
    if isinstance(base, QuantizedLinear):
        weight = base.matrix(base.weight)
    else:
        weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    with torch.autocast(weight.device.type, enabled=False):
        across = 2 * (weight @ down.T.to(weight.dtype)).float() + up @ (down @ down.T)
        return (row_norms(weight).square() + (up * across).sum(1)).sqrt()
