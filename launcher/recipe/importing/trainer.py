"""Importing command-line flags in the style of transformers' Trainer.

TRL, FastChat, qlora.py and AutoTrain all take such flags, but each tool has its own defaults.
"""

from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import adapters, distillation, grpo, jobs, media, preference, trl_data, trl_images
from launcher.recipe.importing.commands import Command
from launcher.recipe.importing.conversion import Conversion, CountGpus
from launcher.recipe.importing.sources import load_dataset_sources
from launcher.recipe.importing.training_arguments import carry_training
from launcher.recipe.peers import SPELLINGS

_TRAINER = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "lr_scheduler_type": "linear",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Trainer": _TRAINER | {"lora_r": 8, "lora_alpha": 8},
    "TRL": _TRAINER
    | {"learning_rate": 2e-5, "model_max_length": 1024}
    | {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05},
    "FastChat": _TRAINER
    | {"model_max_length": 512, "lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.05}
    | {"lora_target_modules": "q_proj,v_proj"},
    "qlora.py": {"learning_rate": 2e-4, "max_steps": 10000, "per_device_train_batch_size": 1, "max_grad_norm": 0.3}
    | {"gradient_accumulation_steps": 16, "lr_scheduler_type": "constant", "warmup_ratio": 0.03, "num_train_epochs": 3}
    | {"lora_r": 64, "lora_alpha": 16, "source_max_len": 1024, "target_max_len": 256, "bits": 4}
    | {"lora_target_modules": "all-linear"},
    "AutoTrain": {"learning_rate": 3e-5, "num_train_epochs": 1, "per_device_train_batch_size": 2, "warmup_ratio": 0.1}
    | {"gradient_accumulation_steps": 4, "lr_scheduler_type": "linear", "model_max_length": 2048}
    | {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "lora_target_modules": "all-linear"},
}
# The trainers whose settings and defaults are known only as TRL has them.
_ONLY_TRLS = ("grpo", "gkd", "distillation")
_QLORA_DATA = {
    "alpaca": "tatsu-lab/alpaca",
    "alpaca-clean": "yahma/alpaca-cleaned",
    "oasst1": "timdettmers/openassistant-guanaco",
}
_AUTOTRAIN_BLOCK = 1024
_TRLS_FLAGS = {"assistant_only_loss", "completion_only_loss", "dataset_mixture", "dataset_mixer", "dataset_train_split"}
_PREFERENCE_FLAGS = ("beta", "dpo_beta", "simpo_gamma", "cpo_alpha", "rpo_alpha", "ref_model", "model_ref")
_TRAINING_FLAGS = {"do_train", "max_steps", "gradient_accumulation_steps", "lora_r", "use_peft", *_TRAINER}


