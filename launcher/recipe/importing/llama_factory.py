"""Importing a LLaMA-Factory YAML. An omitted setting gets the default of LLaMA-Factory or of transformers' Trainer."""

import json
import math
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import adapters, jobs, llama_factory_images, preference
from launcher.recipe.importing.conversion import Conversion, CountGpus, replicas
from launcher.recipe.importing.sources import carry_held_out, load_dataset_sources
from launcher.recipe.importing.training_arguments import carry_training

_DEFAULTS = {"learning_rate": 5e-5, "num_train_epochs": 3}
# These map LLaMA-Factory's names for a data set's columns to the keys of `data.columns`. `_PAIR_PARTS` is for
# preference pairs, and `_SINGLE_PARTS` is for single examples.
_PAIR_PARTS = {"messages": "prompt", "prompt": "prompt", "query": "context", "chosen": "chosen", "rejected": "rejected"}
_SINGLE_PARTS = {"messages": "messages", "prompt": "instruction", "query": "input", "response": "output"}
# In LLaMA-Factory, a data set's `tags` say what the keys and roles of its chat turns are called. The names below are
# ShareGPT's and OpenAI's. shardfit already understands them, so a tag with one of these values needs no conversion.
_USUAL_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant"),
    "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call",),
    "system_tag": ("system",),
}
# Under Megatron, the product of these settings is the number of GPUs in one data-parallel replica.
_MODEL_PARALLEL = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_CUTTING_NOTE = (
    "LLaMA-Factory shortens a long prompt to keep the reply. Here an example is cut at its end, and dropped if no "
    "reply is left. data.max_length=auto keeps every example whole."
)


def from_llama_factory(config: dict[str, Any], count_gpus: CountGpus) -> Conversion:
    made = Conversion("LLaMA-Factory", config)

    def number(name: str, otherwise: float | None = None) -> Any:
        return made.number(name, default=_DEFAULTS.get(name, otherwise))

    _refuse_other_jobs(made)
    made.carry("model.name", "model_name_or_path")
    made.set("model.revision", (revision := made.take("model_revision")) and str(revision))
    tokens = {"added_tokens": made.take("add_tokens"), "additional_special_tokens": made.take("add_special_tokens")}
    made.set("model.special_tokens", {role: _names(listed) for role, listed in tokens.items() if listed} or None)
    _method(made)
    adapters.settle_unused(made)
    stage = made.take("stage", default="sft")
    if stage == "dpo":
        carry_objective(made)
    elif stage == "kto":
        _carry_kto(made)
    made.ignore_matching(r"(pref|ppo|kto)_\w+|simpo_gamma", "this objective does not use it")
    _data(made, stage)
    per_gpu = number("per_device_train_batch_size", 8) * number("gradient_accumulation_steps", 1)
    sharing = math.prod(number(name, 1) for name in _MODEL_PARALLEL)
    made.set("train.batch_size", per_gpu * replicas(count_gpus, sharing), "per_device_train_batch_size")
    carry_training(made, number, "linear")
    made.carry_number("train.router_loss", "moe_aux_loss_coef")
    _precision(made)
    if preference.compares_replies(made):
        preference.suit_to_comparisons(made)
    return made


def _refuse_other_jobs(made: Conversion) -> None:
    if not made.is_on("do_train"):
        if made.is_on("export_dir"):
            raise jobs.refusal(jobs.MERGING, "export_dir is set, and do_train is not true")
        evaluates = not made.is_on("do_predict") and any(map(made.is_on, ("do_eval", "eval_dataset", "task")))
        job = jobs.EVALUATION if evaluates else jobs.INFERENCE
        raise jobs.refusal(job, "do_train is not true", "To train with them, add do_train: true.")
    if (stage := made.peek("stage", default="sft")) not in ("sft", "pt", "dpo", "kto"):
        raise preference.unsupported("stage", stage)
    if made.is_on("train_from_scratch"):
        raise jobs.refusal(jobs.FROM_SCRATCH, "train_from_scratch is set")


def _precision(made: Conversion) -> None:
    if not made.take("pure_bf16"):
        return
    if made.get("optimizer.name") == "adamw8bit":
        made.set("optimizer.name", "adamw")
        made.lose("optim", "8-bit AdamW", "adamw is used, since train.precision=bf16-pure has no adamw8bit")
    made.set("train.precision", "bf16-pure", "pure_bf16")
    made.take("bf16")
    if not made.get("optimizer.betas"):
        made.notes.append("Under bf16-pure, Adam's second beta is 0.99 and not 0.999, which bf16 would round to 1.")


def _method(made: Conversion) -> None:
    if (kind := made.take("finetuning_type", default="lora")) not in ("lora", "full"):
        raise BadInput(f"finetuning_type is {kind!r:.60} in the LLaMA-Factory settings; shardfit has lora and full.")
    is_4_bit = kind == "lora" and made.take_if("quantization_bit", 4, "4")
    made.set("method.name", "qlora" if is_4_bit else kind)
    if kind == "full":
        return
    earlier = _names(made.peek("adapter_name_or_path", default=""))
    if not made.take("create_new_adapter") and len(earlier) == 1:
        made.carry("model.adapter", "adapter_name_or_path")
    elif earlier:
        made.lose("adapter_name_or_path", earlier, "it merges these first; name the merged model in model.name")
    made.carry_number("method.rank", "lora_rank", default=8)
    made.carry_number("method.alpha", "lora_alpha", default=2 * made.get("method.rank"))
    made.carry_number("method.dropout", "lora_dropout")
    adapters.carry_variants(made)
    targets = _names(made.take("lora_target", default="all"))
    made.set("method.targets", "all-linear" if targets == ["all"] else targets, "lora_target")
    adapters.carry_saved_modules(made, "additional_target")


