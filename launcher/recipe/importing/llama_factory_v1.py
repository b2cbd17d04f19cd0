"""Importing a YAML for LLaMA-Factory's v1 trainer, whose keys and defaults differ from the classic trainer's."""

from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.files import read_mapping
from launcher.recipe.importing import adapters, jobs, media, preference, vision
from launcher.recipe.importing.conversion import Conversion, CountGpus, replicas
from launcher.recipe.importing.llama_factory import carry_objective

KEYS = {"train_dataset", "peft_config", "model_class", "dist_config", "kernel_config", "quant_config", "sample_backend"}


def from_llama_factory_v1(config: dict[str, Any], trainer: str | None, count_gpus: CountGpus) -> Conversion:
    """Convert a config for LLaMA-Factory's v1 trainer.

    `trainer` is the subcommand, such as `dpo` in `llamafactory-cli dpo FILE`, or None if none was given. The config
    itself does not say which kind of training to run.
    """
    made = Conversion("LLaMA-Factory v1", config)
    _refuse_other_jobs(made)
    made.carry("model.name", "model")
    has_pairs = _data(made, "data.path", "train_dataset")
    _data(made, "data.eval_path", "eval_dataset")
    if trainer == "dpo" or (trainer is None and made.peek("pref_loss", "pref_beta")):
        carry_objective(made)
    elif has_pairs:
        raise BadInput(
            "the data is pairs, and the settings do not say whether they train with DPO or train a reward model. For "
            "DPO, add pref_loss: sigmoid, or write: -- llamafactory-cli dpo FILE"
        )
    else:
        made.notes.append("There, each reply of a conversation is an example of its own. Here the conversation is one.")
    made.carry_number("data.max_length", "cutoff_len", default=2048)
    made.set("data.packing", False)
    made.carry_template("custom_chat_template")
    _method(made)
    _images(made)
    _training(made, count_gpus)
    if made.get("objective.name"):
        preference.suit_to_comparisons(made)
    return made


def _refuse_other_jobs(made: Conversion) -> None:
    if made.is_on("peft_config.export_dir"):
        raise jobs.refusal(jobs.MERGING, "peft_config.export_dir is set")
    if not made.is_on("train_dataset"):
        raise jobs.refusal(jobs.INFERENCE, "there is no train_dataset")
    if (kind := made.take("model_class", default="llm")) != "llm":
        raise jobs.refusal(jobs.CLASSIFIER if kind == "cls" else jobs.OTHER_OBJECTIVE, f"model_class is {kind}")


def _data(made: Conversion, key: str, name: str) -> bool:
    """Import the setting `name`, such as `train_dataset`, as the recipe key `key`, such as `data.path`.

    The setting's value is either one data set, or the path of a YAML file that lists data sets. Returns whether that
    file marks any data set as preference pairs, with `converter: pair`.
    """
    if not (path := str(made.take(name, default=""))):
        return False
    if not path.endswith(".yaml"):
        made.set(key, path, name)
        return False
    if not Path(path).is_file():
        raise BadInput(f"{name} is {path}, which is not here. Run this in the folder where that path starts.")
    sources = []
    has_pairs = False
    for label, written in read_mapping(Path(path)).items():
        if not isinstance(written, dict) or not written.get("path"):
            raise BadInput(f"{label} in {path} should have a path.")
        entry = dict(written)
        source = {"path": entry.pop("path"), "split": entry.pop("split", None), "limit": entry.pop("size", None)}
        sources.append({part: value for part, value in source.items() if value})
        if source["limit"]:
            made.lose(f"{label}.size", source["limit"], "the first ones are used, and not a random draw")
        if (weight := entry.pop("weight", 1)) != 1:
            made.lose(f"{label}.weight", weight, "each example is used once; a source's weight is its share")
        has_pairs |= entry.pop("converter", None) == "pair"
        entry.pop("source", None)
        made.leave(str(label), entry)
    made.set(key, sources or None, name)
    return has_pairs


def _method(made: Conversion) -> None:
    kind = made.take("peft_config.name")
    if kind is None:
        made.set("method.name", "full")
        return
    if kind != "lora":
        raise BadInput(f"peft_config.name is {kind!r:.60} in the LLaMA-Factory settings; shardfit has lora and full.")
    is_4_bit = made.is_on("quant_config") and made.peek("quant_config.quantization_bit", default=4) == 4
    made.set("method.name", "qlora" if is_4_bit else "lora")
    if is_4_bit:
        made.take("quant_config.quantization_bit")
        made.take_if("quant_config.name", "bnb", "auto")
        made.take_if("quant_config.double_quantization", True)
        made.take_if("quant_config.quantization_type", "nf4")
    if made.is_on("peft_config.adapter_name_or_path"):
        made.carry("model.adapter", "peft_config.adapter_name_or_path")
        made.ignore_matching(r"peft_config\..+", "the adapter has its own settings")
        return
    for key, name, default in (("rank", "r", 8), ("alpha", "lora_alpha", 16), ("dropout", "lora_dropout", 0.05)):
        made.carry_number(f"method.{key}", f"peft_config.{name}", default=default)
    targets = made.take("peft_config.target_modules", default="all")
    names = targets if isinstance(targets, list) else [targets]
    made.set("method.targets", "all-linear" if targets == "all" else names, "peft_config.target_modules")
    adapters.carry_variants(made, "peft_config.")
    adapters.carry_saved_modules(made, "peft_config.modules_to_save")


def _images(made: Conversion) -> None:
    """Import what concerns images. The v1 trainer has no setting for them: it freezes no part, and limits no size."""
    paths = media.data_paths(made)
    kinds = [media.kinds_in(path) for path in paths]
    if not any(kinds) and not media.is_named_for_images(str(made.original("train_dataset"))):
        if None in kinds:
            vision.note_unseen_data(made)
        return
    media.refuse_video_and_audio(paths)
    vision.carry_peft_model(made, "peft_config.target_modules", "peft_config.modules_to_save")
    vision.carry_working_folder(made)


def _training(made: Conversion, count_gpus: CountGpus) -> None:
    if made.is_on("global_batch_size"):
        made.carry_number("train.batch_size", "global_batch_size")
    else:
        sharing = made.number("cp_size", "dist_config.cp_size", default=1)
        per_gpu = made.number("micro_batch_size", default=1)
        made.set("train.batch_size", per_gpu * replicas(count_gpus, sharing), "micro_batch_size")
    made.take_if("batching_strategy", "normal", "padding_free")
    epochs = made.number("num_train_epochs", default=3)
    if (steps := made.number("max_steps", default=0)) > 0:
        made.set("train.steps", steps, "max_steps")
    else:
        made.set("train.epochs", epochs, "num_train_epochs")
    made.carry_number("train.seed", "seed", default=42)
    made.carry_number("train.clip", "max_grad_norm", default=1)
    made.carry_number("optimizer.lr", "learning_rate", default=1e-4)
    # The v1 trainer uses torch's AdamW with its default settings, and keeps the learning rate constant.
    made.set("optimizer.weight_decay", 0.01)
    made.carry_schedule("lr_scheduler_config", "constant", 0)
    made.carry("output.dir", "output_dir")
    made.carry_number("output.save_every", "save_steps")
    made.carry_number("output.keep", "save_total_limit")
