"""Pretend cards behind the real NVML binding."""

import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("nvml_stand_in.c")


def build_library(folder):
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, SOURCE], check=True)
    return library


def card(
    uuid, gibibytes=40, name="NVIDIA A100-SXM4-40GB", capability=(8, 0), used=0, load=0, display=0, nvlink=0, of=-1
):
    fields = [uuid, name, *capability, int(gibibytes * 1024), int(used * 1024), load, display, nvlink, of]
    return "|".join(map(str, fields)) + "\n"
