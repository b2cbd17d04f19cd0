"""A machine with stand-in cards, on which `shardfit` runs as a user would run it."""

import itertools
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.cuda.stand_in import library
from tests.cuda.stand_in.logs import Log
from tests.support import command, gpus

# Each card's name, capability, MiB and whether NVLink joins several.
CARDS = {
    "T4": ("Tesla T4", (7, 5), 14910, False),
    "A100": ("NVIDIA A100-SXM4-80GB", (8, 0), 81050, True),
    "RTX4090": ("NVIDIA GeForce RTX 4090", (8, 9), 24080, False),
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 81080, True),
    "B200": ("NVIDIA B200", (10, 0), 182630, True),
}


def is_available() -> bool:
    return library.PYTHON.exists()


@dataclass(frozen=True)
class Finished:
    """A command that has ended, with the stand-in's logs of its processes."""

    process: subprocess.CompletedProcess
    logs: Path

    def log(self, rank: int | str = 0) -> Log:
        """Read a rank's log, or the `launcher`'s."""
        return Log.read(self.logs / f"{rank}.log")

    def recorded(self, name: str, rank: int = 0):
        """Read what `recording.py` wrote: `memory`, `seconds` or `operators`."""
        return json.loads((self.logs / f"{name}{rank}.json").read_text())


class Machine:
    """Without `has_compiler`, Triton finds no C compiler that works, as in a slim container."""

    def __init__(self, folder: Path, card: str, count: int = 1, has_compiler: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._commands = folder, itertools.count()
        name, capability, mebibytes, has_nvlink = CARDS[card]
        uuids = [f"GPU-00000000-0000-0000-0000-{number:012x}" for number in range(1, count + 1)]
        lines = [gpus.card(uuid, mebibytes / 1024, name, capability, nvlink=int(has_nvlink)) for uuid in uuids]
        (folder / "cards").write_text("".join(lines))
        libraries = library.built()
        self._environment = {
            "STAND_IN_GPUS": str(folder / "cards"),
            "LD_PRELOAD": str(libraries / "libcuda.so.1"),
            "LD_LIBRARY_PATH": str(libraries),
            "TRITON_LIBCUDA_PATH": str(libraries),
            "PYTHONPATH": str(library.ROOT),
            "PYTHONFAULTHANDLER": "1",
            # Asking the runtime for the cards would keep the fork server's children from starting CUDA.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            # A cache that holds Triton's compiled C would hide a missing compiler.
            "TRITON_CACHE_DIR": str(libraries / "triton" if has_compiler else folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(libraries / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "CC": os.environ.get("CC", "cc") if has_compiler else "/bin/false",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def run(self, *arguments: object, saves: bool = True, operators_of_step: int = 0) -> Finished:
        """Run `shardfit`. Without `saves` it writes no weights, which in full are gigabytes of zeros."""
        logs = self._folder / f"logs{next(self._commands)}"
        logs.mkdir()
        own = {"STAND_IN_LOGS": logs, "STAND_IN_SAVES": int(saves), "STAND_IN_OPERATORS_OF_STEP": operators_of_step}
        environment = self._environment | {name: str(value) for name, value in own.items()}
        program = [str(library.PYTHON), "-P", "-m", "launcher"]
        return Finished(command.run(*arguments, program=program, env=environment, timeout=600), logs)
