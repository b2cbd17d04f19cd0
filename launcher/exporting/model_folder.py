"""Writing the result as a folder that plain transformers or PEFT loads. Tensors are gathered as they are written."""

import copy
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.exporting.carried_files import carry_files
from launcher.exporting.serving import Serving, has_whole_embeddings
from launcher.model.adapter_keys import keys_for_peft
from launcher.model.adapters import peft_keys
from launcher.model.builder import build_model
from launcher.model.checkpoint_keys import to_checkpoint_keys
from launcher.model.configuration import configure
from launcher.model.experts.lora import factors_in_peft
from launcher.model.published_weights import PublishedWeights
from launcher.model.skeleton import decoder_layers, embedding_names
from launcher.model.spec import ModelSpec
from launcher.model.towers import PROCESSOR_FILES, is_image_text, is_within
from launcher.runs.checkpoints.state import trainable_shapes
from launcher.runs.checkpoints.tensor_writer import TensorWriter, header_room

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 5 * 10**9
# Gives one whole parameter or buffer, by its name in the model that `build_model` makes.
Read = Callable[[str], Tensor]


class ModelFolderWriter:
    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        self._spec = spec
        self._dtype = dtype
        self._model = build_model(spec, dtype)
        self._parameters = dict(self._model.named_parameters())
        self.trainable_shapes = trainable_shapes(self._model)
        if spec.adapter:
            whole = embedding_names(self._model) if has_whole_embeddings(spec) else []
            self._names = [name for name, p in self._parameters.items() if p.requires_grad or name in whole]
        else:
            buffers = dict(self._model.named_buffers())
            self._names = [name for name in self._model.state_dict() if name in self._parameters or name in buffers]

    @property
    def bytes(self) -> int:
        count = sum(self._parameters[name].numel() for name in self._names if name in self._parameters)
        if self._spec.adapter:
            return count * 4
        published = self._spec.published_weights(self._spec.source.weight_files())
        return count * self._dtype.itemsize + published.other_bytes(self._dtype)

    def assist(self, read: Read) -> None:
        """Take part in the gathers of `write`, on a rank that does not write."""
        for name in self._names:
            read(name)

    def write(self, read: Read, folder: Path, serving: Serving) -> None:
        tokenizer = serving.tokenizer
        if self._spec.adapter:
            self._write_adapter(read, folder, self._spec.adapter.config)
        else:
            self._write_model(read, folder, serving.new_token_ids(self._spec))
        (folder / "generation_config.json").write_text(json.dumps(serving.generation_settings(self._spec), indent=2))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        carry_files(self._spec, folder, tokenizer)
        if is_image_text(self._model.config) and not any((folder / name).exists() for name in PROCESSOR_FILES):
            log.warning(
                "no processor files of %s are at hand, so the result lacks them.", self._spec.source.repository.name
            )
        for note in serving.adapter_notes(self._spec):
            log.warning("%s", note)

    def _write_adapter(self, read: Read, folder: Path, config: Any) -> None:
        # PEFT reads a single file.
        factors, saved_name = factors_in_peft(self._model), peft_keys(self._model)
        keys = keys_for_peft(self._spec.published(), config, [saved_name(name) for name in self._names])
        writer = TensorWriter(folder, "adapter_model", math.inf, header_room(keys.values()))
        for name in self._names:
            writer.add(keys[saved_name(name)], factors[name].to_peft(read(name)) if name in factors else read(name))
        writer.finish()
        config, repository = copy.deepcopy(config), self._spec.source.repository
        config.base_model_name_or_path, config.revision = repository.name, repository.revision
        config.inference_mode = True
        config.save_pretrained(folder)
        if self._spec.changes_config():
            # Not beside the adapter, where transformers would take the folder for a whole model.
            configure(self._spec.source, self._spec.settings).save_pretrained(folder / "base_config")

    def _write_model(self, read: Read, folder: Path, new_ids: dict[str, int]) -> None:
        writer = TensorWriter(folder, "model", _MAX_FILE_BYTES)
        for key, tensor in self._stored_tensors(read):
            writer.add(key, tensor)
        writer.finish()
        config = self._model.config
        config.dtype, config.architectures = self._dtype, [type(self._model).__name__]
        for part in (config, config.get_text_config()):
            for key, token in new_ids.items():
                listed = getattr(part, key, None)
                setattr(part, key, list(dict.fromkeys([*listed, token])) if isinstance(listed, list) else token)
        config.save_pretrained(folder)

    def _stored_tensors(self, read: Read) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors under their keys, and then those of the base model that were not loaded."""
        published = self._spec.published_weights(self._spec.source.weight_files())
        has_towers = is_image_text(self._model.config)
        for tensors in self._by_layer(read, published):
            yield from (
                published.as_stored(tensors) if has_towers else to_checkpoint_keys(self._model, tensors)
            ).items()
        # Within a text model's layers, those are masks and tables that transformers no longer stores.
        prefix, layers = decoder_layers(self._model)
        prefixes = (prefix, prefix.partition(".")[2])
        loaded = [] if has_towers else [f"{one}.{index}" for one in prefixes for index in range(len(layers))]
        yield from ((key, tensor) for key, tensor in published.others(self._dtype) if not is_within(key, loaded))

    def _by_layer(self, read: Read, published: PublishedWeights) -> Iterator[dict[str, Tensor]]:
        """Read the tensors a layer at a time, since a checkpoint may fuse several of a layer's into one."""

        def layer_of(name: str) -> str:
            return next((part for part in name.split(".") if part.isdigit()), name)

        def dtype_of(name: str) -> torch.dtype | None:
            if name not in self._parameters:
                return None
            return torch.float32 if published.keeps_fp32(name) else self._dtype

        for _, names in itertools.groupby(self._names, layer_of):
            yield {name: read(name).to("cpu", dtype_of(name)) for name in names}
