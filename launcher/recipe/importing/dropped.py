"""Classifying the settings that an import does not carry over, by whether dropping them changes the trained model.

A setting is called harmless only if it is known to be. A setting that matches none of this module's tables is listed as
unknown.
"""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Effect(Enum):
    """How dropping an imported setting affects the trained model.

    Each member's value is the heading under which such settings are listed for the user.
    """

    CHANGES = "Not carried over, and changes the trained model:"
    UNKNOWN = "Not carried over, and unknown to the importer, so it may change the trained model:"
    HARMLESS = "Not carried over, and harmless:"


@dataclass(frozen=True)
class Dropped:
    name: str
    value: Any
    effect: Effect
    reason: str

    def __str__(self) -> str:
        hidden = _without_secrets(self.name, self.value)
        shown = _HIDDEN if hidden == _HIDDEN else repr(hidden)
        shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
        return f"{self.name}: {shown} ({self.reason})" if self.reason else f"{self.name}: {shown}"


# Each table below maps a regular expression for a setting's name to the explanation that the user is shown. The
# expression must match whole dot-separated parts of the name: `lr` matches `optimizer.lr`, but not `min_lr`.

# Settings that change the trained model when they are dropped, even if their value is false, zero or `none`.
_CHANGES_WHEN_OFF = {
    r"double_quant(ization)?|bnb_4bit_use_double_quant|use_bnb_nested_quant": "qlora always quantizes the scales too",
    r"disable_dropout": "dropout is off for pairs",
    r"average_tokens_across_devices": "the loss is the mean over all of a step's targets",
    r"add_special_tokens|append_concat_token": "the template places these tokens; `shardfit data` shows them",
    r"train_on_eo[st]": "the token that ends each reply is a target",
    r"(peft_)?init_lora_weights": "the adapter starts as plain LoRA does",
    r"(peft_)?layers_to_transform": "every layer is adapted; a regular expression in method.targets selects layers",
    r"embedding_lr(_scale)?": "all weights have one learning rate",
}
_MODEL_CONFIG = r"config_overrides|overrides_of_model_config|model_config(_kwargs)?"
_CHANGES = {
    r"unfrozen_parameters|freeze_(?!vision|multi_modal|mm_)\w+|(num_)?frozen_\w+|trainable(_layers)?|lisa_\w+|"
    r"spectrum_\w+|layer_freezing|use_llama_pro": "shardfit cannot freeze part of a model; method=lora trains less",
    r"qat|use_onebitllms|nvfp4_merge_aware": "there is no quantization-aware training",
    r"fp8(_backend)?": "matmuls run in 16 bits, and not in FP8",
    r"load_in_8bit|use_int8|quantization(_bit)?|bits": "the base is not quantized; method=qlora has 4 bits",
    r"(bnb_4bit_)?quant(ization)?_(type|method)|bnb_config_kwargs|quant_config": "qlora uses bitsandbytes' NF4",
    r"ref_model_quantization_bit": "the reference model is not quantized",
    r"(use_)?q?(galore|apollo|badam|adam_mini|muon|dion|grokfast)\w*|optim_(args|config|target_modules)|"
    r"adam_(beta3|epsilon2)": "the optimizers are adamw, adamw8bit, lion and sgd, with no such option",
    r"loraplus_\w+|lr_groups": "all weights have one learning rate",
    r"pissa_\w+|loftq_\w+": "the adapter starts as plain LoRA does",
    r"relora\w*|jagged_restart_\w+": "the adapter is never merged and restarted",
    r"(lora_)?(rank|alpha)_pattern": "every adapted module has one rank and one alpha",
    r"(peft_)?layers_pattern|(lora_)?exclude_modules": "select modules with a regular expression in method.targets",
    r"(lora_)?modules_to_save|additional_target|(peft_)?trainable_token_indices|lora_bias|bias": (
        "these stay frozen; method.embeddings=true trains the embeddings and the head"
    ),
    r"(lora_)?target_parameters": "these are not adapted; method.experts=true adapts both matrices of every expert",
    r"peft_layer_replication|mixture_of_depths|shift_attn|s2_attention|scaling_softmax\w*|use_pose|pose_\w+": (
        "the model's architecture stays as published"
    ),
    r"rope_scaling|rope_theta": "positions are not rescaled; model.rope_scaling does that",
    r"output_router_logits|router_aux_loss_coef": "there is no load-balancing loss unless train.router_loss is set",
    r"neftune_\w+": "no noise is added to the embeddings",
    r"use_(dft|asft|eaft)(_loss)?|(asft|eaft)_\w+|label_smoothing_factor|z_loss\w*": "the loss is plain cross-entropy",
    r"ld_alpha|(dpo_)?use_weighting|f_(alpha_)?divergence\w+|pref_bco_weight|dpo_norm_loss|reference_free": (
        "the preference loss has no such term"
    ),
    r"sync_ref_model|ref_model_(mixup_alpha|sync_steps)": "the reference model stays fixed",
    r"lr_scheduler_(kwargs|config)|lr_quadratic_warmup|cosine_\w+_lr_ratio|lr_div_factor|t_max|t_warmup": (
        "the schedule is a linear warm-up, then optimizer.schedule down to optimizer.min_lr"
    ),
    r"max_(prompt|completion|target)_len(gth)?|truncation_mode|excess_length_strategy": (
        "an example is cut only at its end, at data.max_length"
    ),
    r"min_sample_len|dataset_exact_deduplication|dataset_shard_\w+|shards(_idx)?|skip|num_samples|"
    r"max_train_examples": "every example is used; data.limit takes the first ones",
    r"group_by_length|curriculum_sampling|sample_packing_sequentially|train_sampling_strategy": (
        "batches are drawn at random; data.shuffle=false keeps the file's order"
    ),
    r"batching_strategy|auto_find_batch_size": "every step has train.batch_size sequences",
    r"packing_strategy": "whole examples are packed, and never see each other",
    r"(dataloader_)?drop_last": "an epoch's last, short batch is trained on too",
    r"roles_to_train|message_field_training\w*|target_responses": "the replies are the targets; see data.train_on",
    r"message_property_mappings|message_field_(role|content)|roles|\w+_tag|field_(human|model)": (
        "turns are read by OpenAI's or ShareGPT's names; rename others in the data"
    ),
    r"drop_system_message": "system turns are kept",
    r"field_thinking|template_thinking_key|split_thinking|preserve_thinking": "the template decides about reasoning",
    r"chat_template\w*|conversation|tool_format|prompt_template\w*": "data.chat_template decides how turns are written",
    r"preprocessing_fn|input_transform|script_url|dataset_format|formatting_func": (
        "no code is run on the data; data.columns maps its columns"
    ),
    r"tokenizer_(config|name)\w*|tokenizer\.name|tokenizer_use_mistral_common|added_tokens_overrides|"
    r"split_special_tokens": "the model's own tokenizer is used as published",
    r"new_special_tokens_config|init_special_tokens|fix_untrained_tokens": (
        "model.special_tokens adds tokens, which start at the mean embedding"
    ),
    r"resume_from_checkpoint|lora_weight_path|adapter_folder": "training starts afresh; see model.adapter",
    r"early_stopping\w*|early_stopper|load_best_model_at_end|metric_for_best_model": (
        "the last step is the result; train.patience and output.keep_best go by the evaluation loss, or train.best_by"
    ),
    r"max_duration": "one epoch is trained; set train.epochs or train.steps",
    r"llmcompressor": "pruned weights are not kept at zero",
    r"algorithms": "Composer's algorithms are not applied",
}
_HARMLESS = {
    r"\w*(fsdp|deepspeed|checkpointing|offload|parallel|ddp)\w*|(\w+_)?(flash|xformers|sdpa?|flex|eager|sage)_\w+|"
    r"attn_(impl\w*|uses_sequence_id)|\w+_attn_impl|\w*(bf16|fp16|tf32)\w*|b?float(16|32)|\w*precision|\w*dtype|"
    r"\w*micro_?batch\w*|\w*eval_batch_size|max_memory\w*|gpu_memory_limit|init_(device|config)|device(_map)?|"
    r"\w*(liger|kernel|unsloth|scattermoe|sonicmoe|torch_compile|tiled_mlp|cross_entropy)\w*|experts_implementation|"
    r"dsv4_\w+|dist_\w+|(dp|cp|mp)_\w+|low_cpu_mem_usage|local_rank|padding_free|batch_flattening|pad_to_\w+|"
    r"use_reentrant\w*|recompute_\w+|overlap_\w+|\w+_fusion|moe_(grouped_gemm|token_dispatcher_type)|"
    r"use_(distributed_optimizer|kt|mca|ray|cache)|kt_\w+|ray_\w+|accelerat(e|or)_config|expandable_segments|"
    r"experimental_skip_move_to_device|llama4_linearized_experts|quantize_moe_experts|bnb_4bit_quant_storage|"
    r"precompute_ref_\w+|upcast_\w+|gc_steps|torch_empty_cache_steps|(lora_)?fan_in_fan_out|padding(_side)?": (
        "the planner decides"
    ),
    r"(hf_)?trust_remote_code": "give --trust-remote-code to the command",
    r"push_to_hub|(hf_)?hub_\w+|repo_id|username|merge_adapter": "`shardfit export` merges and publishes",
    r"eot_tokens": "the chat template's stop tokens are found",
    r"freeze_(vision_tower|multi_modal_projector|mm_modules)|(image|video|audio)_\w+": "the data is text",
    r"(use_)?(wandb|mlflow|swanlab|comet|trackio|tensorboard|otel)\w*|log(gers|ging)?(_\w+)?|\w+_log_interval|"
    r"run_name|report_to|max_split_size_mb|"
    r"plot_loss|progress_bar|disable_tqdm|debug|strict|python_log_level|profiler\w*|include_\w+|loss_watchdog_\w+|"
    r"(speed|lr|memory|optimizer)_monitor|runtime_estimator|scheduled_gc|hf_checkpointer|skip_memory_metrics|"
    r"saves?_\w+|overwrite_\w+|output_dir|auto_?resume\w*|load_weights_only|export_hf_on_finish|"
    r"do_(\w*eval|predict)|evals?_\w+|evaluation_strategy|max_eval_\w+|icl_\w+|mmlu_\w+|compute_accuracy|"
    r"predict_with_generate|max_new_tokens|sample_backend|generat(e|ion)_\w+|greater_is_better|dataset_test_split|"
    r"dataloader_\w+|\w*num_(workers|proc)|dataset_(processes|prepared_path|keep_in_memory)|pin_memory|"
    r"persistent_workers|prefetch_factor|timeout|\w*cache_dir|tokenized_path|lazy_preprocess|preprocessing_batch_size|"
    r"remove_unused_columns|skip_prepare_dataset|(dataset_)?streaming\w*|buffer_size|shuffle_\w+|data_seed|"
    r"sample_packing_(group|bin)_size|pretrain_multipack_\w+|decoder_only_format|allow_pad_trimming|"
    r"(model|tokenizer)_type|cls_model_config|base_model_ignore_patterns|tokenizer_(use_fast|legacy)|"
    r"use_fast_tokenizer|resize_\w+|(hf_)?use_auth_token|model_quantization_config\w*|variables|env": "",
}
_SECRET = re.compile(
    r"(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!stop_)(?<!mask_)(?<![a-z])token$|api_?key|access_key|(wandb|private)_key|"
    r"passw(or)?d|secret|credential|webhook|^env\.",
    re.IGNORECASE,
)
# Matches secrets to hide when a dropped setting is printed: a URL's user and password, a URL's query, and a Hugging
# Face token.
_SECRET_IN_TEXT = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\w+=\S+|\bhf_[A-Za-z0-9]{20,}")
_HIDDEN = "(hidden)"
# Maps a name prefix, such as `galore_`, to the setting that enables the options with that prefix, such as `use_galore`.
# If that setting is off, the options have no effect, so they are not reported as dropped.
_SWITCHED_OPTIONS = {
    "galore_": "use_galore",
    "apollo_": "use_apollo",
    "badam_": "use_badam",
    "pissa_": "pissa_init",
    "asft_": "use_asft_loss",
    "ref_model_mixup_alpha": "sync_ref_model",
    "ref_model_sync_steps": "sync_ref_model",
    "loraplus_lr_embedding": "loraplus_lr_ratio",
}