def carry_objective(made: Conversion) -> None:
    loss, beta = made.take("pref_loss", default="sigmoid"), made.number("pref_beta", default=0.1)
    if loss == "simpo":
        return preference.carry_simpo(made, beta, made.number("simpo_gamma", default=0.5))
    if loss == "orpo":
        return preference.carry_orpo(made, beta)
    preference.carry_dpo(made, beta, loss, sft_weight=made.number("pref_ftx", default=0))
    made.carry_number("objective.label_smoothing", "dpo_label_smoothing")
    _carry_reference(made)


def _carry_kto(made: Conversion) -> None:
    preference.carry_kto(
        made,
        beta=made.number("pref_beta", default=0.1),
        desirable_weight=made.number("kto_chosen_weight", default=1),
        undesirable_weight=made.number("kto_rejected_weight", default=1),
    )
    if weight := made.number("pref_ftx", default=0):
        made.lose("pref_ftx", weight, "KTO here has no supervised term")
    _carry_reference(made)


def _carry_reference(made: Conversion) -> None:
    if made.peek("ref_model_adapters") and made.peek("ref_model") == made.get("model.name"):
        made.take("ref_model")
        made.carry("objective.reference", "ref_model_adapters")
    else:
        # When a job continues training an existing adapter, LLaMA-Factory's reference model is the base model alone.
        # shardfit's default reference model would include the adapter, so name the base model explicitly.
        made.carry("objective.reference", "ref_model", default=made.get("model.adapter") and made.get("model.name"))


def _data(made: Conversion, stage: str) -> None:
    folder = Path(str(made.take("dataset_dir", default="data")))
    index = folder / "dataset_info.json"
    try:
        known = dict(json.loads(index.read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    limit = made.number("max_samples")
    has_images = False
    for key, name in (("data.path", "dataset"), ("data.eval_path", "eval_dataset")):
        names = _names(made.take(name, default=""))
        if unknown := [entry for entry in names if not isinstance(known.get(entry), dict)]:
            has_images |= llama_factory_images.suggests_images(made, unknown, index)
            made.lose(name, unknown, f"not in {index}; add {key}")
        described = [entry for entry in names if entry not in unknown]
        sources = [source for entry in described for source in _sources(made, entry, dict(known[entry]), folder, stage)]
        has_images |= any("images" in source.get("columns", {}) for source in sources)
        made.set(key, [source | ({"limit": limit} if limit else {}) for source in sources] or None, name)
    made.carry_number("data.max_length", "cutoff_len", default=2048)
    if stage != "pt":
        made.notes.append(_CUTTING_NOTE)
    is_packed = made.take("packing", default=stage == "pt")
    made.set("data.packing", bool(made.take("neat_packing") or is_packed))
    made.set("data.shuffle", False if made.take("disable_shuffling") else None)
    made.set("data.train_on", "all" if made.take("train_on_prompt") else "last" if made.take("mask_history") else None)
    carry_held_out(made, "val_size")
    if made.take("enable_thinking") is False:
        made.set("data.template_args", {"enable_thinking": False})
    made.carry_template("template")
    made.carry_system_prompt()
    _weights(made)
    if has_images and stage != "pt":
        llama_factory_images.carry_images(made, folder)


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


def _sources(made: Conversion, name: str, entry: dict[str, Any], folder: Path, stage: str) -> list[dict[str, Any]]:
    written = entry.pop("columns", None) or {}
    tags = entry.pop("tags", None) or {}
    if not isinstance(written, dict) or not isinstance(tags, dict):
        raise BadInput(f"the columns and tags of {name} in {folder / 'dataset_info.json'} should be JSON objects.")
    for media in ("videos", "audios"):
        if written.get(media):
            raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"the data set {name} has a column of {media}")
    parts = {"prompt": "text"} if stage == "pt" else _PAIR_PARTS if stage == "dpo" else _SINGLE_PARTS
    parts = parts | ({} if stage == "pt" else {part: part for part in ("system", "tools", "history", "images")})
    if stage == "kto":
        parts = parts | {"kto_tag": "label"}
    # LLaMA-Factory's pre-training reads only the text, even if the data set has images.
    unread_images = stage == "pt" and written.get("images")
    hub_name = entry.pop("hf_hub_url", None)
    sources = load_dataset_sources(
        made,
        name,
        str(hub_name or folder / str(entry.pop("file_name", name))),
        files=hub_name and entry.pop("folder", None),
        split=entry.pop("split", None),
        subset=entry.pop("subset", None),
        columns={parts[theirs]: column for theirs, column in written.items() if theirs in parts and column},
        ignore_columns=unread_images and [unread_images],
    )
    # These keys need no conversion. shardfit infers `ranking` and `formatting` from the data set's columns. It does not
    # download from ModelScope (`ms_hub_url`) or Modelers (`om_hub_url`).
    for key in ("ranking", "formatting", "ms_hub_url", "om_hub_url"):
        entry.pop(key, None)
    entry["columns"] = {theirs: column for theirs, column in written.items() if theirs not in (*parts, "images")}
    entry["tags"] = {tag: value for tag, value in tags.items() if value not in _USUAL_TAGS.get(tag, ())}
    made.leave(name, entry)
    return sources


def _names(written: Any) -> list[str]:
    names = written if isinstance(written, list) else str(written).split(",")
    return [name for name in (str(name).strip() for name in names) if name]