def from_flags(command: Command, settings: dict[str, Any], count_gpus: CountGpus) -> Conversion:
    """Convert a command with flags in the style of transformers' Trainer to a recipe.

    `settings` holds the command's flags, merged with the contents of its config file.
    """
    kind = jobs.trainer_of(command, settings)
    # ms-swift's `rlhf_type` has these names too, with other defaults.
    is_another_tools = kind in _ONLY_TRLS and "trainer" not in settings and settings.keys() & {"rlhf_type", "stage"}
    jobs.refuse_by_flags(settings, None if is_another_tools else kind)
    flags = _respelled(settings)
    tool = "TRL" if kind in _ONLY_TRLS or settings.get("trainer") == "kto" else _tool(command, settings)
    if tool != "TRL" and jobs.job_named(command.name) is jobs.OTHER_IMAGE_TRAINING:
        raise jobs.refusal(jobs.OTHER_IMAGE_TRAINING, f"the program is {command.name}, and is not TRL's")
    if tool == "AutoTrain" and flags.get("use_peft") and "load_in_4bit" not in flags:
        flags.setdefault("quantization", "int4")
    if flags.get("scale_rewards", "") is None:  # For this flag, `none` is a choice and does not mean "unset".
        flags["scale_rewards"] = "none"
    made = Conversion(tool, flags)
    made.take("trainer", "rlhf_type", "stage")
    if not kind and tool != "AutoTrain":
        jobs.refuse_by_surroundings(command)
        _refuse_unnamed_preference(made, command)
    _refuse_without_training(made, command, flags)

    def number(name: str, otherwise: float | None = None) -> Any:
        has_low_rate = tool == "TRL" and made.get("objective.name") and kind != "gkd"
        usual = _DEFAULTS[tool] | ({"learning_rate": 1e-6} if has_low_rate else {})
        return made.number(name, default=usual.get(name, otherwise))

    _objective(made, kind or "sft")
    made.carry("model.name", "model_name_or_path")
    for name in ("tokenizer_name", "tokenizer_name_or_path", "config_name"):
        made.take_if(name, made.get("model.name"))
    made.set("model.revision", (revision := made.take("model_revision")) and str(revision))
    tokens = {role: token for role in ("eos_token", "pad_token") if (token := made.take(role))}
    made.set("model.special_tokens", tokens or None)
    _data(made, number)
    if tool == "TRL":
        trl_data.carry_data(made)
        # In TRL, `max_length=None` turns truncation off. The closest match is shardfit's default,
        # `data.max_length=auto`, which truncates a conversation only at the model's context length.
        # The trainers that sample their replies have no `max_length`.
        if flags.get("max_length", None if kind in ("grpo", "distillation") else 0) is None:
            made.unset("data.max_length")
    _method(made, number, is_lora_script="lora" in command.name)
    if tool == "TRL":
        trl_images.carry_images(made, command)
    adapters.settle_unused(made)
    accumulation = number("gradient_accumulation_steps", 1)
    per_process = number("per_device_train_batch_size") * accumulation
    # A script such as alpaca-lora has both `micro_batch_size` and `batch_size`. There, `batch_size` is the global batch
    # size.
    if made.peek("micro_batch_size") and made.peek("batch_size"):
        made.carry_number("train.batch_size", "batch_size")
    else:
        processes = _processes(command, tool) or count_gpus()
        made.set("train.batch_size", per_process * processes, "per_device_train_batch_size")
    carry_training(made, number, _DEFAULTS[tool]["lr_scheduler_type"])
    made.carry_number("train.router_loss", "router_aux_loss_coef")
    if preference.compares_replies(made):
        preference.suit_to_comparisons(made)
    elif kind == "grpo":
        grpo.suit_to_prompts(made, "", accumulation)
    elif kind in ("gkd", "distillation"):
        distillation.suit_to_trls(made, kind)
    return made


def _respelled(settings: dict[str, Any]) -> dict[str, Any]:
    """Rename each flag to the name that transformers' Trainer has for it."""
    flags = dict(settings)
    for name, others in SPELLINGS.items():
        for other in others:
            if other in flags and name not in flags and not (other == "batch_size" and "micro_batch_size" in flags):
                flags[name] = flags.pop(other)
    return flags


def _tool(command: Command, flags: dict[str, Any]) -> str:
    if "autotrain" in command.program:
        return "AutoTrain"
    named = jobs.objective_named(command.name)
    # "sft" in a program's name does not prove that it is TRL's SFT script. So also require one of these: the command
    # has a config file, it has TRL's --dataset_name flag, or the program's path contains the word "trl".
    is_trls_sft = jobs.has_word(command.program, "trl") or command.config or "dataset_name" in flags
    if (named and (named != "sft" or is_trls_sft)) or flags.keys() & _TRLS_FLAGS:
        return "TRL"
    if command.name == "qlora" or flags.keys() & {"source_max_len", "target_max_len", "bits", "double_quant"}:
        return "qlora.py"
    return "FastChat" if "fastchat" in command.program or "lazy_preprocess" in flags else "Trainer"


