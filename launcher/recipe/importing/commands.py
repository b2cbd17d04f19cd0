"""The training command in a shell script, read as text. Nothing is run, and the environment is not read."""

import itertools
import re
import shlex

from launcher.errors import BadInput
from launcher.recipe.files import MAX_YAML_BYTES

_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^{}]*))?\}|\$(\w+)")


def _holds_flags(word: str, value: str) -> bool:
    return bool(_VARIABLE.fullmatch(word)) and value.lstrip().startswith("-")


def training_command(script: str, name: str) -> list[str]:
    """Find a script's command with the most long flags, and fill in the variables that the script itself sets."""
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
            # A variable that holds flags is written without quotes, and so is several words.
            part = []
            for word in group:
                part += filled(word).split() if _holds_flags(word, filled(word)) else [filled(word)]
            while part and (part[0] == "export" or re.match(r"\w+=", part[0])):
                variable, _, value = part.pop(0).partition("=")
                variables[variable] = value
            if not is_operator:
                commands.append(list(itertools.takewhile(lambda word: not re.match(r"[\d&]?>", word), part)))
    command = max(commands, key=lambda words: sum(word.startswith("--") for word in words), default=[])
    if not any(word.startswith("--") for word in command):
        raise BadInput(f"{name} has no command with flags such as --learning_rate.")
    return command
