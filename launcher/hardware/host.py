"""How much of the host's CPU, memory and disk this job may use."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> frozenset[int]:
    """Return the cores that this process may run on, cut down to as many as its cgroup's CPU quota allows."""
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    quotas = _cgroup_values(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    limits = [-(-quota // period) for quota, period in quotas if quota > 0]
    return frozenset(cores[: min(limits, default=len(cores))])


def usable_host_bytes(root: Path = Path("/")) -> tuple[int, str]:
    """Return the tightest limit on host memory in bytes, and a phrase that says where the limit comes from."""
    limits = [(psutil.virtual_memory().available, "available on this machine")]
    cgroup_limits = _cgroup_values(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    limits += [(limit, "this job's or container's limit") for (limit,) in cgroup_limits]
    per_node, per_cpu, cpus = (
        os.environ.get(f"SLURM_{name}", "") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    for_cpus = int(per_cpu) * int(cpus) if per_cpu.isdigit() and cpus.isdigit() else 0
    mebibytes = int(per_node) if per_node.isdigit() else for_cpus
    if mebibytes:
        limits.append((mebibytes * 2**20, "this SLURM job's limit"))
    return min(limits)


def _cgroup_values(root: Path, controller: str, in_v1: list[str], in_v2: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in the named files, for this process's cgroup and for each of its ancestors.

    `in_v1` and `in_v2` are the files' names under cgroup v1 and v2.
    """
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if controllers == "" or controller in controllers.split(","):
            base, names = (f"sys/fs/cgroup/{controller}", in_v1) if controllers else ("sys/fs/cgroup", in_v2)
            cgroup = Path(group.lstrip("/"))
            for folder in (cgroup, *cgroup.parents):
                # Skip this cgroup if a container hides its files, or if its limit reads "max", which means no limit.
                with suppress(OSError, ValueError):
                    yield [int(word) for name in names for word in (root / base / folder / name).read_text().split()]


def free_bytes(path: Path) -> int:
    """Return the free bytes on the file system that holds `path`, or would hold it once it is created."""
    return shutil.disk_usage(next(place for place in (path, *path.parents) if os.path.exists(place))).free  # noqa: PTH110
