"""Writing a trained model's weights in the format that transformers or PEFT loads.

Tensors are read and written a layer at a time, so no process holds the whole model. At the end of training, reading a
tensor is an all-gather: one rank calls `write` while all other ranks call `assist`, which reads in the same order.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from launcher.errors import RunFailed
from launcher.model.adapters.keys import keys_for_peft
from launcher.model.adapters.names import is_adapter, peft_keys, stock_name
from launcher.model.builder import build_model
from launcher.model.experts.lora import factors_in_peft
from launcher.model.result_record import ResultRecord
from launcher.model.skeleton import decoder_layers, embedding_names
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_image_text, is_within
from launcher.model.weights.checkpoint_keys import to_checkpoint_keys
from launcher.model.weights.initial import InitialValues
from launcher.model.weights.pretrained import PublishedWeights
from launcher.results.exporting.adapter_notes import config_for_servers, has_whole_embeddings
from launcher.results.exporting.config_file import write_base_config, write_model_config
from launcher.results.exporting.rounding import rounded_stochastically
from launcher.runs.checkpoints.state import trainable_shapes
from launcher.runs.checkpoints.tensor_writer import TensorWriter, header_room
from launcher.utils.model_files import BASE_CONFIG, CONFIG

if TYPE_CHECKING:
    from peft import LoraConfig

_MAX_FILE_BYTES = 5 * 10**9
# A function that returns an unsharded parameter or buffer, given its name in the model that `build_model` makes.
Read = Callable[[str], Tensor]


class NotFinite(RunFailed):
    """A weight of the model that is being written has NaN or infinite values."""


class ModelFolderWriter:
    """Writes a model's weights to a folder: only the adapter if `spec` has one, or else the full model in `dtype`.

    `rounds_without_bias` is called with each parameter's name. If it returns True, that parameter is cast to `dtype`
    with stochastic rounding instead of round-to-nearest.
    """

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, rounds_without_bias: Callable[[str], bool] = lambda name: False
    ) -> None:
        self._rounds_without_bias = rounds_without_bias
        self._not_finite: list[str] = []
        self._spec = spec
        self._dtype = dtype
        self._model = build_model(spec, dtype)
        self._parameters = dict(self._model.named_parameters())
        self.trainable_shapes = trainable_shapes(self._model)
        if spec.adapter:
            whole = embedding_names(self._model) if has_whole_embeddings(spec) else []
            whole += spec.adapter.whole_modules
            self._names = [name for name in self._parameters if is_adapter(name) or is_within(name, whole)]
        else:
            buffers = dict(self._model.named_buffers())
            self._names = [name for name in self._model.state_dict() if name in self._parameters or name in buffers]

    @property
    def bytes(self) -> int:
        """The size in bytes of the weights that `write` will write. An adapter's weights are counted in fp32."""
        count = sum(self._parameters[name].numel() for name in self._names if name in self._parameters)
        if self._spec.adapter:
            return count * 4
        published = self._spec.published_weights(self._spec.source.weight_files())
        return count * self._dtype.itemsize + published.other_bytes(self._dtype)

    def frozen(self, name: str, initial: InitialValues) -> Tensor:
        """Return a parameter or buffer that training did not change."""
        return (
            initial.parameter(name) if name in self._parameters else initial.buffer(name, self._model.get_buffer(name))
        )

    def assist(self, read: Read) -> None:
        """On a rank that does not write, take part in the all-gathers that `write` issues on the writing rank."""
        for name in self._names:
            read(name)

    def write(self, read: Read, folder: Path, record: ResultRecord) -> None:
        """Write the weights and their config into `folder`.

        If a weight has NaN or infinite values, raise `NotFinite`, but only after reading every tensor. Raising earlier
        would leave the other ranks waiting in an all-gather.
        """
        if self._spec.adapter:
            self.write_adapter(read, folder)
            return
        self._not_finite.clear()
        self._write_model(read, folder, record)
        self._check_all_were_finite()

    def write_adapter(self, read: Read, folder: Path) -> None:
        """Do as `write` does for a model that has an adapter, which needs no record."""
        assert self._spec.adapter
        self._not_finite.clear()
        self._write_adapter(read, folder, self._spec.adapter.config, self._spec.adapter.whole_modules)
        self._check_all_were_finite()

    def _check_all_were_finite(self) -> None:
        if self._not_finite:
            raise NotFinite(f"{self._not_finite[0]} has values that are not finite in {self._dtype}.")

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        """Return `tensor` unchanged. If it is a parameter with NaN or infinite values, add `name` to `_not_finite`."""
        if name in self._parameters and tensor.numel():
            extremes = torch.stack(torch.aminmax(tensor)).to(self._dtype if self._spec.adapter else tensor.dtype)
            if not extremes.isfinite().all():
                self._not_finite.append(stock_name(name))
        return tensor

    def _write_adapter(self, read: Read, folder: Path, config: "LoraConfig", whole_modules: tuple[str, ...]) -> None:
        factors = factors_in_peft(self._model)
        saved_name = peft_keys(self._model)
        keys = keys_for_peft(self._spec.meta_model(), config, [saved_name(name) for name in self._names])
        # PEFT cannot read an adapter that is split over several files, so set no limit on the file's size.
        writer = TensorWriter(folder, "adapter_model", math.inf, header_room(keys.values()))
        for name in self._names:
            tensor = self._checked(name, read(name).cpu())
            writer.add(keys[saved_name(name)], factors[name].to_peft(tensor) if name in factors else tensor)
        writer.finish()
        config = config_for_servers(config)
        config.base_model_name_or_path = self._spec.source.repository.name
        config.revision = self._spec.source.repository.revision
        config.inference_mode = True
        config.modules_to_save = list(whole_modules) or None
        config.save_pretrained(folder)
        if self._spec.changes_config():
            write_base_config(folder / BASE_CONFIG, self._spec)

    def _write_model(self, read: Read, folder: Path, record: ResultRecord) -> None:
        writer = TensorWriter(folder, "model", _MAX_FILE_BYTES)
        for key, tensor in self._stored_tensors(read):
            writer.add(key, tensor)
        writer.finish()
        write_model_config(folder / CONFIG, self._spec, record, self._dtype, type(self._model).__name__)

    def _stored_tensors(self, read: Read) -> Iterator[tuple[str, Tensor]]:
        """Yield (key, tensor) for each tensor to write to the weight files.

        The model's own tensors come first. Then come the tensors in the base model's files that transformers never
        loads, which are copied over.
        """
        published = self._spec.published_weights(self._spec.source.weight_files())
        has_towers = is_image_text(self._model.config)
        for tensors in self._by_layer(read, published):
            stored = published.as_stored(tensors) if has_towers else to_checkpoint_keys(self._model, tensors)
            yield from stored.items()
            del stored  # Free this layer's tensors before the next layer is read.
        # Also copy the tensors in the base model's files that transformers does not load. In a text-only model, skip
        # those inside the decoder layers: they are obsolete buffers, such as attention masks, which transformers now
        # computes at run time.
        prefix, layers = decoder_layers(self._model)
        prefixes = (prefix, prefix.partition(".")[2])
        loaded = [] if has_towers else [f"{stem}.{index}" for stem in prefixes for index in range(len(layers))]
        yield from ((key, tensor) for key, tensor in published.others(self._dtype) if not is_within(key, loaded))

    def _by_layer(self, read: Read, published: PublishedWeights) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors one layer at a time, as a dict by name.

        A layer's tensors are needed together, because the weight files may store several of them fused into one.
        """

        def layer_of(name: str) -> str:
            return next((part for part in name.split(".") if part.isdigit()), name)

        def as_stored(name: str) -> Tensor:
            tensor = read(name).cpu()
            if name not in self._parameters:
                return tensor
            dtype = torch.float32 if published.keeps_fp32(name) else self._dtype
            is_unbiased = self._rounds_without_bias(name)
            return self._checked(name, rounded_stochastically(name, tensor, dtype) if is_unbiased else tensor.to(dtype))

        for _, names in itertools.groupby(self._names, layer_of):
            yield {name: as_stored(name) for name in names}
