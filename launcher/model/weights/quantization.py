"""Which of a model's weights are held in a weight format, by the method and by how its checkpoint is stored."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn

from launcher.errors import BadInput, Refusal
from launcher.model.adapters.targets import layer_linears
from launcher.model.skeleton import expert_weights
from launcher.model.source import ModelSource
from launcher.model.weights.checkpoint_keys import find_origins
from launcher.model.weights.formats.base import Quantization
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.storage import Fp8Storage, Storage, storage_of


def stored_settings(source: ModelSource) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config`, which an image-text model may keep with its language model's."""
    config = source.config()
    return dict(
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
        or {}
    )


def quantization_of(source: ModelSource, method: str, model: Any, kept: Collection[str]) -> Quantization | None:
    """Decide for the published `model`. The `kept` linear modules stay as they are: it looks at their weights."""
    stored, name = stored_settings(source), source.repository.name
    storage, experts = storage_of(stored), tuple(expert_weights(model))
    if storage and "fp4" in (stored.get("expert_dtype"), getattr(model.config, "expert_dtype", None)):
        raise Refusal("unsupported", f"{name} has FP4 experts among its FP8 weights. Name a model in one format.")
    if storage or not stored:
        _check_not_otherwise_quantized(source, storage)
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
    kind, nested = stored.get("bnb_4bit_quant_type", "fp4"), bool(stored.get("bnb_4bit_use_double_quant"))
    return Quantization(tuple(linears), experts, partial(FourBit, kind=kind, nested=nested))


def _check_not_otherwise_quantized(source: ModelSource, storage: Storage | None) -> None:
    """Refuse, before any download, the formats that config.json does not tell apart from those that we read."""
    repository = source.repository
    if (file := repository.find("hf_quant_config.json")) and b"quant_algo" in file.read_bytes():
        kind = "by ModelOpt"
    elif storage and any(key.endswith(".weight_scale") for key in source.weight_keys() or ()):
        kind = "with a weight_scale for each weight, as AutoFP8 does it"
    else:
        return
    raise Refusal("unsupported", f"{repository.name} is quantized {kind}. Name the model that it was made from.")


def _as_stored(
    source: ModelSource, storage: Storage, model: Any, linears: tuple[str, ...], experts: tuple[str, ...]
) -> Quantization:
    """Keep in the checkpoint's format the weights that are stored in it. Any others of it are read dequantized."""
    linears = tuple(name for name in linears if type(model.get_submodule(name)) is nn.Linear)
    weights = [*(f"{name}.weight" for name in linears), *experts]
    if (keys := source.weight_keys()) is None:  # As when planning from a config alone.
        stored = stored_settings(source)
        skipped = stored.get("modules_to_not_convert") or stored.get("ignored_layers") or []
        patterns = [re.escape(part).replace(r"\*", ".*") for part in skipped]
        quantized = weights if isinstance(storage, Fp8Storage) else experts
        held = {name for name in quantized if not any(re.search(rf"\.{one}\.", f".{name}.") for one in patterns)}
    else:
        scaled, origins = storage.quantized_keys(keys), find_origins(model, storage.plain_keys(keys))
        held = {
            name
            for name in weights
            if (origin := origins.get(name)) and all(key in scaled for key, _ in origin.keys)
            if origin.converter is None or (name in experts and origin.moves_whole_matrices)
        }
    kept = tuple(name for name in linears if f"{name}.weight" in held), tuple(name for name in experts if name in held)
    return Quantization(*kept, storage.make_format, is_qlora=False)
