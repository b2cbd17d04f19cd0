"""Importing an Axolotl config. Where the config omits a setting, this module uses Axolotl's default value."""

from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import adapters, axolotl_images, distillation, grpo, jobs, preference
from launcher.recipe.importing.axolotl_data import carry_data
from launcher.recipe.importing.conversion import Conversion, CountGpus, replicas

_OTHER_JOBS = {
    "reward_model": jobs.REWARD_MODEL,
    "process_reward_model": jobs.REWARD_MODEL,
    "diffusion": jobs.DIFFUSION,
    "num_labels": jobs.CLASSIFIER,
    "reinit_weights": jobs.FROM_SCRATCH,
    "merge_lora": jobs.MERGING,
    "inference": jobs.INFERENCE,
}
# Matches the Axolotl plugins that can be dropped without changing the trained model. They only speed up a run, log it,
# or evaluate the result.
_HARMLESS_PLUGINS = "liger|cut cross entropy|kernels|expert parallel|swanlab|lm eval"
_TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def from_axolotl(config: dict[str, Any], count_gpus: CountGpus) -> Conversion:
    made = Conversion("Axolotl", config)
    _objective(made)
    _refuse_other_jobs(made)
    _plugins(made)
    made.carry("model.name", "base_model")
    for name in ("base_model_config", "tokenizer_config"):
        made.take_if(name, made.get("model.name"))
    made.set("model.revision", (revision := made.take("revision_of_model")) and str(revision))
    made.carry("model.rope_scaling", "overrides_of_model_config.rope_scaling", "rope_scaling")
    _tokens(made)
    carry_data(made)
    _method(made)
    axolotl_images.carry_images(made)
    adapters.settle_unused(made)
    made.ignore_matching(r"quantization\..+", "only `axolotl quantize` reads it")
    _training(made, count_gpus)
    if preference.compares_replies(made):
        preference.suit_to_comparisons(made)
    elif made.get("objective.name") == "grpo":
        grpo.suit_to_prompts(made, "trl.", int(float(made.original("gradient_accumulation_steps") or 1)))
    return made


def _refuse_other_jobs(made: Conversion) -> None:
    for name, job in _OTHER_JOBS.items():
        if made.is_on(name):
            raise jobs.refusal(job, f"{name} is set")
    if made.is_on("quantization") and not made.peek("datasets", "pretraining_dataset"):
        raise jobs.refusal(jobs.MERGING, "quantization is set, and there are no datasets")
    # Raise BadInput if the model class is a classifier, an encoder or a reward model. A vision-language class is
    # allowed.
    model_class = str(made.peek("model_type", "type_of_model", default=""))
    for job in (jobs.CLASSIFIER, jobs.ENCODER, jobs.REWARD_MODEL):
        if jobs.has_word(model_class, job.words):
            raise jobs.refusal(job, f"model_type is {model_class}")
    if trainer := made.peek("trainer_cls"):
        raise preference.unsupported("trainer_cls", trainer)
    if made.is_on("gptq"):
        raise BadInput(
            "these settings tune a GPTQ base (gptq is set), which shardfit cannot load. Name the unquantized model in "
            "base_model, remove gptq, and set adapter: qlora."
        )


def _plugins(made: Conversion) -> None:
    plugins = made.take("plugins", default=[])
    for at, plugin in enumerate(map(str, plugins if isinstance(plugins, list) else [plugins])):
        if jobs.has_word(plugin, _HARMLESS_PLUGINS):
            made.ignore(f"plugins[{at}]", plugin, "")
        elif plugin.endswith(".KDPlugin"):  # The plugin does nothing unless `kd_trainer` is set.
            continue
        elif job := jobs.job_named(plugin):
            raise jobs.refusal(job, f"it loads {plugin}")
        else:
            made.lose(f"plugins[{at}]", plugin, "plugins are not run")


def _tokens(made: Conversion) -> None:
    """Convert an Axolotl config's added tokens and special tokens to the recipe's `model.special_tokens`.

    Axolotl's keys for them are `tokens` and `special_tokens`. `tokens` is normally a list of tokens to add, but some
    configs write it as a dict with keys such as `eos_token`.
    """
    tokens = {role: made.take(f"special_tokens.{role}", f"tokens.{role}") for role in _TOKEN_ROLES}
    if isinstance(others := made.take("tokens"), dict):
        made.leave("tokens", others)
    else:
        tokens["added_tokens"] = others
    tokens["additional_special_tokens"] = made.take("special_tokens.additional_special_tokens")
    made.set("model.special_tokens", {role: token for role, token in tokens.items() if token} or None)


