"""From 100 MB of text to 1 GB, does the time grow in step and the memory stay flat? How well do chats pack?"""

import json
import os
import random
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.data.packing import pack_tightly
from scripts.benchmarks.harness import Bench, mebibytes


def scaling(bench: Bench) -> None:
    sizes = (10**4, 10**5) if bench.is_tiny else (10**8, 10**9)
    (small_seconds, small_peak), (large_seconds, large_peak) = (_measure(bench, size) for size in sizes)
    times = f"{large_seconds:.0f} s against {small_seconds:.0f} s"
    bench.judge("time for ten times the text", large_seconds / small_seconds, times, at_most=11)
    bench.judge(
        "memory for ten times the text", large_peak / small_peak, mebibytes(large_peak, small_peak), at_most=1.25
    )
    chance = random.Random(0)
    lengths = [min(2048, int(chance.lognormvariate(5.7, 0.8)) + 10) for _ in range(10_000)]
    rows = len(pack_tightly(lengths, 2048))
    bench.judge("room wasted by packing", 1 - sum(lengths) / (2048 * rows), f"{rows:,} rows", at_most=0.02)


def _measure(bench: Bench, size: int) -> tuple[float, int]:
    """Of `shardfit data`, from start to end. Memory is that of all its processes, with shared pages counted once."""
    source = "".join(
        file.read_text(errors="replace") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )
    chance, file = random.Random(size), bench.folder / "text.jsonl"
    with file.open("w") as stream:
        while size > 0:
            start = chance.randrange(len(source) - 4000)
            size -= stream.write(json.dumps({"text": source[start : start + chance.randrange(200, 4000)]}) + "\n")
    command = [sys.executable, "-m", "launcher", "data", f"model.name={bench.smol}", f"data.path={file}"]
    environment = os.environ | {"SHARDFIT_CACHE": str(bench.folder / "cache")}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children())))
        time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - started, peak
