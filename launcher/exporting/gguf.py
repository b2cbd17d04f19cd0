"""A GGUF file of an exported model, by llama.cpp's own programs."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from launcher.errors import BadInput, RunFailed

log = logging.getLogger(__name__)

_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
# What the converter writes by itself.
_CONVERTED = ("f32", "f16", "bf16", "q8_0")
_QUANTIZED = re.compile(r"q[45]_[01]|q[2-6]_k(_[sml])?|iq[1-4]_(xxs|xs|s|m|nl)")


def check_type(kind: str) -> None:
    if kind not in _CONVERTED and not _QUANTIZED.fullmatch(kind):
        raise BadInput(f"--gguf-type {kind} should be {', '.join(_CONVERTED)}, or one of {_QUANTIZER}'s, as q4_k_m is.")


def write_gguf(folder: Path, kind: str) -> Path:
    """Convert a whole model's folder, and return the file, which lies within it."""
    file, converter, quantizer = _file(folder, kind), _installed(_CONVERTER), _installed(_QUANTIZER)
    first = kind if kind in _CONVERTED else "bf16"
    converted = _file(folder, first)
    if not converter or not (quantizer or kind == first):
        source = "bf16" if kind == "q8_0" else first  # It does not quantize twice.
        smaller = kind if kind != first else "q4_k_m"
        commands = [
            ["python", converter or _CONVERTER, *_conversion(folder, source)],
            [_QUANTIZER, str(_file(folder, source)), str(_file(folder, smaller)), smaller],
        ]
        raise BadInput(
            f"the model is in {folder}, but not as GGUF: llama.cpp's {_QUANTIZER if converter else _CONVERTER} is "
            "neither on PATH nor in the clone that LLAMA_CPP names. To convert and quantize it there:\n"
            + "\n".join(f"  {shlex.join(command)}" for command in commands)
        )
    log.info("Converting to GGUF with %s.", converter)
    _run([*_interpreter_of(converter), converter, *_conversion(folder, first)], converted)
    if quantizer and kind != first:
        _run([quantizer, str(converted), str(file), kind], file)
        converted.unlink()
    return file


def _file(folder: Path, kind: str) -> Path:
    return folder / f"model-{kind}.gguf"


def _conversion(folder: Path, kind: str) -> list[str]:
    return [str(folder), "--outfile", str(_file(folder, kind)), "--outtype", kind]


def _installed(program: str) -> str | None:
    clone = os.environ.get("LLAMA_CPP")
    within = [Path(clone).expanduser() / place / program for place in ("", "build/bin")] if clone else []
    on_path = shutil.which(program) or shutil.which(program.removesuffix(".py"))
    return next((str(path) for path in within if path.is_file()), on_path)


def _interpreter_of(converter: str) -> list[str]:
    """Run a clone's script with our Python, which has torch and transformers. An installed one knows its own."""
    return [sys.executable] if Path(converter).resolve().with_name("gguf-py").is_dir() else []


def _run(command: list[str], made: Path) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        said = None if done.returncode == 0 and made.is_file() else (done.stderr or done.stdout).strip()
    except OSError as error:
        said = str(error)
    if said is not None:
        made.unlink(missing_ok=True)
        lines = [f"the model is in {made.parent}, but this failed: {shlex.join(command)}", *said.splitlines()[-5:]]
        raise RunFailed("\n  ".join(lines))
