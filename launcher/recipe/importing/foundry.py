"""Importing an LLM Foundry config.

The config states the global batch size, so the importer need not compute that size from the number of GPUs.
"""

import re
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import adapters, jobs
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.sources import load_dataset_sources

# The default settings of LLM Foundry's AdamW and Lion optimizers. Both use decoupled weight decay.
_ADAMW: dict[str, Any] = {"lr": 1e-3, "betas": [0.9, 0.95], "weight_decay": 1e-5}
_LION: dict[str, Any] = {"lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0}
_DEEPEST = 3
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def from_foundry(config: dict[str, Any]) -> Conversion:
    used: set[str] = set()
    made = Conversion("LLM Foundry", _resolved(config, config, used, 0))
    _refuse_other_jobs(made)
    made.carry("model.name", "model.pretrained_model_name_or_path")
    made.take("model.name")
    made.take("model.pretrained")
    made.take_if("tokenizer.name", made.get("model.name"))
    made.carry("model.adapter", "model.pretrained_lora_id_or_path")
    made.set("method.name", "lora" if made.peek("model.peft_config") or made.get("model.adapter") else "full")
    if made.peek("model.peft_config"):
        for key, name, default in (("rank", "r", 8), ("alpha", "lora_alpha", 8), ("dropout", "lora_dropout", 0)):
            made.carry_number(f"method.{key}", f"model.peft_config.{name}", default=default)
        adapters.carry_targets(made, "model.peft_config.target_modules", made.take("model.peft_config.target_modules"))
        adapters.carry_variants(made, "model.peft_config.")
        adapters.carry_saved_modules(made, "model.peft_config.modules_to_save")
        made.take("model.peft_config.task_type")
        made.take("model.peft_config.peft_type")
    _data(made)
    _training(made)
    # A variable that `${...}` referred to has already been substituted, so do not report it as a dropped setting.
    for name in used:
        made.take(name)
    return made


def _refuse_other_jobs(made: Conversion) -> None:
    if made.peek("train_loader") is None:
        raise jobs.refusal(jobs.EVALUATION, "there is no train_loader")
    for name in ("model.name", "train_loader.name", "model.peft_config.task_type"):
        if job := jobs.job_named(str(made.peek(name, default=""))):
            raise jobs.refusal(job, f"{name} is {made.peek(name)}")
    if made.is_on("load_path"):
        raise BadInput(
            "these settings start from a Composer checkpoint (load_path is set), which shardfit cannot read. Convert "
            "it with LLM Foundry's convert_composer_to_hf.py, name the result in model.pretrained_model_name_or_path, "
            "set model.pretrained: true, and remove load_path."
        )
    if not made.peek("model.pretrained_model_name_or_path") or made.peek("model.pretrained") is False:
        raise jobs.refusal(jobs.FROM_SCRATCH, "the model loads no pretrained weights")
    if str(kind := made.peek("model.peft_config.peft_type", default="LORA")).upper() != "LORA":
        raise BadInput(f"peft_type is {kind!r:.60} in the LLM Foundry settings, and shardfit's adapters are LoRA.")


def _resolved(value: Any, root: dict[str, Any], used: set[str], depth: int) -> Any:
    """Replace each `${a.b}` reference in `value` with the scalar at that key of `root`, and add the key to `used`.

    References inside longer strings are replaced too. OmegaConf resolvers are never run.
    """
    if isinstance(value, dict):
        return {key: _resolved(child, root, used, depth) for key, child in value.items()}
    if isinstance(value, list):
        return [_resolved(child, root, used, depth) for child in value]
    if not isinstance(value, str) or depth > _DEEPEST or len(_REFERENCE.findall(value)) > _DEEPEST:
        return value

    def follow(match: re.Match[str]) -> Any:
        target: Any = root
        for part in match[1].split("."):
            target = target.get(part) if isinstance(target, dict) else None
        if target is None or isinstance(target, dict | list):
            return match[0]
        used.add(match[1])
        return _resolved(target, root, used, depth + 1)

    whole = _REFERENCE.fullmatch(value)
    return follow(whole) if whole else _REFERENCE.sub(lambda match: str(follow(match))[:4096], value)


def _data(made: Conversion) -> None:
    for key, loader in (("data.path", "train_loader"), ("data.eval_path", "eval_loader")):
        if not (path := made.take(f"{loader}.dataset.hf_name")):
            reason = f"shardfit does not read MDS shards; name the source data in {key}"
            record = made.lose if key == "data.path" else made.ignore
            for part in ("local", "remote", "streams"):
                if shards := made.peek(f"{loader}.dataset.{part}"):
                    record(f"{loader}.dataset.{part}", shards, reason)
            made.ignore_matching(rf"{loader}\.(name|dataset\.split)", "it is for the shards")
            continue
        made.take(f"{loader}.name")
        options = f"{loader}.dataset.hf_kwargs"
        sources = load_dataset_sources(
            made,
            f"{loader}.dataset",
            str(path),
            files=made.take(f"{options}.data_files", f"{options}.data_dir"),
            split=made.take(f"{loader}.dataset.split"),
            revision=made.take(f"{options}.revision"),
            subset=made.take(f"{options}.name"),
        )
        made.set(key, sources, loader)
    made.carry_number("data.max_length", "train_loader.dataset.max_seq_len", "max_seq_len")
    for name in ("max_seq_len", "eval_loader.dataset.max_seq_len", "tokenizer.kwargs.model_max_length"):
        made.take_if(name, made.get("data.max_length"))
    made.set("data.packing", made.take("train_loader.dataset.packing_ratio") not in (None, 1))
    made.carry("data.shuffle", "train_loader.dataset.shuffle")
    prompts = made.take("train_loader.dataset.target_prompts", default="none")
    responses = made.take("train_loader.dataset.target_responses", default="last")
    made.set("data.train_on", "all" if prompts == "all" else "replies" if responses == "all" else "last")
    if prompts not in ("all", "none") or (prompts, responses) == ("all", "last"):
        made.lose("train_loader.dataset.target_prompts", prompts, f"data.train_on={made.get('data.train_on')} is used")
    made.notes.append("A prompt and its response go through the chat template, where LLM Foundry only joins them.")


def _training(made: Conversion) -> None:
    made.carry_number("train.batch_size", "global_train_batch_size")
    _carry_time(made, "max_duration", {"ep": "train.epochs", "": "train.epochs", "ba": "train.steps"})
    _carry_time(made, "eval_interval", {"ba": "train.eval_every"})
    _carry_time(made, "save_interval", {"ba": "output.save_every"})
    made.carry_number("train.seed", "seed", default=17)
    if made.peek("algorithms.gradient_clipping.clipping_type") == "norm":
        made.take("algorithms.gradient_clipping.clipping_type")
        made.carry_number("train.clip", "algorithms.gradient_clipping.clipping_threshold")
    else:
        made.set_null("train.clip")
    name = made.carry_optimizer("optimizer.name", default="decoupled_adamw")
    usual = _LION if "lion" in name else _ADAMW
    made.carry_number("optimizer.lr", "optimizer.lr", default=usual["lr"])
    made.carry("optimizer.betas", "optimizer.betas", default=usual["betas"])
    made.carry_number("optimizer.eps", "optimizer.eps")
    rate, decay = made.get("optimizer.lr", 0), made.number("optimizer.weight_decay", default=usual["weight_decay"])
    if decay and rate:
        decay = float(f"{decay / rate:.6g}")
        made.notes.append(
            "Its weight decay is not multiplied by the learning rate and ours is, so it was divided by it. Ours "
            "spares norms and biases."
        )
    made.set("optimizer.weight_decay", decay)
    made.carry_schedule("scheduler.name", str(made.take("scheduler.name", default="constant")), 0)
    _carry_time(made, "scheduler.t_warmup", {"ba": "optimizer.warmup", "dur": "optimizer.warmup"})
    made.set("optimizer.min_lr", float(f"{made.number('scheduler.alpha_f', default=0) * rate:.6g}") or None)
    if (kept := made.number("save_num_checkpoints_to_keep", default=0)) > 0:
        made.set("output.keep", kept)
    if patience := made.peek("callbacks.early_stopper.patience"):
        made.lose("callbacks.early_stopper.patience", patience, "a length of time; train.patience counts evaluations")
    loggers = list(dict.fromkeys(key.partition(".")[0] for key in made.peek("loggers") or {}))
    made.carry_trackers("loggers", loggers)
    for logger in loggers:
        if made.peek(f"loggers.{logger}") == {}:
            made.take(f"loggers.{logger}")


def _carry_time(made: Conversion, name: str, keys: dict[str, str]) -> None:
    """Import a Composer duration, such as `2ep` (two epochs). `keys` maps each unit to the recipe key to set.

    A duration in any other unit is not imported.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(\D*)", str(made.peek(name)))
    if match and match[2] in keys:
        made.take(name)
        made.set(keys[match[2]], float(match[1]) if "." in match[1] else int(match[1]), name)
