"""Finding the training command in a shell script. The script is never run, and the environment is not read."""

import itertools
import re
import shlex

from launcher.errors import BadInput
from launcher.recipe.files import MAX_YAML_BYTES
from launcher.recipe.importing import jobs
from launcher.recipe.importing.commands import Command, parse_command

_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^{}]*))?\}|\$(\w+)")
# When a shell script has several commands, the one with the most flags is assumed to be the training command. A YAML
# config file on the command line counts as this many flags.
_SETTINGS_IN_A_YAML = 10
_HOUSEKEEPING = re.compile(r"(cd|cp|mv|rm|ls|cat|echo|mkdir|git|pip3?|conda|source|wandb|hf|huggingface-cli)( |$)")


def has_unset_variable(value: object) -> bool:
    return isinstance(value, str) and bool(re.search(r"\$[\w{(]", value))


def training_command(script: str, name: str) -> tuple[Command, list[Command]]:
    """Return a shell script's training command, and a list of its other commands that have flags or a config file.

    The command with the most flags is taken to be the training command. A YAML config counts as several flags. A
    command that only evaluates, merges or serves a model is chosen only if there is no other.
    """
    parsed = []
    commands = []
    for words in filter(None, _split_commands(script, name)):
        command = parse_command(words, script=name)
        parsed.append(command)
        has_flags = any(re.match(r"--\w", word) for word in words) and command.flags
        if (has_flags or _runs_a_config(command)) and not _HOUSEKEEPING.match(command.program):
            commands.append(command)
    if not commands:
        for command in parsed:
            if command.program.endswith(".py"):
                jobs.refuse_by_name(command)
                jobs.refuse_by_surroundings(command)
        raise BadInput(f"{name} has no command with flags such as --learning_rate.")
    chosen = max(commands, key=lambda one: (not jobs.trains_nothing(one.name), _count_settings(one)))
    return chosen, [other for other in commands if other is not chosen]


def _runs_a_config(command: Command) -> bool:
    """Return whether a command passes a config file to a program that may be a machine-learning job.

    The program must be a Python script, or have a word such as "train" or "dpo" in its name. So this is true of
    `axolotl train a.yml`, and false of `touch a.yml`.
    """
    name = command.name
    is_named = jobs.says_training(name) or jobs.objective_named(name) or jobs.job_named(name)
    return bool(command.config and (is_named or command.program.endswith(".py")))


def _count_settings(command: Command) -> int:
    # Only a YAML file counts as a config here, because a JSON file is just as likely to be data.
    has_yaml = str(command.config).endswith((".yaml", ".yml"))
    return len(command.flags) + (_SETTINGS_IN_A_YAML if has_yaml else 0)


def _holds_flags(word: str, value: str) -> bool:
    return bool(_VARIABLE.fullmatch(word)) and value.lstrip().startswith("-")


def _split_commands(script: str, name: str) -> list[list[str]]:
    """Split a shell script into commands, each a list of arguments. Variables that the script sets are substituted."""
    variables: dict[str, str] = {}

    def filled(word: str) -> str:
        text = _VARIABLE.sub(lambda match: variables.get(match[1] or match[3], match[2] or match[0])[:4096], word)
        if len(text) > MAX_YAML_BYTES:
            raise BadInput(f"{name} expands past the limit of {MAX_YAML_BYTES:,} characters.")
        return text

    commands = []
    lines = [line for line in script.splitlines() if not line.lstrip().startswith("#")]
    for line in re.sub(r"\\[ \t]*\n", " ", "\n".join(lines)).splitlines():
        try:
            words = shlex.split(line, comments=True)
        except ValueError:
            if line.count(" --") > 2:
                raise BadInput(f"{name} has a quote that is not closed, in: {line[:60]}") from None
            continue
        for is_operator, group in itertools.groupby(words, lambda word: word in ("&&", "||", "|", ";", "&")):
            # If a variable holds flags, as in ARGS="--lr 1e-4", split its value into separate arguments, as the shell
            # does for an unquoted $ARGS.
            part = []
            for word in group:
                part += filled(word).split() if _holds_flags(word, filled(word)) else [filled(word)]
            while part and (part[0] == "export" or re.match(r"\w+=", part[0])):
                variable, _, value = part.pop(0).partition("=")
                variables[variable] = value
            if not is_operator:
                commands.append(list(itertools.takewhile(lambda word: not re.match(r"[\d&]?>", word), part)))
    return commands
