"""The initial value of each tensor: from the base checkpoint, from an existing adapter, or newly initialized."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.errors import BadInput
from launcher.model.adapters.config import Adapter
from launcher.model.adapters.dora import MAGNITUDE, row_norms
from launcher.model.adapters.lora import first_value
from launcher.model.adapters.names import is_adapter, peft_keys, stock_name
from launcher.model.experts.lora import factors_in_peft
from launcher.model.skeleton import embedding_names, parameter_aliases
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_within, text_only_name
from launcher.model.weights.files import ALL, TensorFiles
from launcher.model.weights.formats.base import WeightFormat
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.modules import weight_formats

_BAND_ROWS = 1024


class InitialValues:
    """Provides the value that each of `model`'s tensors has at the start of training.

    The constructor checks that the weight files fit `model`. Weights that need quantizing are quantized on `device`.
    """

    def __init__(
        self, spec: ModelSpec, model: PreTrainedModel, files: list[Path], seed: int, device: torch.device
    ) -> None:
        self._published = spec.published_weights(files)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        self._transposed = {name for name, module in model.named_modules() if isinstance(module, Conv1D)}
        self._formats = weight_formats(model)
        self._factors = factors_in_peft(model)
        self._has_added_tokens = bool(spec.new_tokens)
        self._seed = seed
        self._device = device
        self._adapter_keys: dict[str, str] = {}
        if spec.adapter and spec.adapter.weights:
            self._adapter = TensorFiles([spec.adapter.weights])
            self._match_adapter(model, spec.adapter, spec.traits.towers)

    def parameter(self, name: str, rows: slice = ALL) -> Tensor:
        """Return some rows of a parameter's initial value. The caller must move it to the right device and dtype."""
        if name in self._adapter_keys:
            return self._from_adapter(name, rows)
        if f".{MAGNITUDE}." in name:
            return row_norms(self._frozen_weight(name.partition(f".{MAGNITUDE}.")[0]))[rows]
        if is_adapter(name):
            return first_value(name, self._shapes[name], self._seed)[rows]
        if name in self._formats:
            return self._quantized(stock_name(name), self._formats[name])[rows]
        if self._shapes[name] != self._published.shape(stock_name(name)):
            return _grown(self._published.read(name), range(self._shapes[name][0])[rows])
        return self._published.read(stock_name(name), rows)

    def _from_adapter(self, name: str, rows: slice) -> Tensor:
        key = self._adapter_keys[name]
        if name in self._factors:
            return self._factors[name].from_peft(self._adapter.read(key))[rows]
        if self._adapter.shapes[key] != self._shapes[name]:
            return _grown(self._adapter.read(key), range(self._shapes[name][0])[rows])
        return self._adapter.read(key, rows)

    def buffer(self, name: str, built: Tensor) -> Tensor:
        """Return a buffer's value from the checkpoint, or else `built`, the value that the model's constructor set."""
        if name not in self._published:
            return built
        stored = self._published.read(name)
        return stored.to(torch.promote_types(stored.dtype, built.dtype), copy=True)

    def _frozen_weight(self, module: str) -> Tensor:
        """Return the frozen base weight of the LoRA layer `module`, as [outputs, inputs].

        The result has the same rounding error as in training: the weight is cast to its training dtype, or, if training
        quantizes it, quantized and then dequantized.
        """
        name = f"{module}.base_layer.weight"
        weight = self.parameter(name)
        if name in self._formats:
            return self._formats[name].dequantize(weight)
        return (weight.T if f"{module}.base_layer" in self._transposed else weight).to(self._dtypes[name])

    def _quantized(self, name: str, weight_format: WeightFormat | ByExpert) -> Tensor:
        """Return a quantized weight as a flat uint8 tensor.

        If the checkpoint already stores the weight in `weight_format`, it is copied. Otherwise it is quantized now.
        """
        if isinstance(weight_format, ByExpert):
            return weight_format.regrouped(self._quantized(name, weight_format.whole))
        if stored := self._published.read_quantized(name, weight_format.stored_as):
            return weight_format.adopt(name, stored)
        if not isinstance(weight_format, FourBit):
            raise BadInput(f"{name} is not quantized, though the model's config.json says so. Check that file.")
        return weight_format.quantize(self._published.read(name, dtype=weight_format.dtype), self._device)

    def _match_adapter(self, model: PreTrainedModel, adapter: Adapter, towers: Collection[str]) -> None:
        """Find each parameter's key in the adapter's file. Refuse missing keys, extra keys and wrong shapes."""
        files = self._adapter
        aliases = parameter_aliases(model)
        saved_name = peft_keys(model)
        embeddings = embedding_names(model)
        spellings = {read: key for key, read in adapter.respelt.items()}
        allowed = [
            name for name in aliases if is_adapter(name) or name in embeddings or is_within(name, adapter.whole_modules)
        ]
        unmatched = dict(files.shapes)
        for name in allowed:
            keys = [spellings.get(key, key) for key in map(saved_name, aliases[name])]
            keys = [key for key in dict.fromkeys([*keys, *map(text_only_name, keys)]) if key in unmatched]
            shapes: list[tuple[int, ...]] = [unmatched.pop(key) for key in keys]
            # The adapter's file may omit the embeddings, but it must have every LoRA tensor. Record a missing LoRA
            # tensor as having the shape `()`, so that the shape check below fails and reports it.
            # The exception is LoRA that `method.vision=all` has just added to a vision tower.
            is_new = is_within(name, towers) and not is_within(name, adapter.modules)
            if not shapes and is_adapter(name) and not is_new:
                shapes = [()]
            wanted = self._factors[name].shape(self._shapes[name]) if name in self._factors else self._shapes[name]
            # If this run adds tokens, accept an embedding table in the adapter's file that has fewer rows than the
            # model's. The table is enlarged when it is loaded.
            if self._has_added_tokens and name in embeddings:
                shapes = [(max(shape[0], wanted[0]), *shape[1:]) for shape in shapes]
            if any(shape != wanted for shape in shapes):
                advice = " Give the model.special_tokens that it was trained with." if name in embeddings else ""
                raise BadInput(
                    f"the adapter in {files.folder} does not fit this model: for {saved_name(name)} it has "
                    f"{shapes[0] or 'nothing'}, and the model takes {tuple(wanted)}.{advice}"
                )
            if any(not torch.equal(files.read(keys[0]), files.read(key)) for key in keys[1:]):
                raise BadInput(f"the adapter in {files.folder} unties {' and '.join(aliases[name])}. Merge it first.")
            if keys:
                self._adapter_keys[name] = keys[0]
        if unmatched:
            raise BadInput(f"the adapter in {files.folder} has {min(unmatched)}, for which this model has no place.")


def _grown(stored: Tensor, rows: range) -> Tensor:
    """Return the given `rows` of the embedding table `stored`, after enlarging it for added tokens.

    Each new row is the mean of the stored rows, so that the added tokens barely change the model's predictions.
    """
    mean = sum(band.sum(0, dtype=torch.float64) for band in stored.split(_BAND_ROWS)) / len(stored)
    old = stored[rows.start : rows.stop]
    return torch.cat([old, torch.as_tensor(mean).to(old.dtype).expand(len(rows) - len(old), *old.shape[1:])])