def _refuse_without_training(made: Conversion, command: Command, flags: dict[str, Any]) -> None:
    # The example scripts of transformers train only with --do_train, so --do_eval or --do_predict alone means no
    # training. The other tools' scripts train without that flag.
    only_judges = made.tool == "Trainer" and "do_train" not in flags and any(map(made.is_on, ("do_eval", "do_predict")))
    if only_judges or flags.get("do_train") is False:
        job = jobs.INFERENCE if made.is_on("do_predict") else jobs.EVALUATION
        raise jobs.refusal(job, "do_train is not true", "If the program trains all the same, add --do_train.")
    if "model_name_or_path" not in flags:
        if flags.keys() & {"config_name", "model_type", "config_overrides"}:
            raise jobs.refusal(jobs.FROM_SCRATCH, "they give a model's config, and no model_name_or_path")
        raise BadInput(
            "the command names no model, and settings in a program's code cannot be read. Write them out as flags, "
            "starting with --model_name_or_path."
        )
    is_named = jobs.says_training(command.name) or jobs.objective_named(command.name) or "lora" in command.name
    if made.tool == "Trainer" and command.program and not is_named and not flags.keys() & _TRAINING_FLAGS:
        raise BadInput(f"nothing in the command shows that {command.name} trains. If it does, add --do_train.")


def _objective(made: Conversion, kind: Any) -> None:
    if kind in ("sft", "default", "pt"):
        if not made.take_if("loss_type", "nll", "chunked_nll") and (loss := made.peek("loss_type")):
            made.lose("loss_type", loss, "the loss is plain cross-entropy")
        return
    if kind == "grpo":
        return grpo.carry_trls(made)
    if kind in ("gkd", "distillation"):
        return distillation.carry_trls(made, kind)
    beta = made.number("beta", "dpo_beta", default=0.1)
    if kind == "kto":
        if (loss := made.take("loss_type", default="kto")) != "kto":
            raise jobs.refusal(jobs.OTHER_UNPAIRED, f"loss_type is {loss}")
        weights = [made.number(f"{side}_weight", default=1) for side in ("desirable", "undesirable")]
        preference.carry_kto(made, beta, *weights)
        made.take_if("train_sampling_strategy", "sequential")  # TRL shuffles the rows once, and then keeps that order.
    elif kind == "dpo":
        losses, weights = made.take("loss_type", default="sigmoid"), made.take("loss_weights")
        preference.carry_dpo(made, beta, losses, weights, made.number("rpo_alpha", default=0))
        preference.note_unused_smoothing(made, "label_smoothing")
        made.carry("objective.reference", "model_ref", "ref_model")
    elif kind == "cpo" and made.take_if("loss_type", "simpo"):
        preference.carry_trls_simpo(made, beta)
    elif kind == "cpo":
        raise jobs.refusal(jobs.OTHER_PREFERENCE, "CPO, with a loss_type other than simpo")
    elif kind == "simpo":
        preference.carry_simpo(made, beta, made.number("simpo_gamma", default=0.5))
    elif kind == "orpo":
        preference.carry_orpo(made, beta)
    else:
        raise preference.unsupported("the trainer", kind)


def _refuse_unnamed_preference(made: Conversion, command: Command) -> None:
    """Raise BadInput if flags or file names suggest preference tuning, but no objective such as DPO is named."""
    signs = [name for name in _PREFERENCE_FLAGS if made.is_on(name)]
    signs += [name for name in command.surroundings if jobs.objective_named(name) not in (None, "sft")]
    if signs:
        raise BadInput(
            f"{signs[0]} suggests preference tuning, and the command names no objective. Add --trainer dpo, simpo, "
            "orpo or kto; or --trainer sft if it is supervised."
        )


def _processes(command: Command, tool: str) -> int | None:
    """Return the original job's number of data-parallel processes, or None if the command does not say."""
    launcher = command.launcher_flags

    def count(*names: str) -> int | None:
        written = next((str(launcher[name]).partition(" ")[0] for name in names if name in launcher), "1")
        return int(written) if written.isdecimal() else None

    if tool == "qlora.py" and not command.has_launcher:
        # Without a launcher, qlora.py runs one process, which spreads a single copy of the model over the GPUs.
        return 1
    if "num_processes" in launcher:
        return count("num_processes")
    if not launcher.keys() & {"nproc_per_node", "num_gpus"}:
        return None
    return (count("nproc_per_node", "num_gpus") or 0) * (count("nnodes", "num_nodes") or 0) or None


