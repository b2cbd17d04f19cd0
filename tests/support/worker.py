"""A rank of a shared launch: a user's torchrun program that calls launcher.train for each case."""

import gc
import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import launcher
from tests.support import faults, probes, resuming, rollout_probes, sampling, served_probes
from tests.support.caching import cached_analysis, cached_kernel_checks
from tests.support.durations import cpu_seconds

if os.environ.get("TRITON_INTERPRET") == "1":
    import tests.support.triton_interpreter  # noqa: F401

device, all_probes = sys.argv[2], vars(probes) | vars(faults) | vars(resuming) | vars(rollout_probes) | vars(sampling)
all_probes |= vars(served_probes)
if device == "simulated":
    from tests.support.simulated import probes as simulated_probes

    all_probes |= vars(simulated_probes)
    torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for a device it does not know.
dist.init_process_group({"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "simulated": "cpu:gloo,sim:gloo"}[device])
cpu_ranks = None if device == "cuda" else dist.get_world_size()
for case in json.loads(Path(sys.argv[1]).read_text()):
    error, began, cpu_before = None, time.monotonic(), cpu_seconds()
    gc.collect()
    gc.freeze()  # Or every later collection would go through what earlier cases have left.
    probe = all_probes[case["probe"]] if case["probe"] else nullcontext
    # Most probes may change a kernel, or the tensors that the planner traces. Those that only stop and restart a run,
    # or watch it generate, do not.
    is_unchanged = probe.__module__ in ("contextlib", resuming.__name__, sampling.__name__)
    kernel_checks = cached_kernel_checks() if is_unchanged else nullcontext()
    with cached_analysis(traces=is_unchanged), kernel_checks, probe() as probed:
        try:
            launcher.train(case["recipe"], case["overrides"], cpu_ranks=cpu_ranks, stall_timeout=600)
        except launcher.ShardfitError as failure:
            if failure.is_crash:
                os._exit(1)
            error = failure.describe()
    report = {"error": error, "probed": probed, "seconds": time.monotonic() - began, "cpu": cpu_seconds() - cpu_before}
    torch.save(report, Path(case["folder"]) / f"rank{dist.get_rank()}.pt")
    dist.all_reduce(torch.zeros(1))
dist.destroy_process_group()
