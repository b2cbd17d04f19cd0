"""Replacing a model's linear modules and fused experts with versions that hold quantized, frozen weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from launcher.model.experts.sites import experts_in, named_projections
from launcher.model.forward.wrapping import wrap_forward
from launcher.model.skeleton import expert_modules
from launcher.model.weights.formats.base import Quantization, WeightFormat
from launcher.model.weights.formats.by_expert import ByExpert


def _empty(weight_format: WeightFormat | ByExpert) -> nn.Parameter:
    return nn.Parameter(torch.empty(weight_format.nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)


class QuantizedLinear(nn.Module):
    """A frozen linear module whose `weight` is a flat uint8 parameter in `weight_format`."""

    def __init__(self, weight_format: WeightFormat, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight_format = weight_format
        self.out_features, self.in_features = weight_format.shape
        self.weight = _empty(weight_format)
        self.bias = bias
        self.dequantizes_in_one_pass = False

    def matrix(self, weight: Tensor) -> Tensor:
        """Dequantize this module's `weight`, as [outputs, inputs]."""
        return self.weight_format.dequantize(weight, self.dequantizes_in_one_pass)

    def forward(self, inputs: Tensor) -> Tensor:
        out = _QuantizedMatmul.apply(inputs.to(self.weight_format.dtype), self.weight, self)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """A matmul with a quantized weight.

    It saves the weight parameter itself for the backward pass, not a view, because ZeRO-3 cannot free a saved view.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, linear: QuantizedLinear) -> Tensor:
        ctx.linear = linear
        ctx.save_for_backward(weight)
        return linear.weight_format.multiply(inputs, weight, linear.dequantizes_in_one_pass)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.linear.matrix(*ctx.saved_tensors), None, None


class _Dequantized(nn.Module):
    """A parametrization that dequantizes all of a layer's experts at once.

    It is the fallback in two cases: the experts module runs the model's own forward function instead of shardfit's, or
    the weight cannot be split by expert because two experts share a scale.
    """

    def __init__(self, weight_format: WeightFormat) -> None:
        super().__init__()
        self.weight_format = weight_format

    def forward(self, joined: Tensor) -> Tensor:
        return self.weight_format.dequantize(joined)


def quantize_skeleton(model: nn.Module, quantization: Quantization, dtype: torch.dtype) -> None:
    """Replace each weight that `quantization` lists with a flat uint8 parameter on the meta device.

    If the model gets an adapter, add the adapter before calling this.
    """
    format_of = partial(quantization.make_format, dtype=dtype)
    for name in quantization.linears:
        name = f"{name}.base_layer" if hasattr(model.get_submodule(name), "base_layer") else name
        old: Any = model.get_submodule(name)
        shape = old.weight.T.shape if isinstance(old, Conv1D) else old.weight.shape
        model.set_submodule(name, QuantizedLinear(format_of(shape, transposed=isinstance(old, Conv1D)), old.bias))
    projections = {
        (projection.owner, projection.attribute): (projection, experts.count)
        for experts in experts_in(model)
        for projection in experts.projections
    }
    for name in quantization.experts:
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        weight_format = format_of(model.get_parameter(name).shape)
        weight_format.check_size(f"the experts' {attribute}")
        projection, count = projections.get((module, attribute), (None, 1))
        if projection and weight_format.divides_among(count):
            projection.weight_format = ByExpert(weight_format, count)
            setattr(module, attribute, _empty(projection.weight_format))
        else:
            setattr(module, attribute, _empty(weight_format))
            parametrize.register_parametrization(module, attribute, _Dequantized(weight_format), unsafe=True)
    for experts in filter(dequantizes_all_experts, expert_modules(model)):
        wrap_forward(experts, _dequantizing_once)


def _dequantizing_once(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with parametrize.cached():
        return forward(*args, **kwargs)


def dequantizes_all_experts(module: nn.Module) -> bool:
    """Return whether `module` contains experts that are dequantized all at once, and not a few at a time."""
    return any(isinstance(part, _Dequantized) for part in module.modules())


def quantized_linears(layer: nn.Module) -> list[nn.Module]:
    """Return a layer's quantized linear modules, and the LoRA layers that wrap them."""
    return [module for module in layer.modules() if isinstance(getattr(module, "base_layer", module), QuantizedLinear)]


def weight_formats(model: nn.Module) -> dict[str, WeightFormat | ByExpert]:
    """Map the name of each quantized parameter to its format."""
    formats: dict[str, WeightFormat | ByExpert] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            formats[f"{name}.weight"] = module.weight_format
        elif isinstance(module, _Dequantized):
            formats[f"{name.removesuffix('.0')}.original"] = module.weight_format
    for name, (_, projection) in named_projections(model, experts_in(model)).items():
        if projection.weight_format:
            formats[name] = projection.weight_format
    return formats


def count_parameters(model: nn.Module) -> int:
    """Return the model's number of parameters. A quantized weight counts with its original number of elements."""
    packed = weight_formats(model)
    return sum(math.prod(packed[name].shape if name in packed else p.shape) for name, p in model.named_parameters())