def _data(made: Conversion, number: Any) -> None:
    path = made.take("data_path")
    if made.tool != "TRL":
        media.refuse_image_data([path])
    if files := made.take("data_files"):
        files = files.split() if isinstance(files, str) else files
        path = load_dataset_sources(made, "data_files", str(path or "json"), files=files)
    made.set("data.path", _QLORA_DATA.get(str(path), path) if made.tool == "qlora.py" else path, "data_path")
    made.carry("data.eval_path", "eval_data_path")
    made.carry("data.split", "train_split", "dataset_train_split")
    made.carry("data.subset", "dataset_config_name", "dataset_config")
    made.carry_number("data.limit", "max_train_samples")
    made.set("data.format", "alpaca" if made.tool == "qlora.py" and str(path).startswith("alpaca") else None)
    part = "messages" if made.tool == "AutoTrain" and made.peek("chat_template") else "text"
    if preference.has_pairs(made):
        names = {"prompt": "prompt_text_column", "chosen": "text_column", "rejected": "rejected_text_column"}
        made.set("data.columns", {part: column for part, name in names.items() if (column := made.take(name))} or None)
    elif (column := made.take("text_column", "dataset_text_field", default="text")) != part:
        made.set("data.columns", {part: column})
    if made.peek("chat_template") == "tokenizer":
        made.take("chat_template")
    made.carry_template("chat_template")
    made.carry_template("chat_template_path")
    made.carry_system_prompt()
    block = made.number("block_size", "max_seq_length", "max_length", "cutoff_len", default=0)
    both = number("source_max_len", 0) + number("target_max_len", 0)
    longest = number("model_max_length")
    if made.tool == "AutoTrain":
        block = min(block if block > 0 else _AUTOTRAIN_BLOCK, longest)
    made.set("data.max_length", block if block > 0 else both or longest, "model_max_length")
    made.set("data.packing", bool(made.take("packing", default=made.tool == "AutoTrain")))
    made.set("data.train_on", "all" if made.take("train_on_source", "train_on_inputs") else None)


def _method(made: Conversion, number: Any, is_lora_script: bool) -> None:
    is_implied = (
        is_lora_script or made.tool == "qlora.py" or (made.tool not in ("AutoTrain", "TRL") and made.peek("lora_r"))
    )
    if made.take("full_finetune") or not made.take("use_peft", default=is_implied):
        made.set("method.name", "full")
        return
    bits = 4 if made.take("load_in_4bit") else number("bits", 16)
    if made.peek("quantization") == "int4":
        bits = int(made.take("quantization")[-1])
    made.set("method.name", "qlora" if bits == 4 else "lora")
    if bits == 8:
        made.lose("bits", bits, "16 bits are used; method=qlora has 4")
    made.take_if("lora_modules", "all")
    made.take_if("lora_task_type", "CAUSAL_LM")
    for key, name in (("rank", "lora_r"), ("alpha", "lora_alpha"), ("dropout", "lora_dropout")):
        made.set(f"method.{key}", number(name), name)
    adapters.carry_variants(made)
    targets = made.take("lora_target_modules", default=_DEFAULTS[made.tool].get("lora_target_modules"))
    if made.tool == "TRL" and isinstance(targets, list) and len(targets) == 1:
        # TRL unwraps a one-item list to a string, which PEFT then reads as a regular expression. Unwrap the list here
        # too, so that the recipe selects the same modules.
        (targets,) = targets
    adapters.carry_targets(made, "lora_target_modules", targets)
    adapters.carry_experts(made, "lora_target_parameters")
    adapters.carry_saved_modules(made, "lora_modules_to_save")
