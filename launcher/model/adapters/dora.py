"""DoRA: LoRA sets the direction of each row of an adapted weight, and a trained magnitude sets the row's norm."""

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from launcher.model.weights.formats.modules import QuantizedLinear

MAGNITUDE = "lora_magnitude_vector"


def row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)


def dora_forward(layer: LoraLayer, inputs: Tensor, dropped: Tensor, update: Tensor) -> Tensor:
    """Return the output of a DoRA layer, as PEFT defines it: [..., out_features].

    inputs: the layer's input, [..., in_features].
    dropped: `inputs` after LoRA's dropout.
    update: the LoRA branch's output, scaling × B(A(dropped)), [..., out_features].
    """
    base = layer.base_layer
    scale = getattr(layer, MAGNITUDE)["default"].weight / _adapted_norms(layer)
    frozen = base(inputs)
    rescaled = frozen if dropped is inputs else base(dropped.to(inputs.dtype))
    rescaled = rescaled if base.bias is None else rescaled - base.bias.to(frozen.dtype)
    # Compute `scale * x` as `x + (scale - 1) * x`. `scale` is near 1, so rounding `scale` itself to 16 bits would lose
    # most of its difference from 1.
    return frozen + (update + (scale - 1).to(update.dtype) * (rescaled + update)).to(frozen.dtype)


@torch.no_grad()
def _adapted_norms(layer: LoraLayer) -> Tensor:
    """Return the norm of each row of the adapted weight W + BA, as [out_features], without materializing W + BA.

    For a row w of W and the matching row b of B, |w + bA|² = |w|² + b·(2 w Aᵀ + b A Aᵀ). As in the DoRA paper, no
    gradient flows through the norms.
    """
    base = layer.base_layer
    down = layer.lora_A["default"].weight.float()
    up = layer.lora_B["default"].weight.float() * layer.scaling["default"]
    if isinstance(base, QuantizedLinear):
        weight = base.matrix(base.weight)
    else:
        weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    with torch.autocast(weight.device.type, enabled=False):
        across = 2 * (weight @ down.T.to(weight.dtype)).float() + up @ (down @ down.T)
        return (row_norms(weight).square() + (up * across).sum(1)).sqrt()
