"""Converting an exported model to a GGUF file, by running llama.cpp's converter and quantizer."""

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

_CONVERTER = "convert_hf_to_gguf.py"
_QUANTIZER = "llama-quantize"
# The GGUF types that llama.cpp's convert_hf_to_gguf.py writes directly, with no separate quantization step.
_CONVERTED = ("f32", "f16", "bf16", "q8_0")
# The GGUF types that llama-quantize can make without an importance matrix (statistics from calibration data).
_QUANTIZED = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k", "q4_k_s", "q4_k_m"),
    *("q5_k", "q5_k_s", "q5_k_m", "q6_k", "iq3_s", "iq3_m", "iq4_nl", "iq4_xs"),
)
_NEEDS_A_MATRIX = re.compile(r"iq[12]_\w+|iq3_x+s|q2_k_s")


def check_can_write(kind: str) -> None:
    """Raise `BadInput` if this GGUF type is unsupported, or if a llama.cpp program that it needs is not installed."""
    if _NEEDS_A_MATRIX.fullmatch(kind):
        raise BadInput(
            f"--gguf-type {kind} needs an importance matrix. Export as bf16, and use llama.cpp's llama-imatrix and "
            f"{_QUANTIZER} on that."
        )
    if kind not in (*_CONVERTED, *_QUANTIZED):
        raise BadInput(f"--gguf-type {kind} should be one of {', '.join((*_CONVERTED, *_QUANTIZED))}.")
    programs = [_CONVERTER] if kind in _CONVERTED else [_CONVERTER, _QUANTIZER]
    for program in programs:
        if not _installed(program):
            smaller = "q4_k_m" if kind in _CONVERTED else kind
            folder = Path("DIR")
            commands = [
                ["python", _CONVERTER, *_conversion(folder, "bf16")],
                [_QUANTIZER, str(_file(folder, "bf16")), str(_file(folder, smaller)), smaller],
            ]
            raise BadInput(
                f"llama.cpp's {program} is neither on PATH nor in the clone that LLAMA_CPP names. Install it; or "
                "export with --merge --to DIR, and where it is installed, run the commands below. A model that was "
                "trained on images also needs a second file from the converter, with --mmproj.\n"
                + "\n".join(f"  {shlex.join(command)}" for command in commands)
            )


def needed_bytes(kind: str, elements: int) -> int:
    """Return an upper bound on the bytes of disk needed to convert a model of `elements` parameters to GGUF.

    If the GGUF type `kind` needs llama.cpp's quantizer, this includes the intermediate bf16 file.
    """
    return round(elements * {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 1.1}.get(kind, 2.9))


def write_gguf(folder: Path, kind: str) -> Path:
    """Convert the full model in `folder` to a GGUF file in the same folder, and return that file."""
    converter = str(_installed(_CONVERTER))
    converted_kind = kind if kind in _CONVERTED else "bf16"
    converted = _file(folder, converted_kind)
    file = _file(folder, kind)
    log.info("Converting to GGUF with %s.", converter)
    _run([*_interpreter_of(converter), converter, *_conversion(folder, converted_kind)], converted)
    if kind != converted_kind:
        _run([str(_installed(_QUANTIZER)), str(converted), str(file), kind], file)
        converted.unlink()
    return file


def write_mmproj(folder: Path, kind: str) -> Path:
    """Convert the vision tower of the model in `folder` to the separate GGUF file that llama.cpp calls an mmproj."""
    converter = str(_installed(_CONVERTER))
    # A type such as q4_k_m needs llama-quantize, which cannot quantize a vision tower. Use bf16 for such a type.
    kind = kind if kind in _CONVERTED else "bf16"
    file = folder / f"mmproj-{kind}.gguf"
    arguments = [str(folder), "--mmproj", "--outfile", str(file), "--outtype", kind]
    try:
        _run([*_interpreter_of(converter), converter, *arguments], file)
    except RunFailed as error:
        raise RunFailed(
            "this model was trained on images, and llama.cpp could not convert its vision tower, so the GGUF file "
            f"takes only text. Try a newer llama.cpp, or serve the folder with transformers or vLLM.\n  {error}"
        ) from None
    return file


def _file(folder: Path, kind: str) -> Path:
    return folder / f"model-{kind}.gguf"


def _conversion(folder: Path, kind: str) -> list[str]:
    return [str(folder), "--outfile", str(_file(folder, kind)), "--outtype", kind]


def _installed(program: str) -> str | None:
    """Return the path of a llama.cpp program, or None if it is not installed.

    Look first in the git clone that the environment variable LLAMA_CPP names, and then on PATH.
    """
    clone = os.environ.get("LLAMA_CPP")
    within = [Path(clone).expanduser() / place / program for place in ("", "build/bin")] if clone else []
    on_path = shutil.which(program) or shutil.which(program.removesuffix(".py"))
    return next((str(path) for path in within if path.is_file()), on_path)


def _interpreter_of(converter: str) -> list[str]:
    """Return the command-line prefix that runs llama.cpp's converter script.

    For a script in a git clone of llama.cpp, the prefix is `[sys.executable]`. An installed script can be run directly,
    so its prefix is `[]`.
    """
    # A gguf-py/ folder beside the script means that the script is in a git clone. Such a script needs torch and
    # transformers, so run it with shardfit's Python, which has both. An installed script names its own interpreter in
    # its shebang line.
    return [sys.executable] if Path(converter).resolve().with_name("gguf-py").is_dir() else []


def _run(command: list[str], made: Path) -> None:
    """Run a command that should create the file `made`. On failure, raise `RunFailed` with the end of its output."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        said = None if done.returncode == 0 and made.is_file() else (done.stderr or done.stdout).strip()
    except OSError as error:
        said = str(error)
    if said is not None:
        made.unlink(missing_ok=True)
        lines = [f"the model is in {made.parent}, but this failed: {shlex.join(command)}", *said.splitlines()[-5:]]
        raise RunFailed("\n  ".join(lines))
