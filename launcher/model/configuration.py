"""Loading a model's config with the recipe's changes: dropout, RoPE scaling and added tokens."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from launcher.errors import BadInput, did_you_mean, first_line
from launcher.model.source import ModelSource
from launcher.model.towers import is_image_text
from launcher.recipe.schema import ModelSection

_DROPOUT_SETTING = re.compile(r".*(dropout|pdrop)(_prob|_rate)?")


def configure(source: ModelSource, settings: ModelSection, vocabulary: int | None = None) -> PreTrainedConfig:
    """Load a model's config with the recipe's changes. `vocabulary` is the vocabulary size including added tokens."""
    config = source.config()
    text = config.get_text_config()
    if is_image_text(config) and "tie_word_embeddings" not in written_config(source):
        # config.json does not say at its top level whether the embeddings and the head are tied. transformers 5 would
        # then use the outer config's default, which for Mistral 3 differs from the text config's value. Copy the text
        # config's value, which is what earlier versions of transformers used.
        config.tie_word_embeddings = getattr(text, "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    for part in _nested(config):
        vars(part).pop("quantization_config", None)  # We load and save quantized weights ourselves.
        for name, value in list(vars(part).items()):
            if settings.dropout is not None and _DROPOUT_SETTING.fullmatch(name) and type(value) in (int, float):
                # Model families name their dropout rates differently, so set every setting whose name looks like one.
                setattr(part, name, settings.dropout)
            elif name == "output_router_logits":
                part.output_router_logits = False
    if base := overlooked_rotary_base(source, text):
        text.rope_parameters["rope_theta"] = base
    if settings.rope_scaling:
        _scale_rotary(text, dict(settings.rope_scaling))
    if vocabulary and getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:
        text.vocab_size_per_layer_input = vocabulary
    if vocabulary:
        text.vocab_size = vocabulary
    return config


def written_config(source: ModelSource) -> dict[str, Any]:
    """Return config.json as it is written, without the defaults that transformers fills in."""
    return json.loads(source.repository.require("config.json").read_bytes())


def _nested(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Yield a config and all of its sub-configs."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _nested(value)


def overlooked_rotary_base(source: ModelSource, config: PreTrainedConfig) -> float | None:
    """Return the `rope_theta` in config.json if transformers would fail to read it, and otherwise None.

    transformers misses the value if config.json has it only in a nested section, as DBRX's config.json does.
    """
    written = written_config(source)
    is_given_outright = written.keys() & {"rope_theta", "rope_parameters", "text_config"}
    if is_given_outright or "rope_theta" not in (getattr(config, "rope_parameters", None) or {}):
        return None
    return next(
        (part["rope_theta"] for part in written.values() if isinstance(part, dict) and "rope_theta" in part), None
    )


def _rotary_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the config's RoPE settings. Where they differ by layer type, return those for full attention."""
    settings = getattr(config, "rope_parameters", None) or {}
    return settings.get("full_attention") or settings


def _scale_rotary(config: PreTrainedConfig, scaling: dict[str, Any]) -> None:
    """Apply the recipe's `model.rope_scaling` to a text config, in place."""
    current = _rotary_settings(config)
    if "rope_theta" not in current:
        raise BadInput(f"model.rope_scaling needs rotary positions, which {config.model_type} does not have.")
    kind = scaling.pop("rope_type", None) or scaling.pop("type", None)
    if kind not in ROPE_INIT_FUNCTIONS:
        raise BadInput(f"model.rope_scaling has rope_type {kind!r}. {did_you_mean(str(kind), ROPE_INIT_FUNCTIONS)}")
    factor = scaling.get("factor")
    if not isinstance(factor, int | float) or factor < 1:
        raise BadInput("model.rope_scaling needs a factor of at least 1, as in {rope_type: yarn, factor: 4}.")
    replaces_all = "original_max_position_embeddings" in scaling
    original_length = scaling.pop("original_max_position_embeddings", None) or _unscaled_length(config, kind, factor)
    if original_length is None:
        current |= scaling
        return
    if kind not in ("linear", "dynamic"):
        scaling["original_max_position_embeddings"] = original_length
    # If the model already uses the requested `rope_type`, keep its other RoPE settings and change the factor.
    if current.get("rope_type") == kind and not replaces_all:
        scaling = {name: value for name, value in current.items() if name != "attention_factor"} | scaling
    for name in current.keys() - {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}:
        del current[name]
    current |= scaling | {"rope_type": kind, "factor": float(factor)}
    # Raise `max_position_embeddings` to the scaled length, except for dynamic RoPE scaling. That type scales only
    # sequences longer than `max_position_embeddings`, so it needs the original value.
    if kind != "dynamic":
        config.max_position_embeddings = int(original_length * factor)
    try:
        config.validate_rope()
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(f"model.rope_scaling is incomplete: {first_line(error)}") from None


