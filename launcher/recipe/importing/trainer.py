"""Trainer-style flags, as TRL, FastChat, qlora.py and AutoTrain take them, each with its own defaults."""

import re
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import preference
from launcher.recipe.importing.conversion import Conversion, CountGpus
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
_QLORA_DATA = {
    "alpaca": "tatsu-lab/alpaca",
    "alpaca-clean": "yahma/alpaca-cleaned",
    "oasst1": "timdettmers/openassistant-guanaco",
}
_AUTOTRAIN_BLOCK = 1024
_TRLS_PROGRAM = re.compile(r"(?:\btrl\b.*?\b|(?:^|[ /])(?!sft))(sft|dpo|orpo|cpo|kto|grpo|rloo|reward)(?:\.py)?$")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate", "srun")


def from_flags(words: list[str], count_gpus: CountGpus) -> Conversion:
    script = next((at for at, word in enumerate(words) if word.endswith(".py")), -1)
    if script < 0:
        script = max((at + 1 for at, word in enumerate(words[:-1]) if word == "-m"), default=-1)
    launcher, flags = _flags(words[: max(script, 0)]), _flags(words[script + 1 :])
    for name, others in SPELLINGS.items():
        for other in others:
            if other in flags and name not in flags and not (other == "batch_size" and "micro_batch_size" in flags):
                flags[name] = flags.pop(other)
    unknown = {name: value for name, value in flags.items() if "$" in str(value)}
    program = " ".join(words[: script + 1] or words[:2])
    tool = _tool(program, flags)
    if tool == "AutoTrain" and flags.get("use_peft") and "load_in_4bit" not in flags:
        flags.setdefault("quantization", "int4")
    made = Conversion(tool, {name: value for name, value in flags.items() if name not in unknown})
    for name, value in unknown.items():
        if name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            raise BadInput(f"--{name} is {value}, which the script does not set. Write the number out.")

    def number(name: str, otherwise: float | None = None) -> Any:
        usual = _DEFAULTS[tool] | ({"learning_rate": 1e-6} if tool == "TRL" and made.get("objective.name") else {})
        return made.number(name, default=usual.get(name, otherwise))

    _objective(made, program)
    made.carry("model.name", "model_name_or_path")
    made.carry("model.revision", "model_revision")
    _data(made, number)
    _method(made, number, is_lora_script=script >= 0 and "lora" in words[script].rpartition("/")[2])
    per_process = number("per_device_train_batch_size") * number("gradient_accumulation_steps", 1)
    if made.peek("micro_batch_size") and made.peek("batch_size"):  # As in alpaca-lora, where the latter is global.
        made.carry_number("train.batch_size", "batch_size")
    else:
        processes = _processes(words, launcher, tool) or count_gpus()
        made.set("train.batch_size", per_process * processes, "per_device_train_batch_size")
    carry_training(made, number, _DEFAULTS[tool]["lr_scheduler_type"])
    if made.get("objective.name"):
        preference.suit_to_pairs(made)
    for name, value in unknown.items():
        made.lose(name, value, "the script does not set this variable")
    return made


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Write a YAML file's settings as the flags that they stand for."""
    listed = {name: value if isinstance(value, list) else [value] for name, value in settings.items()}
    return [word for name, values in listed.items() for word in (f"--{name}", *map(str, values))]


def _flags(words: list[str]) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            current = values[name.replace("-", "_")] = [value] if equals else []
        else:
            current.append(word)
    switches = {"": True, "true": True, "false": False, "none": None}
    return {name: switches.get(" ".join(given).lower(), " ".join(given)) for name, given in values.items()}


def _tool(program: str, flags: dict[str, Any]) -> str:
    if "autotrain" in program:
        return "AutoTrain"
    if _TRLS_PROGRAM.search(program):
        return "TRL"
    if "qlora.py" in program or flags.keys() & {"source_max_len", "target_max_len", "bits", "double_quant"}:
        return "qlora.py"
    return "FastChat" if "fastchat" in program or "lazy_preprocess" in flags else "Trainer"


def _objective(made: Conversion, program: str) -> None:
    if made.tool == "AutoTrain":
        kind = made.take("trainer", default="sft")
        beta = made.number("dpo_beta", default=0.1) if kind == "dpo" else 0.1
    else:
        kind = found[1] if (found := _TRLS_PROGRAM.search(program)) else made.take("trainer", default="sft")
        beta = made.number("beta", default=0.1) if kind != "sft" else 0
    if kind == "dpo":
        losses, weights = made.take("loss_type", default="sigmoid"), made.take("loss_weights")
        preference.carry_dpo(made, beta, losses, weights, made.number("rpo_alpha", default=0))
        preference.note_unused_smoothing(made, "label_smoothing")
        made.carry("objective.reference", "model_ref")
    elif kind == "cpo" and made.take("loss_type") == "simpo":
        preference.carry_trls_simpo(made, beta)
    elif kind == "orpo":
        preference.carry_orpo(made, beta)
    elif kind not in ("sft", "default"):
        raise preference.unsupported(made, f"the trainer {kind}")


