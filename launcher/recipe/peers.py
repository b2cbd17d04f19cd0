"""The names that other fine-tuning tools use for shardfit's recipe keys.

The importers look up settings by these names. Error messages use the names to suggest the matching shardfit key.
"""

# Maps recipe keys for LoRA variants to other tools' names for the same settings. The values need no conversion.
OPTIMIZATIONS_BY_KEY = {
    "method.dora": ("use_dora", "peft_use_dora"),
    "method.rslora": ("use_rslora", "peft_use_rslora"),
}
SYSTEM_PROMPT = ("default_system_message", "default_system", "system_prompt")
PATIENCE = ("early_stopping_patience", "early_stopping_steps")
# Training scripts have different names for the same flag. This maps the name that the importer uses, such as
# `learning_rate`, to the other names, such as `lr`.
SPELLINGS = {
    "model_name_or_path": ("model", "model_name", "base_model"),
    "data_path": ("dataset", "dataset_name", "train_file", "train_data_path"),
    "eval_data_path": ("validation_file",),
    "learning_rate": ("lr",),
    "num_train_epochs": ("epochs", "num_epochs"),
    "per_device_train_batch_size": ("train_batch_size", "batch_size"),
    "gradient_accumulation_steps": ("gradient_accumulation",),
    "lr_scheduler_type": ("scheduler",),
    "optim": ("optimizer",),
    "lora_target_modules": ("target_modules",),
    "output_dir": ("project_name",),
    "report_to": ("log",),
    "use_peft": ("peft", "use_lora"),
    "load_in_4bit": ("use_int4", "q_lora"),
}
_NAMES = {
    "model.name": "model_name_or_path pretrained_model_name_or_path",
    "model.revision": "model_revision revision_of_model",
    "model.adapter": "lora_model_dir adapter_name_or_path pretrained_lora_id_or_path",
    "model.attention": "attn_implementation flash_attention flash_attn",
    "model.special_tokens": "tokens add_tokens add_special_tokens eos_token pad_token",
    "data.path": "data_path datasets train_loader train_dataset pretraining_dataset dataset_mixture dataset_mixer",
    "data.eval_path": "eval_data_path test_datasets eval_dataset eval_loader dataset_test_split",
    "data.eval_fraction": "val_set_size val_size test_split_size",
    "data.split": "train_split dataset_train_split",
    "data.subset": "dataset_config_name dataset_config",
    "data.limit": "max_train_samples max_samples",
    "data.columns": "dataset_text_field text_column field_messages image_column",
    "data.image_dir": "media_dir image_folder",
    "data.image_tokens": "image_max_pixels max_pixels image_size",
    "data.max_length": "sequence_len cutoff_len max_seq_len max_seq_length model_max_length block_size",
    "data.packing": "sample_packing neat_packing",
    "data.chat_template": "chat_template_jinja chat_template_path custom_chat_template template",
    "data.template_args": "chat_template_kwargs",
    "data.system_prompt": " ".join([*SYSTEM_PROMPT, "system", "system_message"]),
    "data.train_on": "train_on_inputs train_on_prompt train_on_source mask_history assistant_only_loss",
    "objective": "rl stage",
    "objective.beta": "rl_beta dpo_beta pref_beta",
    "objective.loss": "loss_type pref_loss dpo_loss_type",
    "objective.label_smoothing": "dpo_label_smoothing",
    "objective.sft_weight": "rpo_alpha pref_ftx",
    "objective.margin": "simpo_gamma",
    "objective.desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "objective.undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
    "objective.temperature": "kd_temperature",
    "objective.reward": "reward_funcs reward_weights",
    "objective.group_size": "num_generations",
    "objective.max_new_tokens": "max_completion_length",
    "objective.server": "use_vllm vllm_server_base_url",
    "objective.reference": "ref_model model_ref ref_model_adapters",
    "objective.teacher": "teacher_model teacher_model_name_or_path",
    "method": "use_peft finetuning_type load_in_4bit quantization_bit",
    "method.vision": "freeze_vision_tower freeze_multi_modal_projector freeze_mm_modules tune_mm_mlp_adapter",
    "method.rank": "r lora_r lora_rank",
    "method.alpha": "lora_alpha",
    "method.dropout": "lora_dropout",
    "method.targets": "lora_target_modules lora_target lora_target_linear",
    "method.embeddings": "modules_to_save lora_modules_to_save additional_target",
    "method.experts": "target_parameters lora_target_parameters",
    **{key: " ".join(names) for key, names in OPTIMIZATIONS_BY_KEY.items()},
    "strategy.config": "deepspeed",
    "strategy.context_parallel": "context_parallel_size sequence_parallel_degree",
    "train.batch_size": "per_device_train_batch_size gradient_accumulation_steps global_train_batch_size "
    "global_batch_size",
    "train.epochs": "num_train_epochs max_duration",
    "train.steps": "max_steps",
    "train.eval_every": "eval_steps eval_interval",
    "train.best_by": "metric_for_best_model",
    "train.patience": " ".join([*PATIENCE, "early_stopping"]),
    "train.precision": "bf16 pure_bf16 fp16 torch_dtype dtype",
    "train.recompute": "gradient_checkpointing activation_checkpointing",
    "train.clip": "max_grad_norm clipping_threshold",
    "train.router_loss": "router_aux_loss_coef moe_aux_loss_coef",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.schedule": "lr_scheduler_type lr_scheduler",
    "optimizer.warmup": "warmup_steps warmup_ratio t_warmup",
    "optimizer.min_lr": "cosine_min_lr_ratio",
    "output.dir": "output_dir",
    "output.save_every": "save_steps save_interval",
    "output.keep": "save_total_limit save_num_checkpoints_to_keep",
    "output.keep_best": "load_best_model_at_end",
    "output.trackers": "report_to",
}
_KEYS = {
    spelling: key
    for key, names in _NAMES.items()
    for name in names.split()
    for spelling in (name, *SPELLINGS.get(name, ()))
}
_DIFFERENCES = {
    "train.batch_size": "counts all the sequences of a step, on all devices",
    "data.image_tokens": "counts an image's tokens, and not its pixels",
    "method.vision": "is frozen, projector or all",
}


def our_key(name: str) -> str | None:
    """Return the recipe key that matches another tool's setting, or None. Any section prefix in `name` is ignored."""
    return _KEYS.get(name.rpartition(".")[2].lower().replace("-", "_"))


def suggestion_for(name: str) -> str | None:
    key = our_key(name)
    return key and f"Did you mean {key}?" + (f" It {_DIFFERENCES[key]}." if key in _DIFFERENCES else "")