def _unscaled_length(config: PreTrainedConfig, kind: str, factor: float) -> int | None:
    """Return the model's context length in tokens before any RoPE scaling.

    Return None if the config already uses RoPE scaling of the requested `kind` and `factor`.
    """
    current = _rotary_settings(config)
    length = config.max_position_embeddings
    current_kind = current.get("rope_type", "default")
    if current_kind == "default":
        return length
    if (current_kind, current.get("factor")) == (kind, factor):
        return None
    if current_kind == kind == "dynamic":
        return length
    length = current.get("original_max_position_embeddings", length)
    if current_kind == kind and "original_max_position_embeddings" in current:
        return length
    raise BadInput(
        f"this model's positions are already scaled, with rope_type {current_kind}, and model.rope_scaling would undo "
        "that. Leave it out; or, to replace the model's own scaling, add the length to stretch from, as in "
        f"{{rope_type: {kind}, factor: {factor:g}, original_max_position_embeddings: {length}}}."
    )


def has_own_scaling(source: ModelSource) -> bool:
    """Return whether the published config already uses RoPE scaling."""
    return _rotary_settings(source.config().get_text_config()).get("rope_type", "default") != "default"


def rotary_reach(config: PreTrainedConfig) -> int | None:
    """Return the longest sequence, in tokens, that the model was trained or scaled for, or None if it has no RoPE."""
    config = config.get_text_config()
    settings = _rotary_settings(config)
    length = getattr(config, "max_position_embeddings", None)
    if not settings or not length:
        return None
    return int(length * settings["factor"]) if settings.get("rope_type") == "dynamic" else length


def scaling_to_reach(config: PreTrainedConfig, times: int) -> str:
    """Return the `model.rope_scaling` override that multiplies the model's context length by `times`.

    If the model's `rope_type` is yarn, llama3, dynamic or linear, the override keeps that type and raises its factor.
    Otherwise the override uses YaRN.
    """
    config = config.get_text_config()
    current = _rotary_settings(config)
    kind = current.get("rope_type", "default")
    if kind in ("yarn", "llama3", "dynamic"):
        return f"{{rope_type:{kind},factor:{current['factor'] * times:g}}}"
    if kind == "default":
        return f"{{rope_type:yarn,factor:{times}}}"
    length = current.get("original_max_position_embeddings")
    length = length or round(config.max_position_embeddings / current["factor"])
    factor = config.max_position_embeddings * times / length
    kind = "linear" if kind == "linear" else "yarn"
    return f"{{rope_type:{kind},factor:{factor:g},original_max_position_embeddings:{length}}}"


def rotary_follows_length(config: PreTrainedConfig) -> bool:
    """Return whether the RoPE frequencies depend on the largest position in a micro-batch."""
    return _rotary_settings(config.get_text_config()).get("rope_type") in ("dynamic", "longrope")


def fixed_rotary_length(config: PreTrainedConfig) -> float:
    """Return the sequence length up to which the RoPE frequencies stay the same. It is infinite for most models."""
    if not rotary_follows_length(config):
        return math.inf
    text_config = config.get_text_config()
    original = _rotary_settings(text_config).get("original_max_position_embeddings") or math.inf
    return min(original, text_config.max_position_embeddings)
