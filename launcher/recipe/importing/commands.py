"""Parsing a training command line into its program, flags and config file."""

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate", "srun")
_TOOLS = ("trl", "autotrain", "axolotl", "llamafactory-cli", "lmf")
_SWITCHES = {"": True, "true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class Command:
    # The program that the command runs: a script's path, a module, or a tool and its subcommand, such as `trl sft`. It
    # is empty if the command consists only of flags.
    program: str
    # The flags of torchrun, accelerate or deepspeed.
    launcher_flags: dict[str, Any]
    has_launcher: bool
    # The program's flags and `key=value` arguments. They override the settings in the `config` file.
    flags: dict[str, Any]
    # The path of the config file that the command passes to the program, if any.
    config: str | None
    # The name of the file that the command was found in.
    script: str = ""

    @property
    def name(self) -> str:
        """The program's name, without its folder, package or file suffix."""
        return self._path[-1]

    @property
    def surroundings(self) -> list[str]:
        """File and folder names that may reveal the kind of job, as `grpo` does in `python grpo/train.py`.

        They are the names of the config file, the config's folder, the program's folder or package, and the shell
        script that contains the command. The program's own name is not included.
        """
        config = PurePath(self.config or "")
        return [config.name, config.parent.name, *self._path[-2:-1], PurePath(self.script).name]

    @property
    def _path(self) -> list[str]:
        if self.program.endswith(".py"):
            return self.program.removesuffix(".py").split("/")
        return self.program.rpartition("/")[2].split(".")


def parse_command(words: Sequence[str], script: str = "") -> Command:
    start = _program_index(words)
    program = list(itertools.takewhile(lambda word: not word.startswith("--"), words[start:]))
    flags = _flags(words[start:])
    arguments = program[1:]
    config = next((word for word in arguments if word.endswith(CONFIG_SUFFIXES) and "=" not in word), None)
    if str(flags.get("config")).endswith((".yaml", ".yml")):
        config = flags.pop("config")
    pairs = [word.split("=", 1) for word in arguments if "=" in word]
    has_subcommand = arguments and not program[0].endswith(".py") and re.fullmatch(r"[a-z][\w-]*", arguments[0])
    launcher_flags = _flags(words[:start])
    # The `trl` command passes --num_processes on to accelerate, so treat it as a launcher flag.
    if "num_processes" in flags:
        launcher_flags["num_processes"] = flags.pop("num_processes")
    return Command(
        program=" ".join(program[: 2 if has_subcommand else 1]),
        launcher_flags=launcher_flags,
        has_launcher=any(PurePath(word).name in _LAUNCHERS for word in words[:start]),
        flags={name: _value(name, value) for name, value in pairs} | flags,
        config=config,
        script=script,
    )


def _program_index(words: Sequence[str]) -> int:
    """Return the index of the training program in `words`, skipping any interpreter or launcher and its flags."""
    for at, (before, word) in enumerate(itertools.pairwise(["", *words])):
        is_module = before in ("-m", "--module") and word.partition(".")[0] not in ("torch", *_LAUNCHERS)
        is_tool = PurePath(word).name in _TOOLS and not before.startswith("-")
        if is_module or is_tool or (word.endswith(".py") and not words[0].startswith("--")):
            return at
    return 0


def _flags(words: Sequence[str]) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            current = [value] if equals else []
            values[name.replace("-", "_")] = current
        else:
            current.append(word)
    flags: dict[str, Any] = {}
    for name, given in values.items():
        if name.startswith("no_") and not given:
            flags[name.removeprefix("no_")] = False
        elif given == [""]:
            flags[name] = None
        else:
            flags[name] = _value(name, " ".join(given))
    return flags


def _value(name: str, text: str) -> Any:
    if name.endswith(("_kwargs", "_config", "_mixture")) and text.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return _SWITCHES.get(text.lower(), text)
