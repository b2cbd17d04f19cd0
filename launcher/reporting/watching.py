"""Formatting the report on GPU use that `shardfit watch` prints, as text or as JSON."""

from statistics import mean
from typing import Any

from launcher.hardware.watching import Watcher
from launcher.utils.units import format_bytes, number_ranges


def watch_json(watcher: Watcher) -> dict[str, Any]:
    gpus = [
        {"index": usage.gpu.index, "uuid": usage.gpu.uuid, "name": usage.gpu.name, "peak_bytes": usage.peak_bytes}
        | {"load": mean(usage.loads) / 100 if usage.loads else None, "idle": usage.is_idle}
        for usage in watcher.usages
    ]
    if watcher.idle:
        verdict = "idle"
    elif watcher.takes_turns:
        verdict = "taking-turns"
    else:
        verdict = "busy"
    return {"version": 1, "verdict": verdict, "possible_copy": watcher.looks_copied, "gpus": gpus}


def describe_watch(watcher: Watcher) -> str:
    lines = [f"{'GPU':>3}  {'peak memory':>20}  {'load':>4}  card"]
    for usage in watcher.usages:
        memory = f"{format_bytes(usage.peak_bytes)} of {format_bytes(usage.gpu.total_bytes)}"
        load = f"{mean(usage.loads):.0f}%" if usage.loads else "n/a"
        name = f"{usage.gpu.name}  (idle)" if usage.is_idle else usage.gpu.name
        lines.append(f"{usage.gpu.index:>3}  {memory:>20}  {load:>4}  {name}")
    idle = [usage.gpu.index for usage in watcher.idle]
    working = [usage for usage in watcher.usages if not usage.is_idle]
    if not working:
        lines.append("Every GPU stayed idle: the program ran on the CPU, or ended before it used them.")
    elif idle:
        cause = (
            "the program runs one process on one card, and nothing in it splits the model or the data"
            if len(working) == 1
            else "it started fewer processes than there are cards, or its device_map leaves some out"
        )
        lines.append(
            f"{'GPUs' if len(idle) > 1 else 'GPU'} {number_ranges(idle)} stayed idle. The likely cause: {cause}."
        )
        if any(usage.peak_bytes + usage.gpu.used_bytes > 0.95 * usage.gpu.total_bytes for usage in working):
            lines.append("A card filled up while others stood empty, so more cards will not help this program.")
    if watcher.takes_turns:
        lines.append("The cards took turns, doing about one card's work in all, as a plain device_map does.")
    elif not idle:
        lines.append("All GPUs were busy.")
    if watcher.looks_copied:
        lines.append("The busy cards used the same memory: each may hold a whole copy of the model, or an equal shard.")
    lines.append("NVML counts waiting for another card as load, so a busy card is not always a useful one.")
    return "\n".join(lines)
