"""How long a user waits for an answer. Each time is a whole command's, imports included."""

import os
import shlex
import subprocess
import sys
import time
from statistics import median

import yaml

from launcher.utils.places import bundled_folder
from scripts.benchmarks.harness import Bench, mebibytes

MACHINES = {
    "two nodes": "method=lora --gpus 8xH100 --nodes 2",
    "512 GPUs": "method=full train.batch_size=1024 --gpus 8xH100 --nodes 64",
}


def _run(words: str, cache: os.PathLike[str], expected: int = 0) -> tuple[float, int]:
    """Give a command's seconds and its peak memory."""
    started, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "launcher", *shlex.split(words)]
    process = subprocess.Popen(command, env=os.environ | {"SHARDFIT_CACHE": str(cache)}, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected:
        raise SystemExit(f"`shardfit {words}` did not exit with {expected}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def quick(bench: Bench) -> None:
    tickets, cache = shlex.quote(str(bundled_folder() / "samples" / "tickets.csv")), bench.folder / "answers"
    planning = (
        "plan long-context-8k --gpus 1xH100" if bench.is_tiny else "plan deepseek-v3-lora --gpus 8xH200 --nodes 2"
    )
    _run(planning, cache)
    for what, words, code in (
        ("--help", "--help", 0),
        ("a wrong key", "train quickstart train.learning_rate=1e-4", 2),
        ("unknown columns", f"train quickstart data.path={tickets}", 2),
        ("a wrong column", f"plan quickstart data.path={tickets} data.columns.prompt=Question", 2),
        ("a repeated plan", planning, 0),
    ):
        seconds = median(_run(words, cache, code)[0] for _ in bench.some(range(5)))
        bench.judge(f"{what}, over 1 s", seconds, f"{seconds:.2f} s", at_most=1)


def first_plans(bench: Bench) -> None:
    names, most_memory = yaml.safe_load((bundled_folder() / "shapes" / "names.yaml").read_text()), 0
    for machine, words in bench.some(MACHINES.items()):
        times = {}
        for name in bench.some(names):
            # One of its layers, gathered with its gradients, is more than a card holds.
            method = "method=lora" if name.endswith("DeepSeek-V3") else ""
            times[name], memory = _run(f"plan model.name={name} {words} {method}", bench.folder / "first plans")
            most_memory = max(most_memory, memory)
            print(f"    {times[name]:5.1f} s  {name}", flush=True)
        slowest, in_time = max(times, key=times.__getitem__), sum(seconds <= 10 for seconds in times.values())
        details = f"{times[slowest]:.1f} s, {slowest}; {in_time} of {len(times)} are in time"
        bench.judge(f"slowest plan on {machine}, over 10 s", times[slowest] / 10, details, at_most=1)
    bench.judge("largest plan, over 2 GiB", most_memory / 2**31, mebibytes(most_memory), at_most=1)
