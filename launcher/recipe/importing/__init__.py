"""Other tools' configurations as recipes. Whatever is not carried over is listed."""

from collections.abc import Sequence
from pathlib import Path

from launcher.errors import BadInput
from launcher.recipe.files import parse_mapping, read_settings_text
from launcher.recipe.importing.axolotl import from_axolotl
from launcher.recipe.importing.commands import training_command
from launcher.recipe.importing.conversion import Conversion, CountGpus
from launcher.recipe.importing.foundry import from_foundry
from launcher.recipe.importing.llama_factory import from_llama_factory
from launcher.recipe.importing.trainer import as_flags, from_flags


def import_settings(words: Sequence[str], count_gpus: CountGpus) -> Conversion:
    """Read another tool's settings from `words`, which is one file, or else a command with its flags."""
    if len(words) > 1 or words[0].startswith("--"):
        return from_flags(_with_config(list(words)), count_gpus)
    file = Path(words[0])
    text = read_settings_text(file)
    if file.suffix.lower() not in (".yaml", ".yml", ".json"):
        return from_flags(_with_config(training_command(text, str(file))), count_gpus)
    content = parse_mapping(text, str(file))
    if "base_model" in content and not {"task", "params"} <= content.keys():  # AutoTrain's YAML has those.
        return from_axolotl(content, count_gpus)
    if "model_name_or_path" in content and content.keys() & {"stage", "finetuning_type", "template", "cutoff_len"}:
        return from_llama_factory(content, count_gpus)
    if "model_name_or_path" in content:
        raise BadInput(f"{file} does not say which of TRL's trainers it is for. Write: -- trl dpo --config {file}")
    parameters = content.get("parameters", content)
    if isinstance(parameters, dict) and "train_loader" in parameters:
        return from_foundry(parameters)
    raise BadInput(
        f"{file} is neither Axolotl's config, LLaMA-Factory's nor LLM Foundry's. For Trainer-style flags, name the "
        "shell script, or put the command after --."
    )


def _with_config(words: list[str]) -> list[str]:
    """Put the settings of TRL's --config file before the command's own flags, which outrank them."""
    if "--config" not in words[:-1] or not any("trl" in word for word in words):
        return words
    at = words.index("--config")
    file, rest = Path(words[at + 1]), [*words[:at], *words[at + 2 :]]
    program = max((place + 1 for place, word in enumerate(rest) if word.endswith(".py")), default=2)
    return [*rest[:program], *as_flags(parse_mapping(read_settings_text(file), str(file))), *rest[program:]]
