"""Writing a trained model's config.json, by copying the base model's and editing only the keys that the run changed.

The file keeps its original structure, so any program that can read the base model's config can read the new config.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from launcher.model.configuration import configure, written_config
from launcher.model.result_record import ResultRecord
from launcher.model.spec import ModelSpec

# shardfit sets these config keys only for training, so their values are not written to the exported config.json.
_NOT_OF_THE_RESULT = ("quantization_config", "output_router_logits")


def write_base_config(file: Path, spec: ModelSpec) -> None:
    """Write the base model's config.json for an exported adapter, with the run's changes such as RoPE scaling."""
    file.parent.mkdir(exist_ok=True)
    _write(file, _edited(spec, configure(spec.source, spec.settings.model_copy(update={"dropout": None}))))


def write_model_config(file: Path, spec: ModelSpec, record: ResultRecord, dtype: torch.dtype, class_name: str) -> None:
    """Write config.json for the result of full fine-tuning, or for a model with its adapter merged in."""
    # Preference tuning, such as DPO, trains with dropout turned off, so `spec.settings` has no dropout. Restore the
    # recipe's `model.dropout` for the exported config.
    settings = spec.settings.model_copy(update={"dropout": record.settings.get("model.dropout")})
    config = configure(spec.source, settings, spec.grown_vocabulary)
    for part in (config, config.get_text_config()):
        for key, token in record.token_ids.items():
            listed = getattr(part, key, None)
            setattr(part, key, list(dict.fromkeys([*listed, token])) if isinstance(listed, list) else token)
    content = _edited(spec, config) | {"architectures": [class_name]}
    if not content.keys() & {"dtype", "torch_dtype"}:
        content["dtype"] = None
    _store_plainly(content, str(dtype).removeprefix("torch."))
    _write(file, content)


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _edited(spec: ModelSpec, config: PreTrainedConfig) -> dict[str, Any]:
    """Return the content of the base's config.json, edited to match `config`."""
    content = written_config(spec.source)
    _edit(content, spec.source.config(), config)
    return content


def _edit(written: dict[str, Any], before: Any, after: PreTrainedConfig) -> None:
    """Update the contents of a base model's config.json with every value that differs in the trained model's config.

    `written` is that config.json as a dict, and is changed in place. `before` is the config object that was loaded from
    that file, and `after` is the trained model's config object.
    """
    for key, value in vars(after).items():
        old = vars(before).get(key)
        if key.startswith("_") or key in _NOT_OF_THE_RESULT:
            continue
        if isinstance(value, PreTrainedConfig):
            if isinstance(written.get(key), dict):
                _edit(written[key], old, value)
                # Some config.json files repeat the keys of `text_config` at the top level. Update those copies too.
                changes: dict[str, Any] = {}
                _edit(changes, old, value)
                written |= {name: changes[name] for name in changes if name in written and key == "text_config"}
            elif value is after.get_text_config():
                # Older config.json files have no nested `text_config`. They keep the text model's keys at the top
                # level.
                _edit(written, old, value)
        elif value != old and key == "rope_parameters":
            _edit_rotary(written, value)
        elif value != old:
            aliases = [alias for alias, name in after.attribute_map.items() if name == key and alias in written]
            written |= dict.fromkeys([key, *aliases], value)


def _edit_rotary(written: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Write the rotary embedding settings into a config's JSON, under the keys of both transformers 4 and 5."""
    # transformers 4 and most servers read `rope_theta` and `rope_scaling`. transformers 5 reads `rope_parameters`.
    if "rope_parameters" not in written or written.keys() & {"rope_theta", "rope_scaling"}:
        scaling = dict(parameters.get("full_attention") or parameters)
        written["rope_theta"] = scaling.pop("rope_theta")
        written["rope_scaling"] = None if scaling.get("rope_type", "default") == "default" else scaling
    written["rope_parameters"] = parameters


def _store_plainly(written: dict[str, Any], dtype: str) -> None:
    """Set the dtype and remove `quantization_config`, in a config's JSON and in all its nested configs."""
    written.pop("quantization_config", None)
    written |= dict.fromkeys(written.keys() & {"dtype", "torch_dtype"}, dtype)
    for part in written.values():
        if isinstance(part, dict):
            _store_plainly(part, dtype)
