"""Converting other fine-tuning tools' configs to recipes.

A config for a job that shardfit cannot do is refused. Settings that are not carried over are listed for the user.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.files import parse_mapping, read_mapping, read_settings_text
from launcher.recipe.importing import jobs, llama_factory_v1
from launcher.recipe.importing.axolotl import from_axolotl
from launcher.recipe.importing.commands import CONFIG_SUFFIXES, Command, parse_command
from launcher.recipe.importing.conversion import Conversion, CountGpus
from launcher.recipe.importing.dropped import is_harmless
from launcher.recipe.importing.foundry import from_foundry
from launcher.recipe.importing.llama_factory import from_llama_factory
from launcher.recipe.importing.scripts import has_unset_variable, training_command
from launcher.recipe.importing.trainer import from_flags

_LLAMA_FACTORY_KEYS = {"stage", "finetuning_type", "template", "cutoff_len", "export_dir", "adapter_name_or_path"}
_FOUNDRY_KEYS = {"train_loader", "eval_loader", "icl_tasks", "eval_gauntlet"}
# These settings decide the kind of job and its batch size. The import fails if a shell script gives one of them an
# unknown value, as in `--stage $STAGE` where the script never sets STAGE.
_DECISIVE_FOR_THE_JOB = {"stage", "trainer", "rl", "rlhf_type", "finetuning_type", "use_peft", "use_lora", "lora_r"}
_DECISIVE = {"per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", *_DECISIVE_FOR_THE_JOB}


def import_settings(words: Sequence[str], count_gpus: CountGpus) -> Conversion:
    """Convert another tool's settings to a recipe. `words` is either one file's path, or a command and its flags."""
    if len(words) > 1 or words[0].startswith("--"):
        command = parse_command(words)
        return _from_command(command, command.flags, count_gpus)
    file = Path(words[0])
    text = read_settings_text(file)
    if file.suffix.lower() not in CONFIG_SUFFIXES:
        return _from_script(text, file, count_gpus)
    content = parse_mapping(text, str(file))
    if made := _from_config(content, None, count_gpus):
        return made
    raise _not_a_config(content, file)


def _from_config(config: dict[str, Any], trainer: str | None, count_gpus: CountGpus) -> Conversion | None:
    """Work out from a config's keys which tool it is for, and convert it. Return None if the keys match no tool.

    `trainer` is the objective named in the imported command, such as `dpo` in `llamafactory-cli dpo`, or None.
    """
    if "merge_method" in config and config.keys() & {"models", "slices", "modules"}:
        raise jobs.refusal(jobs.MERGING, "they are mergekit's")
    if {"task", "params"} <= config.keys():
        jobs.refuse_by_flags({"task": config["task"]})
        raise BadInput("AutoTrain's YAML is not read. Write its settings as flags: -- autotrain llm --model ...")
    if "base_model" in config:
        return from_axolotl(config, count_gpus)
    if "model_name_or_path" in config and config.keys() & _LLAMA_FACTORY_KEYS:
        return from_llama_factory(config, count_gpus)
    if isinstance(config.get("model"), str) and config.keys() & llama_factory_v1.KEYS:
        return llama_factory_v1.from_llama_factory_v1(config, trainer, count_gpus)
    parameters = config.get("parameters", config)
    if isinstance(parameters, dict) and parameters.keys() & _FOUNDRY_KEYS:
        return from_foundry(parameters)
    return None


def _not_a_config(content: dict[str, Any], file: Path) -> BadInput:
    if "model_name_or_path" in content:
        flags = {str(name): value for name, value in content.items()}
        trainer = _likely_trainer(flags, file.stem)
        jobs.refuse_by_flags(flags, trainer)
        if (job := jobs.job_named(file.stem)) and job is not jobs.OTHER_IMAGE_TRAINING and not job.trainers:
            return jobs.refusal(job, f"by the name {file.name}", f"If it is not, write: -- trl sft --config {file}")
        return BadInput(
            f"{file} does not say which of TRL's trainers it is for. Write: -- trl {trainer} --config {file}. "
            "The trainers that can be imported are sft, dpo, orpo, kto, grpo, gkd and distillation."
        )
    if {"command", "image"} <= content.keys():
        return BadInput(f"{file} launches a command and has no settings of training. Import the file that has them.")
    return BadInput(
        f"{file} is neither Axolotl's config, LLaMA-Factory's nor LLM Foundry's. For Trainer-style flags, name the "
        "shell script, or put the command after --."
    )


def _likely_trainer(flags: dict[str, Any], file_name: str) -> str:
    """Guess which of TRL's trainers a YAML is for, in order to suggest a command."""
    for job in (jobs.DISTILLATION, jobs.ONLINE_RL, jobs.KTO):
        if any(re.fullmatch(job.flags, name) for name in flags) or jobs.has_word(file_name, job.words):
            return job.trainers[0]
    return "sft"


def _from_script(text: str, file: Path, count_gpus: CountGpus) -> Conversion:
    # A Python file's docstring may contain a training command, so the file is parsed below like a shell script. But
    # first check its name: a name such as ppo.py implies a kind of training that shardfit does not support, and raises
    # BadInput.
    if file.suffix == ".py":
        jobs.refuse_by_name(parse_command([str(file)]))
    command, others = training_command(text, str(file))
    unset = {name: value for name, value in command.flags.items() if has_unset_variable(value)}
    for name in sorted(unset.keys() & _DECISIVE):
        raise BadInput(f"--{name} is {unset[name]}, which the script does not set. Write the value out.")
    jobs.refuse_by_name(command)
    if not command.config and not _is_llama_factorys(command):
        jobs.refuse_by_flags(unset, jobs.trainer_of(command, command.flags))
    made = _from_command(command, command.flags | dict.fromkeys(unset), count_gpus)
    for name, value in unset.items():
        record = made.ignore if is_harmless(name) else made.lose
        record(name, value, "the script does not set this variable")
    for other in others:
        made.notes.append(f"The script also runs {other.name:.60}, and that command is not imported.")
    return made


def _from_command(command: Command, flags: dict[str, Any], count_gpus: CountGpus) -> Conversion:
    jobs.refuse_by_name(command)
    config = read_mapping(Path(command.config)) if command.config else {}
    settings = _overridden(config, flags)
    trainer = jobs.objective_named(command.name)
    made = None
    if _is_llama_factorys(command) and "model_name_or_path" in settings:
        made = from_llama_factory(settings, count_gpus)
    elif command.config or _is_llama_factorys(command):
        made = _from_config(settings, trainer, count_gpus)
    if not made:
        return from_flags(command, settings, count_gpus)
    if (job := jobs.job_named(command.name)) and job.trainers and not made.get("objective.name"):
        raise BadInput(
            f"the program {command.name} is named for {job.what}, and its {made.tool} settings are for supervised "
            "fine-tuning. If the settings are right, import their file alone."
        )
    return made


def _is_llama_factorys(command: Command) -> bool:
    is_named = jobs.has_word(command.program, "llamafactory|lmf")
    return is_named or "finetuning_type" in command.flags or {"stage", "template"} <= command.flags.keys()


def _overridden(config: dict[Any, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Return a config with a command's flags applied over it. A dotted flag sets a key inside a section."""
    settings = {str(name): value for name, value in config.items()}
    for name, value in flags.items():
        section, dot, rest = name.partition(".")
        if dot and isinstance(settings.get(section), dict):
            settings[section] = _overridden(settings[section], {rest: value})
        else:
            settings[name] = value
    return settings