def _processes(words: list[str], launcher: dict[str, Any], tool: str) -> int | None:
    """Count the processes that each took a batch of their own, if the command says."""

    def count(*names: str) -> int | None:
        written = next((str(launcher[name]).split()[0] for name in names if name in launcher), "1")
        return int(written) if written.isdecimal() else None

    if tool == "qlora.py" and not any(word.rpartition("/")[2] in _LAUNCHERS for word in words):
        return 1  # It spreads one copy of the model over the GPUs.
    if "num_processes" in launcher:
        return count("num_processes")
    if not launcher.keys() & {"nproc_per_node", "num_gpus"}:
        return None
    return (count("nproc_per_node", "num_gpus") or 0) * (count("nnodes", "num_nodes") or 0) or None


def _data(made: Conversion, number: Any) -> None:
    path = made.take("data_path")
    made.set("data.path", _QLORA_DATA.get(path, path) if made.tool == "qlora.py" else path, "data_path")
    made.carry("data.eval_path", "eval_data_path")
    made.carry("data.split", "train_split", "dataset_train_split")
    made.carry("data.subset", "dataset_config_name", "dataset_config")
    made.carry_number("data.limit", "max_train_samples")
    made.set("data.format", "alpaca" if made.tool == "qlora.py" and str(path).startswith("alpaca") else None)
    part = "messages" if made.tool == "AutoTrain" and made.peek("chat_template") else "text"
    if made.get("objective.name"):
        names = {"prompt": "prompt_text_column", "chosen": "text_column", "rejected": "rejected_text_column"}
        made.set("data.columns", {part: column for part, name in names.items() if (column := made.take(name))} or None)
    elif (column := made.take("text_column", "dataset_text_field", default="text")) != part:
        made.set("data.columns", {part: column})
    if made.peek("chat_template") == "tokenizer":
        made.take("chat_template")
    made.carry_template("chat_template")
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
    for name, ours in (("double_quant", True), ("quant_type", "nf4"), ("lora_modules", "all")):
        if made.peek(name) == ours:
            made.take(name)
    for key, name in (("rank", "lora_r"), ("alpha", "lora_alpha"), ("dropout", "lora_dropout")):
        made.set(f"method.{key}", number(name), name)
    made.carry_lora_variants()
    targets = made.take("lora_target_modules", default=_DEFAULTS[made.tool].get("lora_target_modules"))
    is_listed = targets not in (None, "all-linear")
    made.carry_targets("lora_target_modules", re.findall(r"[\w.]+", str(targets)) if is_listed else targets)


def carry_training(made: Conversion, number: Any, usual_schedule: str) -> None:
    """Carry over what transformers' Trainer takes. `number` gives a setting, or else the tool's default for it."""
    epochs, steps = number("num_train_epochs"), number("max_steps", 0)
    made.set(*(("train.steps", steps) if steps > 0 else ("train.epochs", epochs)))
    made.set("train.seed", number("seed", 42))
    if clip := number("max_grad_norm", 1):
        made.set("train.clip", clip)
    else:
        made.set_null("train.clip")
    made.carry_optimizer("optim", default="adamw_torch")
    made.set("optimizer.lr", number("learning_rate"), "learning_rate")
    made.set("optimizer.weight_decay", number("weight_decay"))
    made.set("optimizer.eps", number("adam_epsilon"))
    if made.peek("adam_beta1", "adam_beta2"):
        made.set("optimizer.betas", [number("adam_beta1", 0.9), number("adam_beta2", 0.999)])
    schedule = str(made.take("lr_scheduler_type", default=usual_schedule))
    ratio, warmup_steps = number("warmup_ratio"), number("warmup_steps")
    made.carry_schedule("lr_scheduler_type", schedule, warmup_steps or ratio)
    for key, name, strategies in (
        ("train.eval_every", "eval_steps", ("eval_strategy", "evaluation_strategy")),
        ("output.save_every", "save_steps", ("save_strategy",)),
    ):
        if made.peek(*strategies) in (None, "steps") and str(made.peek(name)).isdecimal():
            made.carry_number(key, name)
            made.take(*strategies)
    if str(made.peek("save_total_limit")).strip("0").isdecimal():
        made.set("output.keep", number("save_total_limit"))
    made.carry_best_step()
    made.carry("output.dir", "output_dir")
    made.carry_trackers("report_to", str(made.take("report_to", default="")).replace(",", " ").split())
    for name in ("do_train", "train"):
        made.take(name)
