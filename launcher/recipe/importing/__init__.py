"""Other tools' configurations as recipes. Whatever is not carried over is listed."""

from collections.abc import Sequence
from pathlib import Path

from launcher.errors import BadInput
from launcher.recipe.files import parse_mapping, read_settings_text
from launcher.recipe.importing.axolotl import from_axolotl
from launcher.recipe.importing.commands import training_command
from launcher.recipe.importing.conversion import Conversion, CountGpus
from launcher.recipe.importing.foundry import from_foundry
from launcher.recipe.importing.trainer import from_flags


def import_settings(words: Sequence[str], count_gpus: CountGpus) -> Conversion:
    """Read another tool's settings from `words`, which is one file, or else a command with its flags."""
    if len(words) > 1 or words[0].startswith("--"):
        return from_flags(list(words), count_gpus)
    file = Path(words[0])
    text = read_settings_text(file)
    if file.suffix.lower() not in (".yaml", ".yml", ".json"):
        return from_flags(training_command(text, str(file)), count_gpus)
    content = parse_mapping(text, str(file))
    if "base_model" in content and not {"task", "params"} <= content.keys():  # AutoTrain's YAML has those.
        return from_axolotl(content, count_gpus)
    parameters = content.get("parameters", content)
    if isinstance(parameters, dict) and "train_loader" in parameters:
        return from_foundry(parameters)
    raise BadInput(
        f"{file} is neither Axolotl's config nor LLM Foundry's. For Trainer-style flags, name the "
        "shell script, or put the command after --."
    )
