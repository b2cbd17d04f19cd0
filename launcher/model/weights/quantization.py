"""Deciding which weights are quantized on the device, from the training method and the checkpoint's format."""

import re
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from launcher.errors import BadInput, Refusal
from launcher.model.adapters.targets import layer_linears
from launcher.model.skeleton import expert_weights
from launcher.model.source import ModelSource
from launcher.model.traits import Flow
from launcher.model.weights.checkpoint_keys import find_origins
from launcher.model.weights.formats.base import Quantization
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.storage import Fp8Storage, Storage, storage_of


def stored_settings(source: ModelSource) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config`. An image-text model may keep it in its text config."""
    config = source.config()
    return dict(
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
        or {}
    )


def quantization_of(source: ModelSource, method: str, model: PreTrainedModel, flow: Flow) -> Quantization | None:
    """Decide which weights to quantize and in which format, or return None if no weight is quantized.

    Two kinds of linear module are left unquantized: those that the model never calls, and those whose input it casts to
    `weight.dtype`, which is uint8 for a quantized weight. `flow` names both.
    """
    stored = stored_settings(source)
    name = source.repository.name
    storage = storage_of(stored)
    experts = tuple(expert_weights(model))
    if storage and "fp4" in (stored.get("expert_dtype"), getattr(model.config, "expert_dtype", None)):
        raise Refusal("unsupported", f"{name} has FP4 experts among its FP8 weights. Name a model in one format.")
    if storage or not stored:
        _check_not_otherwise_quantized(source, storage)
        kept = flow.uncalled | flow.cast_to_weight
        called = tuple(linear for linear in layer_linears(model) if linear not in kept)
        if method == "qlora":
            return Quantization(called, experts, FourBit)
        return _as_stored(source, storage, model, called, experts) if storage and method == "lora" else None
    if not stored.get("load_in_4bit"):
        kind = "8 bits" if stored.get("load_in_8bit") else stored.get("quant_method")
        kind = kind or (f"{stored['bits']} bits, as MLX does it" if "bits" in stored else "an unknown format")
        raise Refusal("unsupported", f"{name} is quantized to {kind}. Name the model that it was made from.")
    if method != "qlora":
        raise BadInput(f"{name} is stored in 4 bits, so it needs method=qlora.")
    skipped = stored.get("llm_int8_skip_modules") or []
    linears = [linear for linear in layer_linears(model) if not any(f".{part}." in f".{linear}." for part in skipped)]
    if broken := flow.cast_to_weight.intersection(linears):
        raise Refusal(
            "unsupported",
            f"{name} stores {min(broken)} in 4 bits, but the model casts that module's input to the dtype of its "
            "weight, which is then uint8. Name the model that it was made from.",
        )
    kind = stored.get("bnb_4bit_quant_type", "fp4")
    nested = bool(stored.get("bnb_4bit_use_double_quant"))
    return Quantization(tuple(linears), experts, partial(FourBit, kind=kind, nested=nested))


def _check_not_otherwise_quantized(source: ModelSource, storage: Storage | None) -> None:
    """Refuse checkpoints quantized by ModelOpt or AutoFP8, before their weights are downloaded.

    The config.json of such a checkpoint looks like that of an unquantized model, or of an FP8 format that shardfit
    supports. So this function looks at hf_quant_config.json and at the names of the checkpoint's tensors.
    """
    repository = source.repository
    if (file := repository.find("hf_quant_config.json")) and b"quant_algo" in file.read_bytes():
        kind = "by ModelOpt"
    elif storage and any(key.endswith(".weight_scale") for key in source.weight_keys() or ()):
        kind = "with a weight_scale for each weight, as AutoFP8 does it"
    else:
        return
    raise Refusal("unsupported", f"{repository.name} is quantized {kind}. Name the model that it was made from.")


def _as_stored(
    source: ModelSource, storage: Storage, model: PreTrainedModel, linears: tuple[str, ...], experts: tuple[str, ...]
) -> Quantization:
    """Select the weights to keep quantized on the device, in the checkpoint's own FP8 or MXFP4 format.

    Any quantized weight in the checkpoint that is not selected is dequantized while loading.
    """
    linears = tuple(name for name in linears if type(model.get_submodule(name)) is nn.Linear)
    weights = [*(f"{name}.weight" for name in linears), *experts]
    keys = source.weight_keys()
    if keys is None:  # Without the weight files, as when planning offline, rely on the config.
        stored = stored_settings(source)
        skipped = stored.get("modules_to_not_convert") or stored.get("ignored_layers") or []
        patterns = [re.escape(part).replace(r"\*", ".*") for part in skipped]
        quantized = weights if isinstance(storage, Fp8Storage) else experts
        held = {name for name in quantized if not any(re.search(rf"\.{skip}\.", f".{name}.") for skip in patterns)}
    else:
        scaled = storage.quantized_keys(keys)
        origins = find_origins(model, storage.plain_keys(keys))
        held = set()
        for name in weights:
            origin = origins.get(name)
            if not origin or not all(key in scaled for key, _ in origin.keys):
                continue
            if origin.converter is None or (name in experts and origin.moves_whole_matrices):
                held.add(name)
    return Quantization(
        linears=tuple(name for name in linears if f"{name}.weight" in held),
        experts=tuple(name for name in experts if name in held),
        make_format=storage.make_format,
        is_qlora=False,
    )
