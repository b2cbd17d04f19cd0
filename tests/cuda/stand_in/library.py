"""Building the stand-in's libraries, against the headers and for the imports of an environment with torch for CUDA."""

import hashlib
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from tests.support import gpus

ROOT = Path(__file__).parents[3]
# Where torch is the CPU build, `scripts/setup-versions cuda` installs the same versions for CUDA.
ENVIRONMENT = Path(sys.prefix) if torch.version.cuda else ROOT / ".venv" / "cuda"
PYTHON = Path(sys.executable) if torch.version.cuda else ENVIRONMENT / "bin" / "python"
_NATIVE = Path(__file__).with_name("native")
_CUDA_FUNCTION = re.compile(r"__cuda|cuda[A-Z]|cublas|cudnn[A-Z]|nccl[A-Z]|cu[A-Z]")
# These need no card, so the real libraries answer.
_LEFT_REAL = re.compile(r"GetError(String|Name)|GetVersion$|GetCudartVersion|GetLastError|GetStatus|GetProperty")


@cache
def built() -> Path:
    """Return the folder with `libcuda.so.1` and NVML. It is kept in the environment until a source changes."""
    sources = sorted([*_NATIVE.iterdir(), Path(__file__), gpus.SOURCE])
    folder = ENVIRONMENT / "stand-in" / hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.parent / "lock"):  # Groups of tests run side by side.
        if not folder.exists():
            unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
            _build_cuda(unfinished)
            gpus.build_library(unfinished)
            unfinished.rename(folder)
    return folder


def _build_cuda(folder: Path) -> None:
    (packages,) = ENVIRONMENT.glob("lib/python*/site-packages")
    (runtime_header,) = packages.glob("nvidia/*/include/cuda_runtime_api.h")
    triton_headers = packages / "triton/backends/nvidia/include"
    compile_it = ["c++", "-O1", "-std=c++17", "-fPIC", f"-I{runtime_header.parent}", f"-I{triton_headers}", "-c"]
    subprocess.run([*compile_it, *_NATIVE.glob("*.cpp")], cwd=folder, check=True)
    objects = list(folder.glob("*.o"))

    users = [*packages.glob("torch/lib/*.so"), *packages.glob("bitsandbytes/libbitsandbytes_cuda*.so")]
    wanted = set(filter(_CUDA_FUNCTION.match, _symbols("--dynamic", "--undefined-only", *users)))
    for name in re.findall(r"CUDAAPI (cu\w+)", (triton_headers / "cuda.h").read_text()):
        wanted |= {name, f"{name}_v2"}
    missing = sorted(name for name in wanted - _symbols("--defined-only", *objects) if not _LEFT_REAL.search(name))
    (folder / "rest.cpp").write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in missing))

    link = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-o", "libcuda.so.1"]
    subprocess.run([*link, *objects, "rest.cpp", "-ldl"], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _symbols(*arguments: object) -> set[str]:
    listed = subprocess.check_output(["nm", "--format=just-symbols", *map(str, arguments)], text=True)
    return {line.partition("@")[0] for line in listed.splitlines()}