def is_off(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in ("", "false", "no", "none", "off", "0", "0.", "0.0")
    return not value


def is_harmless(name: str) -> bool:
    dropped = _classify(name, True)
    return dropped is not None and dropped.effect is Effect.HARMLESS


def classify(settings: dict[str, Any]) -> list[Dropped]:
    """Classify the settings that an import did not use, by whether dropping each one changes the trained model.

    A setting whose value is false or zero is normally left out of the result. It is included if shardfit behaves
    differently: `double_quant: false` is included, because shardfit's QLoRA always uses double quantization.
    """
    idle = tuple(prefix for prefix, switch in _SWITCHED_OPTIONS.items() if is_off(settings.get(switch)))
    judged = [_classify(name, value) for name, value in settings.items() if not name.startswith(idle)]
    return [dropped for dropped in judged if dropped]


def _classify(name: str, value: Any) -> Dropped | None:
    is_for_evaluation = name.startswith(("eval_loader.", "test_datasets["))
    if reason := _reason(_CHANGES_WHEN_OFF, name):
        return Dropped(name, value, Effect.HARMLESS if is_for_evaluation else Effect.CHANGES, reason)
    # A setting that overrides the model's config.json matters even if its value is false or zero. So handle it before
    # the `is_off` test below, which skips such values.
    is_config = _has_part(_MODEL_CONFIG, name) and value != {}
    if is_config and not re.search("attn_impl|attn_uses|use_cache|router", name):
        return Dropped(name, value, Effect.CHANGES, "the model's config is used as published")
    if is_off(value):
        return None
    if is_for_evaluation:
        return Dropped(name, value, Effect.HARMLESS, "it affects only evaluation")
    if reason := _reason(_CHANGES, name):
        return Dropped(name, value, Effect.CHANGES, reason)
    reason = _reason(_HARMLESS, name)
    if reason is not None or _SECRET.search(name):
        return Dropped(name, value, Effect.HARMLESS, reason or "")
    return Dropped(name, value, Effect.UNKNOWN, "")


def _has_part(pattern: str, name: str) -> bool:
    return bool(re.search(rf"(^|\.)({pattern})($|\.)", name))


def _reason(table: dict[str, str], name: str) -> str | None:
    return next((reason for pattern, reason in table.items() if _has_part(pattern, name)), None)


def _without_secrets(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(str(key), child) for key, child in value.items()}
    if isinstance(value, list):
        return [_without_secrets(name, child) for child in value]
    if _SECRET.search(name) and not isinstance(value, bool):
        return _HIDDEN
    return _SECRET_IN_TEXT.sub(_HIDDEN, value) if isinstance(value, str) else value
