"""A LLaMA-Factory YAML. The defaults here are its own, and those of transformers' Trainer."""

import json
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import preference
from launcher.recipe.importing.conversion import Conversion, CountGpus
from launcher.recipe.importing.trainer import carry_training

_DEFAULTS = {"learning_rate": 5e-5, "num_train_epochs": 3}
# Its names for a data set's columns, and ours: for pairs, and for single examples.
_PAIR_PARTS = {"messages": "prompt", "prompt": "prompt", "query": "context", "chosen": "chosen", "rejected": "rejected"}
_SINGLE_PARTS = {"messages": "messages", "prompt": "instruction", "query": "input", "response": "output"}


def from_llama_factory(config: dict[str, Any], count_gpus: CountGpus) -> Conversion:
    made = Conversion("LLaMA-Factory", config)

    def number(name: str, otherwise: float | None = None) -> Any:
        return made.number(name, default=_DEFAULTS.get(name, otherwise))

    made.carry("model.name", "model_name_or_path")
    made.set("model.revision", (revision := made.take("model_revision")) and str(revision))
    tokens = {"added_tokens": made.take("add_tokens"), "additional_special_tokens": made.take("add_special_tokens")}
    made.set("model.special_tokens", {role: _names(listed) for role, listed in tokens.items() if listed} or None)
    _method(made)
    stage = made.take("stage", default="sft")
    if stage == "dpo":
        _objective(made)
    elif stage not in ("sft", "pt"):
        raise preference.unsupported(made, f"stage: {stage}")
    _data(made, stage)
    per_gpu = number("per_device_train_batch_size", 8) * number("gradient_accumulation_steps", 1)
    made.set("train.batch_size", per_gpu * count_gpus(), "per_device_train_batch_size")
    carry_training(made, number, "linear")
    if stage == "dpo":
        preference.suit_to_pairs(made)
    return made


def _method(made: Conversion) -> None:
    if (kind := made.take("finetuning_type", default="lora")) not in ("lora", "full"):
        raise BadInput(f"finetuning_type is {kind!r:.60} in the LLaMA-Factory settings; shardfit has lora and full.")
    is_4_bit = kind == "lora" and made.peek("quantization_bit") == 4 and made.take("quantization_bit")
    made.set("method.name", "qlora" if is_4_bit else kind)
    if kind == "full":
        return
    adapters = _names(made.peek("adapter_name_or_path", default=""))
    if len(adapters) == 1 and not made.peek("create_new_adapter"):
        made.carry("model.adapter", "adapter_name_or_path")
    elif adapters:
        made.lose("adapter_name_or_path", adapters, "it merges these first; name the merged model in model.name")
    made.carry_number("method.rank", "lora_rank", default=8)
    made.carry_number("method.alpha", "lora_alpha", default=2 * made.get("method.rank"))
    made.carry_number("method.dropout", "lora_dropout")
    made.carry_lora_variants()
    targets = _names(made.take("lora_target", default="all"))
    made.set("method.targets", "all-linear" if targets == ["all"] else targets, "lora_target")
    if set(_names(made.peek("additional_target", default=""))) == {"embed_tokens", "lm_head"}:
        made.set("method.embeddings", bool(made.take("additional_target")))


def _objective(made: Conversion) -> None:
    loss, beta = made.take("pref_loss", default="sigmoid"), made.number("pref_beta", default=0.1)
    if loss == "simpo":
        return preference.carry_simpo(made, beta, made.number("simpo_gamma", default=0.5))
    if loss == "orpo":
        return preference.carry_orpo(made, beta)
    preference.carry_dpo(made, beta, loss, sft_weight=made.number("pref_ftx", default=0))
    made.carry_number("objective.label_smoothing", "dpo_label_smoothing")
    if made.peek("ref_model_adapters") and made.peek("ref_model") == made.get("model.name"):
        made.take("ref_model")
        made.carry("objective.reference", "ref_model_adapters")
    else:  # It compares an adapter with the base model, though that adapter has been trained before.
        made.carry("objective.reference", "ref_model", default=made.get("model.adapter") and made.get("model.name"))


def _data(made: Conversion, stage: str) -> None:
    folder = Path(str(made.take("dataset_dir", default="data")))
    try:
        known = dict(json.loads((folder / "dataset_info.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    limit = made.number("max_samples")
    for key, name in (("data.path", "dataset"), ("data.eval_path", "eval_dataset")):
        names = _names(made.take(name, default=""))
        if unknown := [one for one in names if not isinstance(known.get(one), dict)]:
            made.lose(name, unknown, f"not in {folder / 'dataset_info.json'}; add {key}")
        sources = [_source(made, one, dict(known[one]), folder, stage) for one in names if one not in unknown]
        made.set(key, [source | ({"limit": limit} if limit else {}) for source in sources] or None, name)
    made.carry_number("data.max_length", "cutoff_len", default=2048)
    made.set("data.packing", bool(made.take("neat_packing") or made.take("packing", default=stage == "pt")))
    made.set("data.shuffle", False if made.take("disable_shuffling") else None)
    made.set("data.train_on", "all" if made.take("train_on_prompt") else "last" if made.take("mask_history") else None)
    if (held_out := made.number("val_size", default=0)) >= 1:
        made.lose("val_size", held_out, "set data.eval_fraction, as a fraction")
    else:
        made.set("data.eval_fraction", held_out or None)
    made.carry_template("template")
    made.carry_system_prompt()
    _weights(made)


def _weights(made: Conversion) -> None:
    sources, strategy = made.get("data.path", []), made.peek("mix_strategy")
    shares = _names(made.peek("interleave_probs", default=""))
    if strategy == "concat":
        made.take("mix_strategy")
    elif str(strategy).startswith("interleave") and sources and len(shares) in (0, len(sources)):
        made.take("interleave_probs")
        try:
            weights = [float(share) for share in shares] or [1] * len(sources)
        except ValueError:
            raise BadInput("interleave_probs in the LLaMA-Factory settings should be numbers.") from None
        made.set(
            "data.path", [one | {"weight": weight} for one, weight in zip(sources, weights, strict=True)], "dataset"
        )
        if made.take("mix_strategy") != "interleave_over":
            made.lose("mix_strategy", strategy, "an epoch goes on until every source has been seen whole")


def _source(made: Conversion, name: str, entry: dict[str, Any], folder: Path, stage: str) -> dict[str, Any]:
    path = entry.pop("hf_hub_url", None) or str(folder / str(entry.pop("file_name", name)))
    parts = {"prompt": "text"} if stage == "pt" else _PAIR_PARTS if stage == "dpo" else _SINGLE_PARTS
    parts = parts | ({} if stage == "pt" else {part: part for part in ("system", "tools", "history")})
    written = entry.pop("columns", None) or {}
    columns = {parts[theirs]: column for theirs, column in written.items() if theirs in parts and column}
    unread = {f"columns.{theirs}": column for theirs, column in written.items() if theirs not in parts}
    source = {"split": entry.pop("split", None), "subset": entry.pop("subset", None), "columns": columns}
    for key, value in (entry | unread).items():
        if key not in ("ranking", "formatting", "ms_hub_url", "om_hub_url"):  # The columns say the first two.
            made.lose(f"{name}.{key}", value, "")
    return {"path": path} | {key: value for key, value in source.items() if value}


def _names(written: Any) -> list[str]:
    names = written if isinstance(written, list) else str(written).split(",")
    return [name for name in (str(name).strip() for name in names) if name]
