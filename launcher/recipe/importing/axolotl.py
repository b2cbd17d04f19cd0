"""An Axolotl config. The defaults here are Axolotl's."""

from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import preference
from launcher.recipe.importing.conversion import Conversion, CountGpus

_FORMATS = {"alpaca": "alpaca", "sharegpt": "messages", "chat_template": "messages", "completion": "text"}
_ALPACA_NOTE = "Alpaca examples go through the model's chat template, and not Alpaca's own prompt."
_EMBEDDINGS = {"embed_tokens", "lm_head"}


def from_axolotl(config: dict[str, Any], count_gpus: CountGpus) -> Conversion:
    made = Conversion("Axolotl", config)
    _objective(made)
    made.carry("model.name", "base_model")
    made.set("model.revision", (revision := made.take("revision_of_model")) and str(revision))
    made.carry("model.rope_scaling", "overrides_of_model_config.rope_scaling", "rope_scaling")
    tokens = {
        role: made.take(f"special_tokens.{role}") for role in ("bos_token", "eos_token", "pad_token", "unk_token")
    }
    tokens["added_tokens"] = made.take("tokens")
    tokens["additional_special_tokens"] = made.take("special_tokens.additional_special_tokens")
    made.set("model.special_tokens", {role: token for role, token in tokens.items() if token} or None)
    _data(made)
    _method(made)
    _training(made, count_gpus)
    if made.get("objective.name"):
        preference.suit_to_pairs(made)
    return made


def _objective(made: Conversion) -> None:
    if made.peek("reward_model", "process_reward_model"):
        raise preference.unsupported(made, "a reward model")
    if not (kind := made.take("rl")):
        return
    beta = made.number("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha", default=0.1)
    if kind in ("dpo", "ipo"):
        losses = "ipo" if kind == "ipo" else made.take("dpo_loss_type", default="sigmoid")
        preference.carry_dpo(made, beta, losses, made.take("dpo_loss_weights"), made.number("rpo_alpha", default=0))
        preference.note_unused_smoothing(made, "dpo_label_smoothing")
    elif kind == "simpo":
        preference.carry_trls_simpo(made, beta)
    elif kind == "orpo":
        preference.carry_orpo(made, beta)
    else:
        raise preference.unsupported(made, f"rl: {kind}")


def _data(made: Conversion) -> None:
    for key, name in (("data.path", "datasets"), ("data.eval_path", "test_datasets")):
        entries = made.take(name, default=[])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) and entry.get("path") for entry in entries):
            raise BadInput(f"{name} in the Axolotl settings should be a list of entries, each with a path.")
        sources = [one for at, entry in enumerate(entries) for one in _sources(made, f"{name}[{at}]", dict(entry))]
        made.set(key, sources or None, name)
    made.carry_number("data.max_length", "sequence_len", default=512)
    if made.peek("excess_length_strategy") == "truncate":
        made.take("excess_length_strategy")
    else:
        made.notes.append("Axolotl drops an example longer than sequence_len. Here it is cut, and counted.")
    made.set("data.packing", bool(made.take("sample_packing")))
    made.set("data.train_on", "all" if made.take("train_on_inputs") else None)
    if (held_out := made.number("val_set_size", default=0)) >= 1 or (held_out and made.get("data.eval_path")):
        made.lose("val_set_size", held_out, "set data.eval_fraction, as a fraction")
    elif held_out:
        made.set("data.eval_fraction", held_out)
    made.carry("data.chat_template", "chat_template_jinja")
    if made.get("data.chat_template") or made.peek("chat_template") in ("tokenizer_default", "jinja"):
        made.take("chat_template")
    made.carry_template("chat_template")
    made.carry_system_prompt()


def _sources(made: Conversion, name: str, entry: dict[str, Any]) -> list[dict[str, Any]]:
    path, kind = entry.pop("path"), entry.pop("type", None)
    source = {"format": _FORMATS.get(str(kind)), "split": entry.pop("split", None), "subset": entry.pop("name", None)}
    columns = {"messages": entry.pop("field_messages", None), "text": entry.pop("field", None)}
    if made.get("objective.name"):
        fields = kind if isinstance(kind, dict) else entry
        source["format"] = "preference"
        turns = columns["messages"]
        columns = {part: fields.pop(f"field_{part}", None) for part in ("prompt", "system", "chosen", "rejected")}
        columns["prompt"] = columns["prompt"] or turns
        if kind not in (None, {}, "chat_template", "chat_template.default", "chat_template.argilla_chat"):
            made.lose(f"{name}.type", kind, "the pairs go through the model's chat template")
    elif kind and not source["format"]:
        made.lose(f"{name}.type", kind, "the shape is found from the columns; data.columns maps other names")
    elif kind == "alpaca" and _ALPACA_NOTE not in made.notes:
        made.notes.append(_ALPACA_NOTE)
    source["columns"] = {part: column for part, column in columns.items() if column}
    files = entry.pop("data_files", None) if path in ("json", "csv", "parquet", "text") else None
    if name.startswith("test_") and not files and not Path(str(path)).suffix:
        source["split"] = source["split"] or "test"
    entry.pop("ds_type", None)  # The file's suffix says it.
    for key, value in entry.items():
        if value is not None:
            made.lose(f"{name}.{key}", value, "")
    paths = files if isinstance(files, list) else [files or path]
    return [{"path": one} | {key: value for key, value in source.items() if value} for one in paths]