def _objective(made: Conversion) -> None:
    kind = made.take("rl")
    if made.is_on("kd_trainer"):
        if kind:
            raise BadInput(f"the Axolotl settings have both kd_trainer and rl: {kind!s:.40}. Remove one.")
        return distillation.carry_axolotls(made)
    made.ignore_matching(r"kd_\w+", "Axolotl distills only with kd_trainer")
    if not kind:
        return
    if kind == "grpo":
        return grpo.carry_axolotls(made)
    beta = made.number("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha", default=0.1)
    if kind in ("dpo", "ipo"):
        losses = "ipo" if kind == "ipo" else made.take("dpo_loss_type", default="sigmoid")
        preference.carry_dpo(made, beta, losses, made.take("dpo_loss_weights"), made.number("rpo_alpha", default=0))
        preference.note_unused_smoothing(made, "dpo_label_smoothing")
    elif kind == "kto":
        weights = [made.number(f"kto_{side}_weight") or 1 for side in ("desirable", "undesirable")]
        preference.carry_kto(made, beta, *weights)
    elif kind == "simpo":
        preference.carry_trls_simpo(made, beta)
    elif kind == "orpo":
        preference.carry_orpo(made, beta)
    else:
        raise preference.unsupported("rl", kind)


def _method(made: Conversion) -> None:
    adapter = str(made.take("adapter") or "").lower()
    if adapter not in ("", "lora", "qlora"):
        raise BadInput(f"adapter is {adapter!r:.60} in the Axolotl settings, and shardfit has only lora and qlora.")
    if not adapter:
        made.set("method.name", "full")
        return
    made.set("method.name", adapter)
    if made.take("load_in_4bit") and adapter == "lora":
        made.ignore("load_in_4bit", True, "Axolotl quantizes only under adapter: qlora; here that is method=qlora")
    made.carry("model.adapter", "lora_model_dir")
    for key, name in (("rank", "lora_r"), ("alpha", "lora_alpha"), ("dropout", "lora_dropout")):
        made.carry_number(f"method.{key}", name)
    adapters.carry_variants(made)
    made.take_if("peft_init_lora_weights", True)
    _targets(made)
    adapters.carry_experts(made, "lora_target_parameters")
    adapters.carry_saved_modules(made, "lora_modules_to_save")


def _targets(made: Conversion) -> None:
    targets = made.take("lora_target_modules")
    if made.take("lora_target_linear"):
        adapters.carry_targets(made, "lora_target_modules", "all-linear")
        if isinstance(targets, list) and (beyond := sorted(adapters.EMBEDDINGS.intersection(map(str, targets)))):
            made.lose("lora_target_modules", beyond, "these are not adapted; method.embeddings=true trains them whole")
    elif not targets and made.is_on("lora_target_parameters"):
        made.lose(
            "lora_target_modules",
            [],
            "Axolotl adapts only lora_target_parameters; here the linear modules of method.targets are adapted too",
        )
    else:
        adapters.carry_targets(made, "lora_target_modules", targets)


def _training(made: Conversion, count_gpus: CountGpus) -> None:
    per_gpu = made.number("micro_batch_size", default=1) * made.number("gradient_accumulation_steps", default=1)
    per_gpu = made.number("batch_size", default=per_gpu)
    sharing = made.number("context_parallel_size", "sequence_parallel_degree", default=1)
    sharing *= made.number("tensor_parallel_size", default=1)
    made.set("train.batch_size", per_gpu * replicas(count_gpus, sharing), "micro_batch_size")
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
    warmup = 2 if warmup == 1 else warmup  # Axolotl turns a warm-up of one step into two steps, so do the same.
    made.carry_schedule("lr_scheduler", str(made.take("lr_scheduler", default="cosine")), warmup)
    if made.get("optimizer.schedule") == "cosine":
        floor = made.number("cosine_min_lr_ratio", default=0) * made.get("optimizer.lr", 0)
        made.set("optimizer.min_lr", floor or None)
    else:
        made.ignore_matching("cosine_min_lr_ratio", "the schedule is not cosine")
    made.set("output.keep", 4)
    for key, name in (
        ("train.eval_every", "eval_steps"),
        ("output.save_every", "save_steps"),
        ("output.keep", "save_total_limit"),
    ):
        # Import these settings only if they are whole numbers. Axolotl also accepts a fraction of the total steps, such
        # as `save_steps: 0.25`, which is not imported.
        if isinstance(made.peek(name), int) and made.peek(name) > 0:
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
