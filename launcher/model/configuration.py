"""A model's config, with the recipe's changes."""

import json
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


def configure(source: ModelSource, settings: ModelSection, vocabulary: int | None = None) -> Any:
    """Load a model's config with the recipe's changes. `vocabulary` is the size after tokens were added."""
    config = source.config()
    text = config.get_text_config()
    if is_image_text(config) and "tie_word_embeddings" not in written_config(source):
        # Before transformers 5 the language model's config decided, and Mistral 3's wrapper now has another default.
        config.tie_word_embeddings = getattr(text, "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    for part in _nested(config):
        vars(part).pop("quantization_config", None)  # We hold and write the weights ourselves.
        for name, value in list(vars(part).items()):
            if settings.dropout is not None and _DROPOUT_SETTING.fullmatch(name) and type(value) in (int, float):
                setattr(part, name, settings.dropout)  # Every model spells its rates differently.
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
    return json.loads(source.repository.require("config.json").read_bytes())


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _nested(value)


def overlooked_rotary_base(source: ModelSource, config: Any) -> float | None:
    """Find a rotary base that the file gives only in a sub-config, as DBRX's does, where transformers misses it."""
    written = written_config(source)
    is_given_outright = written.keys() & {"rope_theta", "rope_parameters", "text_config"}
    if is_given_outright or "rope_theta" not in (getattr(config, "rope_parameters", None) or {}):
        return None
    return next(
        (part["rope_theta"] for part in written.values() if isinstance(part, dict) and "rope_theta" in part), None
    )


def _rotary_settings(config: Any) -> dict[str, Any]:
    """Return the rotary settings of the layers that see the whole sequence."""
    settings = getattr(config, "rope_parameters", None) or {}
    return settings.get("full_attention") or settings


def _scale_rotary(config: Any, scaling: dict[str, Any]) -> None:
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
    trained = scaling.pop("original_max_position_embeddings", None) or _unscaled_length(config, kind, factor)
    if trained is None:
        current |= scaling
        return
    if kind not in ("linear", "dynamic"):
        scaling["original_max_position_embeddings"] = trained
    if current.get("rope_type") == kind and not replaces_all:  # Only the factor changes.
        scaling = {name: value for name, value in current.items() if name != "attention_factor"} | scaling
    for name in current.keys() - {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}:
        del current[name]
    current |= scaling | {"rope_type": kind, "factor": float(factor)}
    if kind != "dynamic":  # Which takes this as the length where scaling begins.
        config.max_position_embeddings = int(trained * factor)
    try:
        config.validate_rope()
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(f"model.rope_scaling is incomplete: {first_line(error)}") from None


def _unscaled_length(config: Any, kind: str, factor: float) -> int | None:
    """Give the length that the model had before any scaling, or None if it is already scaled just so."""
    own, length = _rotary_settings(config), config.max_position_embeddings
    own_kind = own.get("rope_type", "default")
    if own_kind == "default":
        return length
    if (own_kind, own.get("factor")) == (kind, factor):
        return None
    if own_kind == kind == "dynamic":
        return length
    length = own.get("original_max_position_embeddings", length)
    if own_kind == kind and "original_max_position_embeddings" in own:
        return length
    raise BadInput(
        f"this model's positions are already scaled, with rope_type {own_kind}, and model.rope_scaling would undo "
        "that. Leave it out; or, to replace the model's own scaling, add the length to stretch from, as in "
        f"{{rope_type: {kind}, factor: {factor:g}, original_max_position_embeddings: {length}}}."
    )


def has_own_scaling(source: ModelSource) -> bool:
    return _rotary_settings(source.config().get_text_config()).get("rope_type", "default") != "default"


def rotary_reach(config: Any) -> int | None:
    """Give the longest sequence that a rotary model was trained or scaled for."""
    config = config.get_text_config()
    settings, length = _rotary_settings(config), getattr(config, "max_position_embeddings", None)
    if not settings or not length:
        return None
    return int(length * settings["factor"]) if settings.get("rope_type") == "dynamic" else length


def scaling_to_reach(config: Any, times: int) -> str:
    """Write the `model.rope_scaling` that makes a model reach so many times as far, by its own kind if it has one."""
    config = config.get_text_config()
    own = _rotary_settings(config)
    kind = own.get("rope_type", "default")
    if kind in ("yarn", "llama3", "dynamic"):
        return f"{{rope_type:{kind},factor:{own['factor'] * times:g}}}"
    if kind == "default":
        return f"{{rope_type:yarn,factor:{times}}}"
    length = own.get("original_max_position_embeddings") or round(config.max_position_embeddings / own["factor"])
    factor = config.max_position_embeddings * times / length
    kind = "linear" if kind == "linear" else "yarn"
    return f"{{rope_type:{kind},factor:{factor:g},original_max_position_embeddings:{length}}}"


def rotary_follows_length(config: Any) -> bool:
    """Say whether the rotary frequencies depend on the longest position in a micro-batch."""
    return _rotary_settings(config.get_text_config()).get("rope_type") in ("dynamic", "longrope")
