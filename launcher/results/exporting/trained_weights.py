"""Reading a trained model's weights one unsharded tensor at a time, with or without the adapter merged in."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from launcher.model.adapters.dora import MAGNITUDE, row_norms
from launcher.model.adapters.names import stock_name
from launcher.model.builder import build_model
from launcher.model.experts.lora import adapted_projections, factor_name, merged_weight
from launcher.model.spec import ModelSpec
from launcher.model.weights.formats.modules import weight_formats
from launcher.runs.checkpoints.state import values_of
from launcher.runs.checkpoints.store import Checkpoint


class TrainedWeights:
    """Reads a trained model's weights, one tensor at a time.

    The weights come from `checkpoint`. If that is None, they come from the files of the model or adapter that `spec`
    describes. `dtype` is the dtype that training computed in.
    """

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint | None, dtype: torch.dtype) -> None:
        self._published = spec.meta_model()
        self._model: Any = build_model(spec, dtype)
        self._values = values_of(spec, self._model, spec.source.weight_files(), checkpoint, 0, torch.device("cpu"))
        self._buffers = dict(self._model.named_buffers())
        self._formats = weight_formats(self._model)
        self._factors = {name: projection.factors for name, (_, projection) in adapted_projections(self._model).items()}
        # Maps a parameter's name in the plain transformers model to its name once PEFT has wrapped the model.
        self._wrapped = {stock_name(name): name for name, _ in self._model.named_parameters()}

    def is_changed(self, name: str) -> bool:
        """Return whether a tensor is changed by training, or by merging the adapter into it.

        `name` is the tensor's name in the plain transformers model, without PEFT's `.base_layer`.
        """
        if name not in self._wrapped:
            return False
        owner = self._model.get_submodule(name.rpartition(".")[0])
        is_adapted = name in self._factors or isinstance(owner, LoraLayer)
        return is_adapted or self._model.get_parameter(self._wrapped[name]).requires_grad

    def trained(self, name: str) -> Tensor:
        """Read a trained parameter or buffer, without merging the adapter. `name` is its name in the PEFT model."""
        return self._values.buffer(name, self._buffers[name]) if name in self._buffers else self._values.parameter(name)

    def merged(self, name: str) -> Tensor:
        """Read a tensor with the adapter merged in: W + scaling * B @ A.

        `name` is the tensor's name in the plain transformers model, without PEFT's `.base_layer`. Under QLoRA, W is the
        dequantized 4-bit weight that the adapter was trained with, and not the original weight.
        """
        wrapped_name = self._wrapped.get(name, name)
        weight = self.trained(wrapped_name)
        owner, _, attribute = name.rpartition(".")
        if weight_format := self._formats.get(wrapped_name):
            weight = weight_format.dequantize(weight)
            weight = weight.T if weight_format.transposed else weight
        if on_experts := self._factors.get(name):
            a, b = (self.trained(factor_name(name, half)) for half in ("lora_A", "lora_B"))
            return merged_weight(weight, a, b, on_experts)
        layer = self._model.get_submodule(owner)
        if not isinstance(layer, LoraLayer):
            return weight
        if attribute == "bias":
            if layer.lora_B["default"].bias is None:
                return weight
            return weight + layer.scaling["default"] * self.trained(f"{owner}.lora_B.default.bias")
        down = self.trained(f"{owner}.lora_A.default.weight")  # [rank, in_features]
        up = self.trained(f"{owner}.lora_B.default.weight")  # [out_features, rank]
        # GPT-2's Conv1D stores its weight as [in_features, out_features].
        is_transposed = isinstance(self._published.get_submodule(owner), Conv1D)
        merged = torch.addmm((weight.T if is_transposed else weight).float(), up, down, alpha=layer.scaling["default"])
        if layer.use_dora["default"]:
            merged *= (self.trained(f"{owner}.{MAGNITUDE}.default.weight") / row_norms(merged))[:, None]
        return merged.T.contiguous() if is_transposed else merged