def _method(made: Conversion) -> None:
    adapter = str(made.take("adapter") or "").lower()
    if adapter not in ("", "lora", "qlora"):
        raise BadInput(f"adapter is {adapter!r:.60} in the Axolotl settings, and shardfit has only lora and qlora.")
    if not adapter:
        made.set("method.name", "full")
        return
    made.set("method.name", adapter)
    if made.take("load_in_4bit") and adapter == "lora":
        made.lose("load_in_4bit", True, "Axolotl quantizes only under adapter: qlora; here that is method=qlora")
    made.carry("model.adapter", "lora_model_dir")
    for key, name in (("rank", "lora_r"), ("alpha", "lora_alpha"), ("dropout", "lora_dropout")):
        made.carry_number(f"method.{key}", name)
    made.carry_lora_variants()
    targets, is_all = made.take("lora_target_modules"), made.take("lora_target_linear")
    made.carry_targets("lora_target_modules", "all-linear" if is_all else targets)
    if is_all and isinstance(targets, list) and (beyond := sorted(_EMBEDDINGS.intersection(map(str, targets)))):
        made.lose("lora_target_modules", beyond, "method.embeddings=true trains those whole")
    if _is_all_of_the_experts(made.peek("lora_target_parameters")):
        made.set("method.experts", bool(made.take("lora_target_parameters")))
    saved = made.peek("lora_modules_to_save")
    if isinstance(saved, list) and _EMBEDDINGS.intersection(map(str, saved)):
        made.set("method.embeddings", True)
        if set(map(str, saved)) == _EMBEDDINGS:
            made.take("lora_modules_to_save")
        else:
            made.lose("lora_modules_to_save", saved, "the embeddings and the head are both trained, and nothing else")


def _training(made: Conversion, count_gpus: CountGpus) -> None:
    per_gpu = made.number("micro_batch_size", default=1) * made.number("gradient_accumulation_steps", default=1)
    per_gpu = made.number("batch_size", default=per_gpu)
    sharing = made.number("context_parallel_size", "sequence_parallel_degree", default=1)
    sharing *= made.number("tensor_parallel_size", default=1)
    if (gpus := count_gpus()) % max(sharing, 1):
        raise BadInput(f"the config shares each sequence among {sharing} GPUs, so it cannot have run on {gpus}.")
    made.set("train.batch_size", per_gpu * gpus // max(sharing, 1), "micro_batch_size")
    made.carry_number("train.epochs", "num_epochs", default=1)
    made.set("train.steps", steps if (steps := made.number("max_steps", default=0)) > 0 else None)
    made.carry_number("train.seed", "seed", default=42)
    made.carry_number("train.clip", "max_grad_norm")
    if made.get("train.clip") == 0:
        made.set_null("train.clip")
    made.carry_optimizer("optimizer", default="adamw_torch")
    made.carry_number("optimizer.lr", "learning_rate")
    made.carry_number("optimizer.weight_decay", "weight_decay")
    made.carry_number("optimizer.eps", "adam_epsilon")
    if made.peek("adam_beta1", "adam_beta2"):
        made.set("optimizer.betas", [made.number("adam_beta1", default=0.9), made.number("adam_beta2", default=0.999)])
    if made.peek("warmup_steps", "warmup_ratio") is None:
        made.notes.append("Axolotl ends its warm-up of 3% after 100 steps. For a longer run, set optimizer.warmup=100.")
    warmup = made.number("warmup_steps", "warmup_ratio", default=0.03)
    warmup = 2 if warmup == 1 else warmup  # As Axolotl makes it.
    made.carry_schedule("lr_scheduler", str(made.take("lr_scheduler", default="cosine")), warmup)
    if made.get("optimizer.schedule") == "cosine":
        floor = made.number("cosine_min_lr_ratio", default=0) * made.get("optimizer.lr", 0)
        made.set("optimizer.min_lr", floor or None)
    made.set("output.keep", 4)
    for key, name in (
        ("train.eval_every", "eval_steps"),
        ("output.save_every", "save_steps"),
        ("output.keep", "save_total_limit"),
    ):
        if isinstance(made.peek(name), int) and made.peek(name) > 0:  # A fraction of the run is left over.
            made.carry(key, name)
    if not made.get("train.eval_every"):
        made.set("train.evals_per_epoch", made.number("evals_per_epoch") or None, "evals_per_epoch")
    made.carry_best_step()
    made.carry("output.dir", "output_dir")
    asked = {
        "wandb": ("use_wandb", "wandb_project"),
        "mlflow": ("use_mlflow", "mlflow_tracking_uri"),
        "tensorboard": ("use_tensorboard",),
    }
    made.carry_trackers(
        "", [name for name, (switch, *others) in asked.items() if made.take(switch) or made.peek(*others)]
    )


def _is_all_of_the_experts(parameters: Any) -> bool:
    """Say whether these names are both matrices of every layer's experts, and nothing else."""
    names = sorted(str(name).removeprefix("mlp.") for name in parameters) if isinstance(parameters, list) else []
    return names == ["experts.down_proj", "experts.gate_up_proj"]
