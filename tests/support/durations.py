"""The time that each test and each case of a shared launch took. Run this file to see the slowest."""

import json
import os
from collections import Counter
from pathlib import Path

FILE = Path(__file__).parents[2] / ".test-durations.jsonl"
# What the launches that the current test started have taken.
launched = Counter()


def cpu_seconds():
    """Of this process, and of every descendant that has been waited for."""
    return sum(os.times()[:4])


def record(kind, name, seconds, cpu):
    line = {"kind": kind, "name": name, "seconds": round(seconds, 2), "cpu": round(cpu, 2)}
    with FILE.open("a") as stream:
        stream.write(json.dumps(line) + "\n")


def print_slowest(count=15):
    lines = [json.loads(line) for line in FILE.read_text().splitlines()] if FILE.exists() else []
    print(f"\nThe slowest of {len(lines):,} tests and cases, in seconds. All are in {FILE.name}.")
    print("    CPU    wall")
    for line in sorted(lines, key=lambda line: -line["cpu"])[:count]:
        print(f"{line['cpu']:7.1f} {line['seconds']:7.1f}  {line['kind']} {line['name']}")
    print(f"{sum(line['cpu'] for line in lines):7.0f} {'':7}  in all")


if __name__ == "__main__":
    print_slowest()
