"""How long a user waits for an answer. Each time is a whole command's, imports included."""

import os
import shlex
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

import yaml

from launcher.utils.places import bundled_folder
from scripts.benchmarks.harness import Bench, mebibytes

_PLAN_SECONDS = 10
MACHINES = {
    "two nodes": "method=lora --gpus 8xH100 --nodes 2",
    "512 GPUs": "method=full train.batch_size=1024 --gpus 8xH100 --nodes 64",
}


class Cost(NamedTuple):
    seconds: float
    # Unlike `seconds`, this hardly changes when other programs share the machine.
    cpu_seconds: float
    peak_bytes: int


def _run(words: str, cache: os.PathLike[str], expected: int = 0) -> Cost:
    """Run `shardfit <words>`, check that it exits with the `expected` code, and return what it took."""
    command = [sys.executable, "-m", "launcher", *shlex.split(words)]
    environment = os.environ | {"SHARDFIT_CACHE": str(cache)}
    started = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected:
        raise SystemExit(f"`shardfit {words}` did not exit with {expected}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def quick(bench: Bench) -> None:
    """Time the answers that need no model against 1 s, and one plan against 10 s."""
    tickets = shlex.quote(str(bundled_folder() / "samples" / "tickets.csv"))
    cache = bench.folder / "answers"
    for what, words, code, target in (
        ("--help", "--help", 0, 1),
        ("a wrong key", "train quickstart train.learning_rate=1e-4", 2, 1),
        ("unknown columns", f"train quickstart data.path={tickets}", 2, 1),
        ("a wrong column", f"plan quickstart data.path={tickets} data.columns.prompt=Question", 2, 1),
        ("a plan", "plan long-context-8k --gpus 1xH100", 0, _PLAN_SECONDS),
    ):
        seconds = median(_run(words, cache, code).seconds for _ in bench.some(range(5)))
        bench.judge(f"{what}, over {target} s", seconds / target, f"{seconds:.2f} s", at_most=1)


def first_plans(bench: Bench) -> None:
    """Time a plan of every bundled shape, on each of `MACHINES`, against 10 s."""
    names = yaml.safe_load((bundled_folder() / "shapes" / "names.yaml").read_text())
    most_memory = 0
    for machine, words in bench.some(MACHINES.items()):
        times = {}
        for name in bench.some(names):
            # One DeepSeek-V3 layer, gathered with its gradients, is more than a card holds.
            method = "method=lora" if name.endswith("DeepSeek-V3") else ""
            cost = _run(f"plan model.name={name} {words} {method}", bench.folder / "first plans")
            times[name] = cost.seconds
            most_memory = max(most_memory, cost.peak_bytes)
            print(f"    {cost.seconds:5.1f} s, {cost.cpu_seconds:5.1f} CPU s  {name}", flush=True)
        slowest = max(times, key=times.__getitem__)
        in_time = sum(seconds <= _PLAN_SECONDS for seconds in times.values())
        details = f"{times[slowest]:.1f} s, {slowest}; {in_time} of {len(times)} are in time"
        what = f"slowest plan on {machine}, over {_PLAN_SECONDS} s"
        bench.judge(what, times[slowest] / _PLAN_SECONDS, details, at_most=1)
    bench.judge("largest plan, over 2 GiB", most_memory / 2**31, mebibytes(most_memory), at_most=1)
